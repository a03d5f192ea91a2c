"""The `Restart` policy."""

import signal
from contextlib import asynccontextmanager

import pytest
import trio
from supervised_actors import (
    Announcer,
    Counter,
    Holder,
    Parent,
    ThreadedCounter,
    TidyCounter,
    bootstrap,
    open_journal,
)

from monarch_trio import ActorError, HostMesh, MeshFailure, Restart, Settings
from monarch_trio.testing import Hold, kill_procs

two_hosts = pytest.mark.cluster(hosts=2)


@asynccontextmanager
async def open_counters(hosts, cls=Counter, *args, on_actors=None, on_procs=None):
    """Two on each host, with the journal emptied of their start."""
    launch = hosts.spawn_procs({"gpus": 2}, bootstrap)
    async with launch.supervised(on_procs) if on_procs else launch as procs:
        launch = procs.flatten("rank").spawn("counters", cls, *args)
        async with launch.supervised(on_actors) if on_actors else launch as counters:
            journal = await open_journal()
            await journal.take.call_one()
            yield counters, journal


async def add(counters):
    return (await counters.add.call()).values()


@two_hosts
@pytest.mark.parametrize("where", ["on_actors", "on_procs"])
async def test_only_the_dead_rank_gets_a_new_proc_its_bootstrap_and_a_new_actor(hosts, where):
    history = [10]
    async with open_counters(hosts, Counter, history, **{where: Restart(2)}) as (counters, journal):
        history.append(99)  # too late to count
        last = counters.slice(rank=3)
        for others in (11, 13):
            await kill_procs(last)
            assert await add(counters) == [others, others, others, 11]
            assert await add(counters) == [others + 1, others + 1, others + 1, 12]
            assert await journal.take.call_one() == ["bootstrap 3", "setup 3"]


async def test_a_failed_actor_is_cleaned_up_and_made_again_in_the_same_proc(hosts):
    async with open_counters(hosts, TidyCounter, on_actors=Restart(1)) as (counters, journal):
        await add(counters)
        await counters.slice(rank=1).stumble.cast()
        await journal.wait_for.call_one("setup 1")
        assert await add(counters) == [2, 1]
        assert await journal.take.call_one() == ["cleanup 1 after ValueError", "setup 1"]


async def test_an_actor_with_a_thread_is_made_again(hosts):
    async with open_counters(hosts, ThreadedCounter, on_actors=Restart(2)) as (counters, _):
        await add(counters)
        await kill_procs(counters.slice(rank=0))
        assert await add(counters) == [1, 2]
        await counters.slice(rank=1).stumble.cast()
        try:
            count = await counters.slice(rank=1).add.call_one()
        except MeshFailure:  # it had reached the old actor's queue
            count = await counters.slice(rank=1).add.call_one()
        assert count == 1


async def test_an_error_that_a_caller_gets_restarts_nothing(hosts):
    async with open_counters(hosts, on_actors=Restart(0)) as (counters, journal):
        with pytest.raises(ActorError):
            await counters.stumble.call()
        assert await add(counters) == [1, 1]
        assert await journal.take.call_one() == []


@pytest.mark.parametrize("count", [None, 2])
async def test_handles_that_other_actors_hold_reach_the_new_actor(mesh_backend, count):
    async with (
        HostMesh.local(count) as hosts,
        open_counters(hosts, on_actors=Restart(2)) as (counters, journal),
        hosts.spawn_procs(preload=[]) as procs,
        procs.spawn("holders", Holder, counters.slice(rank=1)) as holders,
    ):
        for fail in (kill_procs, lambda counter: counter.stumble.cast()):
            await holders.add.call()
            await fail(counters.slice(rank=1))
            await journal.wait_for.call_one("setup 1")
            assert sorted((await holders.add.call()).values()) == [[1], [2]][: len(holders)]
            assert "a holder was told" not in await journal.take.call_one()


@two_hosts
async def test_calls_in_flight_raise_and_are_never_replayed(hosts):
    async def expect_failure(call):
        with pytest.raises(MeshFailure) as caught:
            await call()
        assert caught.value.signal == signal.SIGKILL

    async with open_counters(hosts, on_actors=Restart(1)) as (counters, journal):
        victim = counters.slice(rank=2)
        await journal.hold.call_one("work")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(expect_failure, victim.work.call_one)
            await journal.wait_for.call_one("work")
            await victim.add.cast()
            nursery.start_soon(expect_failure, victim.add.call_one)
            await counters.slice(rank=3).add.call_one()  # by now, that has been sent
            await kill_procs(victim)
        assert await victim.add.call_one() == 1
        assert await journal.take.call_one() == ["work", "bootstrap 2", "setup 2"]
        await journal.release.call_one("work")


