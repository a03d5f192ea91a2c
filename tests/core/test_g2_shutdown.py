"""G2: one way down."""

import atexit
import os
import signal
import sys
import threading
import time

import pytest
import trio
import trio.testing
from core_actors import Mortal, Probe, ThreadProbe, hold_the_gil, spin_for_ever
from core_support import drain, eventually, is_gone, on_both_engines, procs_on, spawned, stalled
from shared_hosts import on_hosts

from monarch_trio import (
    Actor,
    ActorError,
    HostMesh,
    MeshFailure,
    Settings,
    context,
    open_port,
    this_proc,
)

HASTY = Settings(grace=0.3, terminate=0.2, patience=0.2)


async def test_g2_messages_then_tasks_then_meshes_newest_first_then_cleanup(hosts):
    class Owner(Mortal):
        async def __setup__(self):
            for name in ("older", "newer"):
                await this_proc().spawn(name, Mortal, self.port).start()
            await context().nursery.start(self.idle)

        async def idle(self, task_status):
            try:
                task_status.started()
                await trio.sleep_forever()
            finally:
                self.port.send_nowait(("task", None, self.notes))

    port, receiver = open_port(senders=3)
    async with spawned(hosts, Owner, port) as owner:
        for number in range(100):
            await owner.note.cast(number)
    notes = list(range(100))
    assert await drain(receiver) == [
        ("task", None, notes),
        ("newer", None, []),
        ("older", None, []),
        ("probes", None, notes),
    ]


async def test_g2_cleanup_is_told_why_and_may_await_in_a_cancelled_block(hosts):
    port, receiver = open_port(senders=4)
    async with procs_on(hosts) as procs:
        async with procs.spawn("stopped", Mortal, port) as mesh:
            await mesh.stop()
            await mesh.stop()
        async with procs.spawn("cancelled", Mortal, port) as mesh:
            mesh.cancel()
        with trio.CancelScope() as scope:
            async with procs.spawn("abandoned", Mortal, port):
                scope.cancel()
                await trio.sleep_forever()
        with pytest.raises(MeshFailure):
            async with procs.spawn("failed", Mortal, port) as mesh:
                await mesh.fail.cast(KeyError())
    assert [(name, type(exc)) for name, exc, _ in await drain(receiver)] == [
        ("stopped", type(None)),
        ("cancelled", trio.BrokenResourceError),
        ("abandoned", trio.BrokenResourceError),
        ("failed", KeyError),
    ]


async def test_g2_a_normal_exit_waits_for_work_that_ranks_pass_among_themselves(hosts):
    async def pass_on(actor, mesh, left):
        actor.notes.append(left)
        if left:
            await mesh.slice(gpus=left % 3).act.cast(actor.pass_on, mesh, left - 1)

    def learn(actor):
        actor.pass_on = pass_on

    port, receiver = open_port(senders=3)
    async with spawned(hosts, Mortal, port, count=3) as ring:
        await ring.act.call(learn)
        await ring.slice(gpus=0).act.cast(pass_on, ring, 40)
    assert sorted(n for *_, notes in await drain(receiver) for n in notes) == list(range(41))


async def test_g2_a_stopping_actor_refuses_new_messages_from_outside(hosts):
    async def pester(victim):
        while True:
            await victim.echo.call_one(None)

    async with (
        procs_on(hosts, 2) as procs,
        procs.slice(gpus=0).spawn("victim", Probe) as victim,
        procs.slice(gpus=1).spawn("pest", Probe) as pest,
        pest.run.stream(pester, victim) as replies,
    ):
        await victim.stop()
        with pytest.raises(ActorError) as caught:
            await anext(replies)
    assert isinstance(caught.value.exception, MeshFailure)
    assert "stopped" in str(caught.value.exception)


@on_both_engines
async def test_g2_a_normal_exit_has_no_deadline_and_says_what_it_waits_for(
    mesh_backend, cls, caplog
):
    async with (
        HostMesh.local(settings=Settings(grace=0.1, terminate=0.1, patience=0.2)) as hosts,
        spawned(hosts, cls, count=2) as mesh,
        trio.open_nursery() as nursery,
        stalled(mesh.slice(gpus=1)),
    ):
        nursery.start_soon(mesh.stop)
        text = "actor mesh 'probes' is still waiting for rank gpus=1/2 to finish its messages"
        await eventually(lambda: caplog.text.count(text) >= 3)
        assert nursery.child_tasks


async def test_g2_a_normal_exit_can_be_cancelled(hosts):
    async def cancel_at_the_gate():
        await gates.receive()
        await trio.testing.wait_all_tasks_blocked()
        nursery.cancel_scope.cancel()

    (port, receiver), (gate_port, gates) = open_port(), open_port()
    async with trio.open_nursery() as nursery, spawned(hosts, Mortal, port) as mesh:
        await mesh.stall.cast(gate_port)
        await mesh.note.cast("never started")
        nursery.start_soon(cancel_at_the_gate)
    [(_, exc, notes)] = await drain(receiver)
    assert (type(exc), notes) == (trio.BrokenResourceError, ["cancelled"])


