"""A tree of 5,000 files, in which one changes: `sync_workspace` beside rsync.

We sync to a daemon over a websocket. Rsync has the easier task of a copy within this machine.
"""

import tempfile
from pathlib import Path

import trio

from ..sides import OURS, Side
from ..workload import Meter, Row, Unit, verify, workload

FOLDERS, FILES_IN_EACH = 100, 50
TITLE = "sync 5,000 files, one changed"


def plant(tree: Path) -> Path:
    """Write the tree, and return the file that is to change."""
    for folder in range(FOLDERS):
        (package := tree / f"package_{folder}").mkdir(parents=True)
        for file in range(FILES_IN_EACH):
            (package / f"module_{file}.py").write_text(f"VALUE = {folder, file}\n" * 100)
    (tree / ".gitignore").write_text("*.log\nbuild/\n")
    return tree / "package_7" / "module_7.py"


@workload(
    Row("workspace_sync", TITLE, Unit.SECONDS, at_most=1.0),
    Row("workspace_rsync", f"{TITLE}, by rsync", Unit.SECONDS),
    Row("workspace_ratio", f"{TITLE}: our time over rsync's", Unit.COUNT, at_most=2),
    sides=(OURS,),
)
async def workspace(side: Side, meter: Meter) -> None:
    from monarch_trio import HostMesh, Workspace

    own = Meter(["ours", "rsync"])
    with tempfile.TemporaryDirectory() as folder:
        tree, copy = Path(folder, "tree"), Path(folder, "copy")
        edited = plant(tree)

        async def by_us(number: int) -> None:
            edited.write_text("#" * number)
            changes = await hosts.sync_workspace(Workspace([tree]))
            verify(changes.modified, ["tree/package_7/module_7.py"])

        async def by_rsync(number: int) -> None:
            edited.write_text("#" * number)
            await trio.run_process(["rsync", "-a", "--delete", "-f:- .gitignore", f"{tree}/", copy])
            verify((copy / edited.relative_to(tree)).stat().st_size, number)

        async with HostMesh.local(hosts=1) as hosts:
            await hosts.sync_workspace(Workspace([tree]))
            await own.latency("ours", by_us)
        await own.latency("rsync", by_rsync)
    ours, rsync = own.figures["ours"], own.figures["rsync"]
    meter.record("workspace_sync", ours)
    meter.record("workspace_rsync", rsync)
    meter.record("workspace_ratio", round(ours / rsync, 2))