@pytest.mark.parametrize("stage", ["bootstrap 1", "setup 1"])
async def test_messages_during_a_restart_wait_for_it_in_order(hosts, stage):
    async with open_counters(hosts, on_actors=Restart(1)) as (counters, journal):
        await journal.hold.call_one(stage)
        await kill_procs(counters.slice(rank=1))
        await counters.add.cast()
        await journal.wait_for.call_one(stage)
        async with counters.add.stream() as replies:
            assert await anext(replies) == 2  # the other rank carries on
            await journal.release.call_one(stage)
            assert await anext(replies) == 2


@pytest.mark.parametrize("where", ["on_actors", "on_procs"])
async def test_a_spent_budget_escalates(hosts, where):
    restarts = 0
    with pytest.raises(MeshFailure, match="exited with status 3") as caught:  # noqa: PT012
        async with open_counters(hosts, **{where: Restart(2, within=1000)}) as (counters, _):
            while True:
                with pytest.raises(MeshFailure):
                    await counters.slice(rank=restarts % 2).exit.call_one()
                await add(counters)
                restarts += 1
    assert restarts == 2
    assert [point.rank for point in caught.value.points] == [0]


async def test_the_budget_forgets_old_restarts(simulated_hosts):
    survived = []
    with pytest.raises(MeshFailure):  # noqa: PT012
        async with open_counters(simulated_hosts, on_actors=Restart(1, 60)) as (counters, _):
            for pause in (0, 61, 61, 50):
                await trio.sleep(pause)
                await kill_procs(counters.slice(rank=0))
                await add(counters)
                survived.append(pause)
    assert survived == [0, 61, 61]


@pytest.mark.parametrize("stage", ["bootstrap 1", "setup 1"])
async def test_a_restart_that_raises_is_tried_again_while_the_budget_lasts(hosts, stage):
    with pytest.raises(MeshFailure, match=f"{stage} was spoilt") as caught:  # noqa: PT012
        async with open_counters(hosts, on_actors=Restart(5)) as (counters, journal):
            await journal.spoil.call_one(stage, 2)
            await kill_procs(counters.slice(rank=1))
            await journal.wait_for.call_one(stage, 3)
            totals = await add(counters)
            await journal.spoil.call_one(stage, 100)
            await kill_procs(counters.slice(rank=1))
            await trio.sleep_forever()
    assert totals == [1, 1]
    assert isinstance(caught.value.exception, OSError)


@pytest.mark.parametrize("stage", ["bootstrap 1", "setup 1"])
async def test_a_failure_at_the_first_start_is_raised_and_not_retried(simulated_hosts, stage):
    journal = await open_journal()
    await journal.spoil.call_one(stage, 1)
    with pytest.raises(ActorError, match="spoilt"):
        async with open_counters(simulated_hosts, on_actors=Restart(5), on_procs=Restart(5)):
            pass


async def test_a_proc_that_dies_again_during_its_restart(hosts):
    async with open_counters(hosts, on_actors=Restart(2)) as (counters, journal):
        await journal.hold.call_one("bootstrap 1")
        for times in (1, 2):
            await kill_procs(counters.slice(rank=1))
            await journal.wait_for.call_one("bootstrap 1", times)
        await journal.release.call_one("bootstrap 1")
        assert await add(counters) == [1, 1]


async def test_cancelling_the_block_ends_a_restart_that_hangs(hosts):
    with trio.CancelScope() as scope:
        async with open_counters(hosts, on_actors=Restart(1)) as (counters, journal):
            await journal.hold.call_one("bootstrap 1")
            await kill_procs(counters.slice(rank=1))
            await journal.wait_for.call_one("bootstrap 1")
            scope.cancel()
            await trio.sleep_forever()
    assert scope.cancelled_caught


async def test_a_normal_exit_waits_for_a_restart_and_its_messages(hosts):
    async with open_counters(hosts, TidyCounter, on_actors=Restart(1)) as (counters, journal):
        await kill_procs(counters.slice(rank=1))
        await counters.slice(rank=1).work.cast()
    events = [each for each in await journal.take.call_one() if "0" not in each]
    assert events == ["bootstrap 1", "setup 1", "work", "cleanup 1 after NoneType"]


async def test_a_neighbour_without_a_policy_fails_with_the_proc(hosts):
    async with (
        hosts.spawn_procs(preload=[]) as procs,
        procs.spawn("supervised", Counter).supervised(Restart(1)) as supervised,
    ):
        with pytest.raises(MeshFailure, match="actor mesh 'neighbour' lost"):  # noqa: PT012
            async with procs.spawn("neighbour", Counter):
                await kill_procs(procs)
                await trio.sleep_forever()
        assert await supervised.add.call_one() == 1


