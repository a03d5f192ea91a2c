"""Each fault does what it says."""

import math
import re
import signal
import threading
import time

import pytest
import trio
from toy_programs import Log, Writer, count_to, open_logs

from monarch_trio import Actor, MeshFailure, Settings, endpoint, testing, this_proc
from monarch_trio.testing import (
    CrashHost,
    DropConnection,
    Hold,
    KillController,
    KillProc,
    Partition,
    Simulation,
    Slow,
    current_simulation,
    kill_procs,
    kill_this_proc,
)

LEASE = Settings().liveness


async def seconds_for_a_call(hosts, fault, entry=0):
    async with open_logs(hosts) as logs:
        current_simulation().inject(fault)
        began = trio.current_time()
        assert (await logs.add.call(entry)).values() == [1] * 4
        return trio.current_time() - began


@pytest.mark.parametrize(
    ("fault", "entry", "least", "most"),
    [
        (DropConnection("controller", 1, at=2), 0, 0, 0.1),
        (DropConnection("controller", 1, silently=True), 0, 1, LEASE),
        (Partition("controller", 1, seconds=5), 0, 5, LEASE),
        (Hold("controller", 1, seconds=2), 0, 2, 2.1),
        (Hold(1, "controller", seconds=2), 0, 2, 2.1),
        (Hold(0, 1), 0, 0, 0.1),
        (Slow("controller", 0, latency=0.5), 0, 1, 1.1),
        (Slow("controller", 0, bandwidth=10_000), bytes(1_000_000), 100, 110),
    ],
    ids=lambda value: repr(value) if isinstance(value, testing.Fault) else "",
)
def test_trouble_within_the_lease_only_delays(fault, entry, least, most):
    assert least <= Simulation().run(seconds_for_a_call, fault, entry) < most


@pytest.mark.parametrize(
    "fault",
    [Partition("controller", 1), Hold(1, "controller"), CrashHost(1, silently=True)],
    ids=repr,
)
def test_a_silent_host_is_lost_when_its_lease_runs_out(fault):
    simulation = Simulation()
    with pytest.raises(MeshFailure, match=r"lost rank hosts=1/2: .* silent for 8 s"):
        simulation.run(seconds_for_a_call, fault)
    heard = re.search(r"([0-9.]+) +\d+  controller hears", simulation.timeline())[1]
    assert LEASE <= float(heard) < LEASE + 1


@pytest.mark.parametrize(
    ("long", "brief", "least"),
    [
        (Hold("controller", 1, seconds=2), Hold("controller", 1, seconds=0.1), 2),
        (Partition("controller", 1, seconds=5), Partition(1, "controller", seconds=0.1), 5),
        (Slow("controller", 1, latency=0.5), Slow(1, "controller", latency=0.2, seconds=0.1), 0.7),
    ],
    ids=["hold", "partition", "slow"],
)
def test_a_fault_outlasts_a_briefer_one_in_the_same_place(long, brief, least):
    async def program(hosts):
        async with open_logs(hosts) as logs:
            current_simulation().inject(long, brief)
            began = trio.current_time()
            await logs.add.call(0)
            return trio.current_time() - began

    assert least <= Simulation().run(program) < LEASE


def test_a_kill_that_finds_no_proc_says_so():
    (simulation := Simulation()).run(seconds_for_a_call, KillProc(0, mesh="typo"))
    assert "KillProc(0, mesh='typo') finds no proc" in simulation.timeline()


def test_a_link_that_is_held_is_released_by_undo():
    async def program(hosts):
        async with open_logs(hosts) as logs:
            current_simulation().inject(hold := Hold("controller", 0))
            await logs.add.cast("kept back")
            await trio.sleep(1)
            assert "(never reached procs[hosts=0/2" in current_simulation().timeline()
            current_simulation().undo(hold)
            return (await logs.read.call()).values()

    assert Simulation().run(program) == [["kept back"]] * 4


def test_a_crashed_host_comes_back_clean():
    async def program(hosts):
        async def accept(failure):
            await trio.sleep(1)
            lost.set()
            return True

        lost = trio.Event()
        async with open_logs(hosts, accept):
            current_simulation().inject(CrashHost(0, seconds=20))
            await lost.wait()
        with pytest.raises(ConnectionError, match="host0"):
            await hosts.reattach()
        await trio.sleep(20)
        await hosts.reattach()
        return await count_to(hosts, 1)

    assert Simulation().run(program) == [[0]] * 4


class Talkative(Actor):
    cleaned_up = False

    @endpoint
    async def linger(self, log):
        try:
            await trio.sleep_forever()
        finally:
            log.add.broadcast("goodbye")

    def __cleanup__(self, error):
        Talkative.cleaned_up = True


@pytest.mark.parametrize("fault", [KillProc(0, mesh="doomed"), CrashHost(1)], ids=repr)
def test_the_killed_say_no_goodbye(fault):
    async def accept(failure):
        return True

    async def program(hosts):
        async with (
            open_logs(hosts.slice(hosts=0)) as logs,
            hosts.slice(hosts=1).spawn_procs(name="doomed").supervised(accept) as procs,
            procs.spawn("talkative", Talkative) as talkative,
        ):
            await talkative.linger.cast(logs)
            await trio.sleep(1)
            current_simulation().inject(fault)
            await trio.sleep(2 * LEASE)
            return (await logs.read.call()).values()

    assert Simulation().run(program) == [[], []]
    assert not Talkative.cleaned_up