@pytest.mark.parametrize("way", ["normal", "abandoned"])
@on_hosts
async def test_g2_cleanup_atexit_and_buffers_each_have_their_turn_once(one_host, way, tmp_path):
    class Writer(Actor):
        def __init__(self):
            self.file = sys.kept_open = (tmp_path / "log").open("w")
            self.file.write("constructor ")
            atexit.register(self.file.write, "atexit")
            threading.Thread(target=self.linger, daemon=False).start()

        def linger(self):
            threading.main_thread().join()
            self.file.write("thread ")

        def __cleanup__(self, exc):
            self.file.write("cleanup ")

    with trio.CancelScope() as scope:
        async with spawned(one_host, Writer):
            if way == "abandoned":
                scope.cancel()
    assert (tmp_path / "log").read_text() == "constructor cleanup thread atexit"


async def start_spinning(mesh, spin):
    def announce_and_spin(port):
        port.send_nowait(os.getpid())
        spin()

    port, receiver = open_port(once=True)
    await mesh.run.cast(announce_and_spin, port)
    return await receiver.receive()


async def test_g2_an_actor_that_ignores_sigterm_is_killed_and_reaped(caplog):
    def spin(port):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        port.send_nowait(os.getpid())
        spin_for_ever()

    async with HostMesh.local(settings=HASTY, stream_logs=False) as hosts:
        port, receiver = open_port(once=True)
        with trio.CancelScope() as scope:
            async with spawned(hosts) as probe:
                await probe.run.cast(spin, port)
                pid = await receiver.receive()
                scope.cancel()
                await trio.sleep_forever()
        assert scope.cancelled_caught
        assert is_gone(pid)
    assert caplog.text.count("killed by SIGKILL") == 1


async def test_g2_a_def_body_that_outlasts_its_grace_costs_the_proc_mesh(mesh_backend):
    async def abandon_a_sleeper(procs):
        async with procs.spawn("sleeper", ThreadProbe) as sleeper:
            await start_spinning(sleeper, lambda: time.sleep(600))
            sleeper.cancel()
        await trio.sleep_forever()

    async with HostMesh.local(settings=HASTY) as hosts:
        with pytest.raises(MeshFailure, match=r"'sleeper' went on for 0\.3 s") as caught:
            async with procs_on(hosts, name="meant to live") as procs:
                await abandon_a_sleeper(procs)
    assert (caught.value.mesh_name, caught.value.signal) == ("meant to live", signal.SIGTERM)


async def test_g2_a_proc_is_not_killed_for_a_neighbour_that_is_merely_busy():
    async with (
        HostMesh.local(settings=HASTY) as hosts,
        procs_on(hosts) as procs,
        procs.spawn("busy", Probe) as busy,
    ):
        async with procs.spawn("idle", Probe) as idle:
            pid = await start_spinning(busy, lambda: hold_the_gil(1))
            idle.cancel()
        assert await busy.run.call_one(os.getpid) == pid


@pytest.mark.parametrize("where", ["async cleanup", "def cleanup", "atexit"])
async def test_g2_every_step_of_the_way_down_is_bounded(where):
    class Dawdler(Actor):
        async def __cleanup__(self, exc):
            if where == "async cleanup":
                await trio.sleep_forever()
            elif where == "def cleanup":
                hold_the_gil(600)
            atexit.register(hold_the_gil, 600)

    expected = "atexit handlers took over" if where == "atexit" else "did not finish __cleanup__"
    async with HostMesh.local(settings=Settings(cleanup=0.7, terminate=0.3)) as hosts:
        with pytest.raises(MeshFailure, match=expected):
            async with spawned(hosts, Dawdler):
                pass


async def test_g2_in_the_controllers_own_process_exit_waits_and_logs(
    mesh_backend, caplog, tmp_path
):
    def sleep():
        while not (tmp_path / "wake").exists():
            time.sleep(0.01)
        (tmp_path / "woke").touch()

    async def wake_after_the_log():
        await eventually(lambda: "no thread of this process can be killed" in caplog.text)
        (tmp_path / "wake").touch()

    async with trio.open_nursery() as nursery, HostMesh.local(settings=HASTY):
        nursery.start_soon(wake_after_the_log)
        async with this_proc().spawn("sleeper", ThreadProbe) as sleeper:
            await start_spinning(sleeper, sleep)
            sleeper.cancel()
        assert (tmp_path / "woke").exists()


@on_hosts
async def test_g2_kill_runs_no_cleanup(one_host, tmp_path):
    class Tidy(Probe):
        def __cleanup__(self, exc):
            (tmp_path / "cleaned").touch()

    async with procs_on(one_host) as procs, procs.spawn("tidy", Tidy) as tidy:
        pid = await start_spinning(tidy, lambda: hold_the_gil(600))
        procs.kill()
    assert is_gone(pid)
    assert list(tmp_path.iterdir()) == []