@pytest.mark.parametrize("all_ranks", [False, True])
async def test_the_actors_of_a_proc_come_back_in_their_first_order(hosts, all_ranks):
    async with (
        hosts.spawn_procs(preload=[]).supervised(Restart(2, all_ranks=all_ranks)) as procs,
        procs.spawn("older", Announcer),
        procs.spawn("younger", Announcer) as younger,
    ):
        journal = await open_journal()
        await journal.take.call_one()
        await journal.hold.call_one("older begins")
        for times in (1, 2):
            await kill_procs(younger)
            await journal.wait_for.call_one("older begins", times)
        await journal.release.call_one("older begins")
        await younger.add.call_one()
        assert await journal.take.call_one() == [
            *["older begins"] * 2,
            *["older is ready", "younger begins", "younger is ready"],
        ]


async def test_restarting_procs_bring_back_the_actors_that_others_own(hosts):
    async with (
        hosts.spawn_procs(preload=[]).supervised(Restart(1)) as procs,
        hosts.spawn_procs(preload=[]) as other,
        other.spawn("parent", Parent) as parent,
    ):
        child = await parent.adopt.call_one(procs, "child", Counter)
        await add(child)
        await kill_procs(procs)
        assert await add(child) == [1]


async def test_a_restarted_owner_starts_without_its_old_children(hosts):
    async with (
        hosts.spawn_procs(preload=[]) as procs,
        procs.spawn("parent", Parent).supervised(Restart(1)) as parent,
    ):
        old = await parent.adopt.call_one(hosts, "children", Counter)
        journal = await open_journal()
        await journal.hold.call_one("work")
        async with old.work.stream() as replies:
            await kill_procs(parent)
            with pytest.raises(MeshFailure):
                await anext(replies)
        await journal.release.call_one("work")
        assert await add(await parent.adopt.call_one(hosts, "children", Counter)) == [1, 1]


@two_hosts
async def test_all_ranks_of_an_actor_mesh_restart_as_one(hosts):
    policy = Restart(2, all_ranks=True)
    async with open_counters(hosts, TidyCounter, on_actors=policy) as (counters, journal):
        await add(counters)
        await kill_procs(counters.slice(rank=1))
        assert await add(counters) == [1, 1, 1, 1]
        events = await journal.take.call_one()
        assert [each for each in events if "bootstrap" in each] == ["bootstrap 1"]
        assert [each.split()[0] for each in events if "bootstrap" not in each] == [
            *["cleanup"] * 3,
            *["setup"] * 4,
        ]
        await counters.slice(rank=2).stumble.cast()
        await journal.wait_for.call_one("setup 0")
        assert await add(counters) == [1, 1, 1, 1]


@pytest.mark.cluster(settings=Settings(grace=0.5))
async def test_a_rank_that_hangs_gets_a_new_proc_when_all_restart(hosts):
    policy = Restart(1, all_ranks=True)
    async with open_counters(hosts, ThreadedCounter, on_actors=policy) as (counters, journal):
        await counters.slice(rank=0).hang.cast()
        await journal.wait_for.call_one("hanging")
        await kill_procs(counters.slice(rank=1))
        assert await add(counters) == [1, 1]
        assert "bootstrap 0" in await journal.take.call_one()


async def test_a_policy_on_procs_does_not_cover_an_actors_own_failure(simulated_hosts):
    with pytest.raises(MeshFailure, match="the first cause"):
        async with open_counters(simulated_hosts, on_procs=Restart(9)) as (counters, _):
            await counters.stumble.cast()


@two_hosts
async def test_all_procs_restart_as_one_and_deaths_meanwhile_cost_nothing(hosts):
    policy = Restart(2, all_ranks=True)
    async with open_counters(hosts, on_procs=policy) as (counters, journal):
        for victims in (slice(1, 2), slice(2, 4)):
            await add(counters)
            await kill_procs(counters.slice(rank=victims))
            assert await add(counters) == [1, 1, 1, 1]
            events = await journal.take.call_one()
            assert sorted(events) == [f"{e} {n}" for e in ("bootstrap", "setup") for n in range(4)]


@pytest.mark.parametrize(
    ("arguments", "error"), [((-1,), ValueError), ((1.5,), TypeError), ((1, 0), ValueError)]
)
def test_a_policy_that_makes_no_sense(arguments, error):
    with pytest.raises(error):
        Restart(*arguments)


@two_hosts
async def test_news_of_a_failure_and_a_death_at_once_cost_one_restart(simulation, simulated_hosts):
    async with open_counters(simulated_hosts, on_actors=Restart(1)) as (counters, _):
        victim = counters.slice(rank=3)
        simulation.inject(Hold(1, "controller", seconds=2))
        await victim.stumble.cast()
        await trio.sleep(1)
        await kill_procs(victim)
        assert await add(counters) == [1, 1, 1, 1]