@pytest.mark.parametrize("rank", range(4))
def test_the_index_of_a_proc_is_its_rank(rank):
    with pytest.raises(MeshFailure) as caught:
        Simulation(seed=rank).run(seconds_for_a_call, KillProc(4 + rank))
    assert [point.rank for point in caught.value.points] == [rank]
    assert caught.value.signal == signal.SIGKILL


@pytest.mark.parametrize("hosts", [None, 2])
@pytest.mark.parametrize("at", [1, 10, 30, 45])
def test_hosts_clean_up_after_a_killed_controller(hosts, at):
    assert Simulation(hosts, faults=[KillController(at=at)]).run(count_to, 10) is None


def test_a_second_controller_can_attach():
    async def program(hosts):
        async with current_simulation().attach(Settings(grace=1)) as again:
            assert again._node is not hosts._node
            return await count_to(again, 1)

    assert Simulation().run(program) == [[0]] * 4


class Exclusive(Actor):
    inside = 0

    @endpoint
    def work(self):
        Exclusive.inside += 1
        threading.Event().wait(0.002)  # a free thread would take its turn here
        Exclusive.inside -= 1
        return Exclusive.inside, threading.get_ident()

    @endpoint
    def sleep_for_ever(self):
        while True:
            time.sleep(1)


def test_def_actors_have_their_own_threads_and_run_one_at_a_time():
    async def program(hosts):
        async with hosts.spawn_procs({"gpus": 2}) as procs, procs.spawn("a", Exclusive) as actors:
            return (await actors.work.call()).values()

    others_inside, threads = zip(*Simulation().run(program), strict=True)
    assert others_inside == (0,) * 4
    assert len({*threads, threading.get_ident()}) == 5


def test_a_def_body_that_outlasts_the_grace_period_costs_its_proc():
    async def program(hosts):
        async with hosts.spawn_procs() as procs:
            with trio.move_on_after(100):
                async with procs.spawn("a", Exclusive) as actor:
                    await actor.sleep_for_ever.call_one()
            await trio.sleep_forever()

    with pytest.raises(MeshFailure, match="went on for 3 s after it was abandoned"):
        Simulation(None).run(program)


def test_a_fault_can_strike_while_a_thread_has_the_turn():
    async def program(hosts):
        async with (
            hosts.spawn_procs() as procs,
            procs.spawn("log", Log) as log,
            procs.spawn("writer", Writer) as writer,
        ):
            current_simulation().inject(KillProc(0, at=2))  # as the thread sends its reply
            await writer.write.call_one(log, 0)

    with pytest.raises(MeshFailure, match="SIGKILL"):
        Simulation(None).run(program)


def test_a_fault_is_the_code_that_makes_it():
    faults = [
        KillProc(1, mesh="a", at=3),
        KillController(),
        CrashHost(0, silently=True, seconds=2.5),
        DropConnection("controller", 1),
        Slow(0, 1, latency=0.1, bandwidth=1e6, seconds=math.inf, at=9),
    ]
    assert eval(repr(faults), vars(testing).copy()) == faults


@pytest.mark.parametrize(
    ("make", "error", "complaint"),
    [
        (lambda: Simulation(2, faults=[Hold(0, 2)]), ValueError, "has hosts=2"),
        (lambda: Simulation(None, faults=[CrashHost(0)]), ValueError, "has hosts=None"),
        (lambda: Simulation(faults=[KillProc]), TypeError, "expected a fault"),
        (lambda: Simulation(0), ValueError, "at least 1"),
        (lambda: Simulation(seed="1"), TypeError, "a seed is an int"),
        (lambda: Simulation(time_limit=0), ValueError, "time_limit"),
        (lambda: KillProc(0, at=0.5), TypeError, "'at' must be"),
        (lambda: Partition(1, 1), ValueError, "two different machines"),
        (lambda: Hold(0, 1, seconds=-1), ValueError, "'seconds' must be"),
        (lambda: Simulation().undo(KillProc(0)), TypeError, "cannot be undone"),
        (lambda: Simulation().inject(KillProc(0)), RuntimeError, "running simulation"),
        (lambda: Simulation().timeline(), RuntimeError, "has not run"),
        (current_simulation, RuntimeError, "running simulation"),
    ],
)
def test_bad_input_is_named(make, error, complaint):
    with pytest.raises(error, match=complaint):
        make()


async def test_the_controller_is_not_killed_by_mistake(simulated_hosts):
    with pytest.raises(ValueError, match="controller's process"):
        await kill_procs(this_proc())
    with pytest.raises(RuntimeError, match="controller's process"):
        kill_this_proc()
    with pytest.raises(TypeError, match="mesh of procs or of actors"):
        await kill_procs(simulated_hosts)
