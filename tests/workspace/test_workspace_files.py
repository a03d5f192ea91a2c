"""What a sync copies, where it writes, and what it leaves."""

import os
import random
import shutil
import subprocess
import sys
import threading

import psutil
import pytest
import trio
from shared_hosts import on_hosts
from workspace_rig import Visitor, contents, copies_on, visit, write

from monarch_trio import HostMesh, Settings, Workspace, WorkspaceChanges, this_host
from monarch_trio._workspace import folder
from monarch_trio.alloc import AllocConstraints, AllocSpec, LocalAllocator
from monarch_trio.testing import Simulation


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    return tmp_path / "project"


async def sync_and_check(hosts, project):
    changes = await hosts.sync_workspace(Workspace([project]))
    for copies in await copies_on(hosts):
        assert contents(copies / "project") == contents(project)
    return changes


async def test_it_reports_what_changed_and_leaves_nothing(project, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    write(project, {"a.py": "1", "b.py": "1", "pkg/deep/c.py": "1", "empty": "", "run.sh": ""})
    async with HostMesh.local(hosts=2) as hosts:
        assert len((await sync_and_check(hosts, project)).added) == 5
        copies = await copies_on(hosts)
        assert len(set(copies)) == 2
        assert all(each.is_relative_to(scratch) for each in copies)
        inode = (copies[0] / "project/b.py").stat().st_ino
        assert not await sync_and_check(hosts, project)

        write(project, {"a.py": "2", "b.py": "1", "new.py": ""})
        (project / "run.sh").chmod(0o700)
        shutil.rmtree(project / "pkg")
        assert await sync_and_check(hosts, project) == WorkspaceChanges(
            ["project/new.py"], ["project/a.py", "project/run.sh"], ["project/pkg/deep/c.py"]
        )
        assert (copies[0] / "project/b.py").stat().st_ino == inode
        assert (copies[1] / "project/run.sh").stat().st_mode & 0o100

        shutil.rmtree(copies[0].parents[1])  # as a cleaner of temporary files might
        assert not await sync_and_check(hosts, project)
        assert await copies_on(hosts) == copies

        assert len((await hosts.sync_workspace(Workspace())).removed) == 5
        assert not (copies[0] / "project").exists()
    assert list(scratch.iterdir()) == []


async def test_copies_inside_the_project_are_not_copied_again(project, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(write(project, {"a.py": ""})))
    async with HostMesh.local() as hosts:
        assert (await hosts.sync_workspace(Workspace([project]))).added == ["project/a.py"]
        assert not await hosts.sync_workspace(Workspace([project]))


@pytest.mark.parametrize("victim", ["controller", "keeper", "daemon"])
def test_a_kill_leaves_no_file(project, tmp_path, victim):
    (scratch := tmp_path / "scratch").mkdir()
    program = """if True:
        import sys, trio, monarch_trio
        async def main():
            async with monarch_trio.HostMesh.local() as hosts:
                await hosts.sync_workspace(monarch_trio.Workspace(sys.argv[1:]))
                print(flush=True)
                await trio.sleep_forever()
        trio.run(main)
    """
    with subprocess.Popen(
        [sys.executable, "-c", program, write(project, {"a.py": ""})],
        env={**os.environ, "TMPDIR": str(scratch)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            process.stdout.readline()
            assert list(scratch.rglob("a.py"))
            [keeper] = (controller := psutil.Process(process.pid)).children()
            {"controller": controller, "keeper": keeper, "daemon": keeper.children()[0]}[
                victim
            ].kill()
            process.communicate(timeout=60)  # all three hold its stderr
        finally:
            process.kill()
    assert list(scratch.iterdir()) == []


@on_hosts
async def test_an_edit_that_keeps_size_and_time_is_noticed(two_hosts, project):
    for text in "abcdef":
        os.utime(write(project, {"a.py": text}) / "a.py", (1000, 1000))
        assert await sync_and_check(two_hosts, project)
        await trio.sleep(0.06 * (text > "c"))  # so that the file is no longer fresh
        assert not await two_hosts.sync_workspace(Workspace([project]))


@on_hosts
async def test_odd_names_links_and_changes_of_kind(two_hosts, project, tmp_path):
    outside = write(tmp_path / "outside", {"precious": "keep"})
    names = ["a b", "new\nline", "-rf", "Größe", os.fsdecode(b"\xff"), "x" * 255, "..."]
    write(project, {**dict.fromkeys(names, "odd"), "thing": "file"})
    (project / "way").symlink_to(outside)
    (project / "loop").symlink_to(".")
    (project / "dangling").symlink_to("../../nowhere")
    os.mkfifo(project / "fifo")
    await sync_and_check(two_hosts, project)

    (project / "way").unlink()
    (project / "thing").unlink()
    await sync_and_check(two_hosts, write(project, {"way/precious": "new", "thing/inner": ""}))

    shutil.rmtree(project / "way")
    shutil.rmtree(project / "thing")
    (project / "way").symlink_to(outside)
    await sync_and_check(two_hosts, write(project, {"thing": "file again"}))
    assert contents(outside) == {"precious": b"keep"}


@on_hosts
async def test_a_spoilt_copy_is_mended_without_following_its_links(two_hosts, project, tmp_path):
    outside = write(tmp_path / "outside", {"a": "keep", "b": "keep"})
    await sync_and_check(
        two_hosts, write(project, {"sub/a": "1", "old/b": "1", "c": "1", "d": "1"})
    )
    copy = (await copies_on(two_hosts))[1] / "project"
    for name in ("sub", "old"):
        shutil.rmtree(copy / name)
        (copy / name).symlink_to(outside)
    (copy / "c").unlink()
    (copy / "c").symlink_to(outside / "a")
    write(copy, {"d": "spoilt", "made_by_an_actor": ""})
    shutil.rmtree(project / "old")
    await two_hosts.sync_workspace(Workspace([project]))
    assert contents(outside) == {"a": b"keep", "b": b"keep"}
    assert contents(copy) == contents(project) | {"old": str(outside), "made_by_an_actor": b""}
    (copy / "old").unlink()
    (copy / "made_by_an_actor").unlink()


@pytest.mark.parametrize("path", ["../victim", "dirs/../../victim", "/victim", "", "dirs//a"])
def test_a_host_refuses_a_path_that_leads_out(tmp_path, path):
    root = str(write(tmp_path, {"root/other": "", "victim": "keep"}) / "root")
    folder.receive(root, [(0, b"new")])
    for arrived, removed in ({0: (path, (0o100644, 3, 0))}, []), ({}, [path]):
        with pytest.raises(ValueError, match="not a path inside the workspace"):
            folder.commit(root, arrived, removed)
    assert (tmp_path / "victim").read_text() == "keep"


async def test_a_file_of_many_messages_appears_whole_even_if_syncs_are_cancelled(project):
    versions = [random.Random(seed).randbytes(1 << 20) for seed in range(8)]
    seen, done = set(), threading.Event()

    def watch():
        while not done.wait(0.0005):
            seen.add((copies / "project/weights").read_bytes())

    async with HostMesh.local(settings=Settings(max_message=200_000)) as hosts:
        await sync_and_check(hosts, write(project, {"weights": versions[0]}))
        [copies] = await copies_on(hosts)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trio.to_thread.run_sync, watch)
            try:
                for index, version in enumerate(versions):
                    write(project, {"weights": version, f"note_{index}": ""})
                    (project / f"note_{index - 1}").unlink(missing_ok=True)
                    with trio.move_on_after(0.001 * 2**index):
                        await hosts.sync_workspace(Workspace([project]))
                await sync_and_check(hosts, project)
            finally:
                done.set()
    assert seen
    assert seen <= set(versions)


async def test_a_host_that_is_attached_again_gets_the_workspace(project):
    async def carry_on(failure):
        lost.set()
        return True

    lost, workspace = trio.Event(), Workspace([write(project, {"shipped.py": "VALUE = 1"})])
    async with HostMesh.local(hosts=2) as hosts:
        await hosts.sync_workspace(workspace)
        async with (
            hosts.spawn_procs(preload=[]).supervised(carry_on) as procs,
            procs.spawn("visitors", Visitor) as visitors,
        ):
            psutil.Process(await visitors.slice(hosts=0).run.call_one(os.getppid)).kill()
            await lost.wait()
        write(project, {"shipped.py": "VALUE = 2"})
        assert await hosts.sync_workspace(workspace)
        await hosts.slice(hosts=0).reattach()
        async with visit(hosts) as visitors:
            assert (await visitors.evaluate.call("shipped", "VALUE")).values() == [2, 2]


@on_hosts
async def test_only_the_owner_can_sync(two_hosts):
    for view in (two_hosts.slice(hosts=0), two_hosts.flatten("all"), this_host()):
        with pytest.raises(RuntimeError, match="only the owner's own handle can sync"):
            await view.sync_workspace(Workspace())
    async with visit(two_hosts) as visitors:
        received = await visitors.run.choose(lambda hosts: hosts, two_hosts)
    with pytest.raises(RuntimeError, match="came in a message"):
        await received.sync_workspace(Workspace())


async def test_hosts_inside_this_process_refuse(project):
    async def program(hosts):
        with pytest.raises(OSError, match="no workspace: its procs are tasks of this process"):
            await hosts.sync_workspace(Workspace([project]))

    spec = AllocSpec(AllocConstraints(), gpus=1)
    async with LocalAllocator().allocate(spec), HostMesh.local() as hosts:
        await program(hosts)
    await trio.to_thread.run_sync(Simulation(2).run, program)


async def test_bad_input(project, tmp_path, monkeypatch):
    with pytest.raises(TypeError, match="takes a list of folders"):
        Workspace("src")
    with pytest.raises(ValueError, match="would both be copied as 'src'"):
        Workspace(["a/src", "b/src"])
    for name in ("..", "a/b", "", "/etc", "a\0", None):
        with pytest.raises(ValueError, match="needs the name of one folder"):
            Workspace({project: name})
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    async with HostMesh.local() as hosts:
        await hosts.sync_workspace(Workspace([write(project, {"a": ""})]))
        with pytest.raises(TypeError, match="expected Workspace"):
            await hosts.sync_workspace([project])
        with pytest.raises(FileNotFoundError, match="missing"):
            await hosts.sync_workspace(Workspace({tmp_path / "missing": "project"}))
        with pytest.raises(NotADirectoryError):
            await hosts.sync_workspace(Workspace([project / "a"]))
        with pytest.raises(RuntimeError, match="CONDA_PREFIX is not set"):
            await hosts.sync_workspace(Workspace(), conda=True)
        assert not await sync_and_check(hosts, project)
    with pytest.raises(trio.ClosedResourceError):
        await hosts.sync_workspace(Workspace())
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    async with HostMesh.local() as hosts:
        with pytest.raises(OSError, match=r"can have no workspace: .*missing"):
            await hosts.sync_workspace(Workspace())
