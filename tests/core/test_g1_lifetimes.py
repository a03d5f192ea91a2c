"""G1: nothing outlives its block."""

import contextlib
import gc
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import trio
from core_actors import Mortal, Probe, start_stray
from core_support import descendants, drain, is_gone, procs_on, spawned
from shared_hosts import on_hosts

from monarch_trio import (
    Actor,
    ActorError,
    HostMesh,
    MeshFailure,
    current_rank,
    open_port,
    this_host,
)

WAYS_OUT = ["return", "exception", "cancellation"]
# The promise is 2 s. This leaves room for a loaded machine, and is far below any stray's sleep.
SECONDS_TO_VANISH = 30


@contextlib.contextmanager
def leaving_by(way):
    async def leave():
        if way == "exception":
            raise LookupError
        if way == "cancellation":
            scope.cancel()
            await trio.sleep_forever()

    with trio.CancelScope() as scope, contextlib.suppress(LookupError):
        yield leave


def own_resources():
    files = {os.path.realpath(each) for each in Path("/proc/self/fd").iterdir() if each.exists()}
    mappings = Path("/proc/self/maps").read_text().splitlines()
    return files | {each for each in mappings if "memfd:" in each}


@pytest.mark.parametrize("way", WAYS_OUT)
async def test_g1_a_host_block_leaves_nothing_and_touches_nothing_else(way, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    gc.collect()
    before, resources = descendants(), own_resources()
    with leaving_by(way) as leave:
        async with HostMesh.local() as hosts, spawned(hosts, count=2) as probes:
            await probes.run.call(start_stray)
            await probes.echo.call(bytes(1 << 20))
            started = descendants() - before
            unrelated = subprocess.Popen(["cat"], stdin=subprocess.PIPE)  # noqa: ASYNC220
            await leave()
    with unrelated:
        assert unrelated.poll() is None
    assert len(started) >= 2 + 2 + 2  # a daemon and its keeper, the procs, the strays
    assert all(is_gone(each.pid) for each in started)
    assert own_resources() <= resources
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("way", WAYS_OUT)
@on_hosts
async def test_g1_a_proc_block_ends_what_its_actors_started_and_spares_its_neighbour(one_host, way):
    async def spawn_a_child():
        procs = await this_host().spawn_procs(preload=[]).start()
        child = await procs.spawn("child", Probe).start()
        return [await child.run.call_one(each) for each in (os.getpid, start_stray)]

    async with spawned(one_host) as neighbour:
        spared = await neighbour.run.call_one(start_stray)
        with leaving_by(way) as leave:
            async with spawned(one_host) as probe:
                pids = [await probe.run.call_one(each) for each in (os.getpid, start_stray)]
                pids += await probe.run.call_one(spawn_a_child)
                await leave()
        assert all(map(is_gone, pids))
        assert not is_gone(spared)
        assert await neighbour.echo.call_one(1) == 1


@pytest.mark.parametrize("victim", ["controller", "keeper", "daemon"])
def test_g1_a_kill_takes_along_procs_that_hold_the_gil_and_their_strays(program, victim):
    script = program("""
        async def main():
            async with HostMesh.local() as hosts, hosts.spawn_procs() as procs:
                async with procs.spawn("probe", Probe) as probe:
                    await probe.run.call(start_stray)
                    await probe.run.call(spin_for_ever)
        trio.run(main)
    """)
    script.read_until("spinning")
    controller = psutil.Process(script.process.pid)
    [keeper] = controller.children()
    [daemon] = keeper.children()
    assert "sleep" in [each.name() for each in script.processes()]

    {"controller": controller, "keeper": keeper, "daemon": daemon}[victim].kill()
    deadline = time.monotonic() + SECONDS_TO_VANISH
    while script.processes():
        assert time.monotonic() < deadline
        time.sleep(0.02)
    status, _, stderr = script.finish()
    if victim != "controller":
        assert status == 1
        assert stderr.count("MeshFailure: ") == 1, stderr


INTERRUPTED = """
    async def wait(now):
        if now == MOMENT:
            print("waiting", flush=True)
            await trio.sleep_forever()

    class Slow(Actor):
        async def __setup__(self):
            await wait("setup")

        @endpoint
        async def work(self, now):
            await wait(now)

        async def __cleanup__(self, exc):
            await wait("cleanup")

    async def main():
        async with (
            HostMesh.local(settings=Settings(cleanup=2)) as hosts,
            hosts.spawn_procs({"gpus": 2}, lambda: wait("bootstrap")) as procs,
            procs.spawn("slow", Slow) as slow,
        ):
            await slow.work.call("call")
            if MOMENT == "busy controller":
                print("waiting", flush=True)
                while True:
                    pass
            await slow.work.cast("draining")

    try:
        trio.run(main)
    except KeyboardInterrupt:
        print("interrupted")
"""


@pytest.mark.parametrize(
    "moment", ["bootstrap", "setup", "call", "busy controller", "draining", "cleanup"]
)
def test_g1_one_ctrl_c_gives_one_plain_keyboard_interrupt(program, moment):
    script = program(f"    MOMENT = {moment!r}" + INTERRUPTED)
    script.read_until("waiting")
    os.killpg(script.process.pid, signal.SIGINT)  # the whole group, as a terminal does
    status, stdout, stderr = script.finish()
    assert (status, stdout.splitlines()[-1]) == (0, "interrupted"), stderr
    assert "Traceback" not in stderr
    assert "KeyboardInterrupt" not in stderr


@pytest.mark.parametrize("checkpoints", [0, 1, 3, 8, 20])
async def test_g1_cancelling_the_first_steps_leaves_nothing(mesh_backend, checkpoints):
    async def open_everything():
        async with HostMesh.local() as hosts, spawned(hosts, count=2):
            await trio.sleep_forever()

    before = descendants()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(open_everything)
        for _ in range(checkpoints):
            await trio.lowlevel.checkpoint()
        nursery.cancel_scope.cancel()
    assert descendants() == before


@pytest.mark.parametrize("hook", ["__init__", "__setup__"])
@on_hosts
async def test_g1_a_failed_start_names_its_rank_and_undoes_the_others(one_host, hook, tmp_path):
    class Picky(Actor):
        def __init__(self):
            self.check("__init__")

        async def __setup__(self):
            (tmp_path / str(current_rank().rank)).touch()
            self.check("__setup__")

        def check(self, now):
            if now == hook and current_rank().rank == 2:
                while not all((tmp_path / rank).exists() for rank in "013"):
                    time.sleep(0.01)
                raise ValueError("not here")

        def __cleanup__(self, exc):
            (tmp_path / str(current_rank().rank)).write_text(type(exc).__name__)

    async with procs_on(one_host, 4) as procs:
        with pytest.raises(ActorError, match=r"rank gpus=2/4: ValueError: not here"):
            async with procs.spawn("picky", Picky):
                pytest.fail("the block ran")
        told = {path.name: path.read_text() for path in tmp_path.iterdir()}
        assert told.pop("2", None) == ("ValueError" if hook == "__setup__" else None)
        assert told == dict.fromkeys("013", "BrokenResourceError")
        async with procs.spawn("next", Probe) as probes:
            assert (await probes.rank.call()).values() == [0, 1, 2, 3]


async def test_g1_actors_live_without_a_handle_until_their_owner_ends(hosts):
    port, receiver = open_port()
    async with trio.open_nursery() as nursery, procs_on(hosts) as procs:
        mesh = await procs.spawn("kept", Mortal, port).start(nursery)
        note = mesh.note
        del mesh
        gc.collect()
        await note.call("alive")
        del note
        gc.collect()
        async with procs.spawn("later", Probe) as later:
            await later.echo.call(None)
        with pytest.raises(trio.WouldBlock):
            receiver.receive_nowait()
    assert await drain(receiver) == [("kept", None, ["alive"])]


async def test_g1_an_old_handle_never_reaches_a_new_mesh_of_its_name(hosts):
    async with procs_on(hosts, 2) as procs, procs.spawn("holder", Probe) as holders:
        holder, earlier = holders.slice(gpus=1), []
        for turn in range(3):
            async with procs.slice(gpus=0).spawn("same", Probe) as mesh:
                await holder.note.call(mesh)
                for index, old in enumerate(earlier):
                    assert old != mesh
                    with pytest.raises(trio.ClosedResourceError):
                        await old.note.call("stale")
                    with pytest.raises(ActorError) as caught:
                        await holder.act.call(lambda a, at: a.notes[at].note.call("stale"), index)
                    assert isinstance(caught.value.exception, MeshFailure)
                await mesh.note.call(turn)
                assert await mesh.recall.call_one() == [turn]
            earlier.append(mesh)
