"""The package's names, its imports and its types."""

import re
import subprocess
import sys
from pathlib import Path

import attrs

import monarch_trio

NAMES = """
    Accumulator Actor ActorError ActorInstance ActorMesh BootstrapCommand Context DeadlockError
    Endpoint Extent HostMesh Launch MeshFailure Point Port PortReceiver ProcMesh Region RemoteBuffer
    Restart Settings ValueMesh Workspace WorkspaceChanges context current_actor_name current_rank
    current_size default_bootstrap_cmd endpoint get_or_spawn_controller hosts_from_config open_port
    send this_host this_proc
"""
ALGEBRA = "extent flatten region rename size sizes slice split"
MEMBERS = {
    "ActorError": "exception headline remote_traceback",
    "ActorMesh": f"{ALGEBRA} cancel stop",  # each of these is a name that no endpoint can have
    "Context": "actor_instance message_rank nursery run",
    "Endpoint": "broadcast call call_one cast choose rref stream",
    "Launch": "start supervised",
    "Port": "aclose close send send_nowait",
    "PortReceiver": "aclose close ranked receive receive_nowait",
    "ProcMesh": f"{ALGEBRA} cancel host_mesh kill spawn stop",
    "ValueMesh": f"{ALGEBRA} item items values",
}

# Following these takes most of a minute, and no type of the core depends on them.
MYPY_CONFIGURATION = """
[mypy]
strict = true
warn_unreachable = true
[mypy-torch.*,numpy.*,cryptography.*,monarch_trio.tensors.*]
follow_imports = skip
follow_imports_for_stubs = true
"""


def public(names):
    return {name for name in names if name[0].isalpha()}


def test_the_public_names():
    assert sorted(monarch_trio.__all__) == NAMES.split()
    for name in public(vars(monarch_trio)) - set(monarch_trio.__all__):
        assert getattr(monarch_trio, name).__name__ == f"monarch_trio.{name}"  # a subpackage
    for name in monarch_trio.__all__:
        assert getattr(monarch_trio, name).__doc__, name


def test_the_public_members():
    for name, members in MEMBERS.items():
        cls = getattr(monarch_trio, name)
        assert public(dir(cls)) - set(dir(Exception)) == set(members.split()), name
    assert public(dir(monarch_trio.Actor)) == set()


def test_neither_an_import_nor_a_whole_run_loads_a_heavy_module(program):
    assert program("""
        def heavy():
            return sorted({"torch", "numpy", "cryptography", "pytest"} & sys.modules.keys())

        async def main():
            async with HostMesh.local() as hosts, hosts.spawn_procs() as procs:
                async with procs.spawn("probe", Probe) as probe:
                    await probe.echo.call([bytes(1 << 20)])
                    print(await probe.run.call_one(heavy))
        print(heavy())
        trio.run(main)
        print(heavy())
    """).output() == ["[]", "[]", "[]"]


def test_to_a_type_checker_a_mesh_is_its_actor_class(tmp_path):
    (tmp_path / "mypy.ini").write_text(MYPY_CONFIGURATION)
    source = Path(__file__).with_name("typed_program.py")
    done = subprocess.run(
        [sys.executable, "-m", "mypy", source], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_manual_gives_every_setting_and_its_default():
    manual = (Path(__file__).parents[2] / "docs" / "actors.md").read_text()
    units = {"s": 1, "MiB": 1 << 20, "GiB": 1 << 30}
    rows = re.findall(r"^\| `(\w+)` \| ([\d.]+) (s|MiB|GiB) \|", manual, re.MULTILINE)
    documented = {name: float(number) * units[unit] for name, number, unit in rows}
    assert documented == attrs.asdict(monarch_trio.Settings())
