"""What a failed run says, and that each check fails when the runtime is broken on purpose."""

import math
import re
import signal
import threading
import time
from pathlib import Path

import pytest
import toy_programs
import trio
from toy_programs import count_to, open_logs

import monarch_trio
from monarch_trio import Actor, MeshFailure, Settings, endpoint, testing
from monarch_trio._host.gathers import Gathers
from monarch_trio._host.host import Host
from monarch_trio._host.procs import Procs
from monarch_trio._host.router import Router
from monarch_trio._runtime.mailbox import Mailbox
from monarch_trio._runtime.owned_procs import OwnedProcs
from monarch_trio._wire import messages as wire
from monarch_trio.testing import CheckFailed, KillProc, Simulation, Stuck, _threads


def failure_of(simulation, error, program, *args):
    with pytest.raises(error) as caught:
        simulation.run(program, *args)
    return "\n".join([str(caught.value), *caught.value.__notes__])


def test_a_failure_shows_a_timeline_and_replays_from_one_line():
    simulation = Simulation(
        seed=5, faults=[KillProc(1, at=900)], settings=Settings(grace=2), time_limit=math.inf
    )
    report = failure_of(simulation, MeshFailure, count_to, 200)
    assert "controller -> procs[hosts=0/2, gpus=0/2] and 3 more: cast add(" in report
    assert "   900  FAULT KillProc(1, at=900)" in report
    assert "   900  procs[hosts=0/2, gpus=1/2] is killed" in report
    assert len(report.splitlines()) < 80 < len(simulation.timeline().splitlines())
    names = vars(monarch_trio) | vars(testing) | vars(toy_programs)
    with pytest.raises(MeshFailure) as caught:
        eval(report.rpartition("Replay with: ")[2], names)
    assert "\n".join([str(caught.value), *caught.value.__notes__]) == report


def test_meshes_of_one_name_are_told_apart():
    async def program(hosts):
        async with open_logs(hosts), open_logs(hosts) as second:
            await second.slice(hosts=0, gpus=0).add.call_one(7)

    (simulation := Simulation()).run(program)
    assert "-> procs#2[hosts=0/2, gpus=0/2]: call add(7)" in simulation.timeline()


def test_a_deadlock_says_what_each_task_waits_for():
    async def program(hosts):
        async with open_logs(hosts) as logs:
            await logs.slice(gpus=1).wait_for_ever.call()

    report = failure_of(Simulation(), Stuck, program)
    both = "procs[hosts=0/2, gpus=1/2]; procs[hosts=1/2, gpus=1/2]"
    assert report.startswith("deadlock")
    assert f"{both}: no answer yet to wait_for_ever() from controller" in report
    assert "in Log.wait_for_ever: await trio.Event().wait()" in report
    assert "program: await logs.slice(gpus=1).wait_for_ever.call()" in report


def test_a_long_wait_with_a_deadline_is_no_deadlock():
    async def program(hosts):
        async with open_logs(hosts) as logs:
            with trio.move_on_after(300):
                await logs.wait_for_ever.call()
        return trio.current_time()

    assert 300 < Simulation().run(program) < 301


def test_a_task_that_is_between_two_deadlines_is_no_deadlock():
    async def program(hosts):
        for second in range(1, 250):
            await trio.sleep_until(second)
            for _ in range(3):
                await trio.lowlevel.checkpoint()

    Simulation(None).run(program)


@pytest.mark.parametrize("pause", [0, 0.5])
def test_a_run_ends_at_its_time_limit_even_if_it_spins_under_a_shield(pause):
    async def program(hosts):
        with trio.CancelScope(shield=True):
            while True:  # noqa: ASYNC110
                await trio.sleep(pause)

    report = failure_of(Simulation(time_limit=1), Stuck, program)
    assert "has not ended within 1 virtual seconds" in report
    assert "program: await trio.sleep(pause)" in report


class Interrupter(Actor):
    @endpoint
    def interrupt(self):
        signal.raise_signal(signal.SIGINT)
        time.sleep(100)


def test_ctrl_c_ends_a_run_and_its_threads():
    async def program(hosts):
        async with hosts.spawn_procs() as procs, procs.spawn("actors", Interrupter) as actors:
            await actors.slice(hosts=0).interrupt.call_one()

    threads = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        Simulation().run(program)
    assert set(threading.enumerate()) <= threads


def test_the_first_listing_of_the_manual_fails_as_it_says():
    manual = (Path(__file__).parents[2] / "docs" / "testing.md").read_text()
    listing = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    with pytest.raises(AssertionError) as caught:
        exec(listing, {"__name__": "__main__"})
    assert f"{caught.value.__notes__[-1]}\n```" in manual


class Blocker(Actor):
    released = threading.Event()

    @endpoint
    def block(self):
        self.released.wait()


def test_a_blocked_thread_is_reported(monkeypatch):
    async def program(hosts):
        async with hosts.spawn_procs() as procs, procs.spawn("blocker", Blocker) as blocker:
            monkeypatch.setattr(_threads, "BLOCKED_SECONDS", 0.5)
            await blocker.block.call_one()

    report = failure_of(Simulation(None), Stuck, program)
    Blocker.released.set()
    assert "the thread of blocker is blocked" in report
    assert "in Blocker.block: self.released.wait()" in report


@pytest.mark.parametrize("order", [(1, 0), (0, 0, 1), (1,)], ids=["swap", "repeat", "skip"])
def test_a_daemon_that_meddles_with_casts_is_caught(monkeypatch, order):
    held = []

    def relay_here(router, host, relay, data, relay_here=Router._relay_here):
        message = wire.unpack(relay.frame)
        if getattr(message, "endpoint", None) == "add":
            held.append(data)
            if len(held) in (2, 3):
                for index in order if len(held) == 3 else ():
                    relay_here(router, host, wire.unpack(held[1 + index]), held[1 + index])
                return
        relay_here(router, host, relay, data)

    monkeypatch.setattr(Router, "_relay_here", relay_here)
    assert "reordered, repeated or skipped" in failure_of(Simulation(1), CheckFailed, count_to, 4)


def test_a_second_answer_is_caught(monkeypatch):
    def answer_twice(mailbox, letter, *answer, first=Mailbox.answer):
        letter.peer.answer(*answer)
        return first(mailbox, letter, *answer)

    monkeypatch.setattr(Mailbox, "answer", answer_twice)
    assert "answered one request 2 times" in failure_of(Simulation(), CheckFailed, count_to, 1)


def test_a_call_that_is_never_settled_is_caught(monkeypatch):
    async def program(hosts):
        async with open_logs(hosts) as logs:
            monkeypatch.setattr(Gathers, "hold", lambda _, relay, __: relay.role >= wire.Role.REPLY)
            with trio.move_on_after(1):
                await logs.add.call(7)

    report = failure_of(Simulation(), CheckFailed, program)
    assert "add(7) to procs[hosts=0/2, gpus=0/2] was never settled" in report


def end_only_at_home(host, end=Host.end, **options):
    if host.is_home:
        end(host, **options)


async def do_nothing(*_, **__):
    pass


def test_a_proc_that_outlives_its_block_is_caught(monkeypatch):
    monkeypatch.setattr(OwnedProcs, "_stop", do_nothing)
    monkeypatch.setattr(Procs, "_reap", do_nothing)
    monkeypatch.setattr(Procs, "reap_all", do_nothing)
    monkeypatch.setattr(Host, "end", end_only_at_home)
    assert "outlived its block" in failure_of(Simulation(), CheckFailed, count_to, 1)


def test_a_daemon_that_keeps_a_controller_is_caught(monkeypatch):
    monkeypatch.setattr(Host, "end", end_only_at_home)
    assert "still serves a controller" in failure_of(Simulation(), CheckFailed, count_to, 1)


def test_a_crash_of_the_runtime_is_caught(monkeypatch):
    monkeypatch.setattr(Mailbox, "say_goodbye", lambda _: 1 / 0)
    report = failure_of(Simulation(), CheckFailed, count_to, 1)
    assert "crashed" in report
    assert "ZeroDivisionError" in report
