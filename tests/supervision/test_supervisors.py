"""Handlers, ``__supervise__``, and how a failure climbs."""

import signal

import pytest
import trio
from supervised_actors import (
    Counter,
    Foreman,
    Holder,
    Parent,
    Supervisor,
    ThreadedForeman,
    open_journal,
)

from monarch_trio import MeshFailure, Restart
from monarch_trio.testing import CrashHost, kill_procs


class Handler:
    def __init__(self, verdict=True):
        self.verdict = verdict
        self.failures = []
        self.called = trio.Event()

    async def __call__(self, failure):
        self.failures.append(failure)
        self.called.set()
        if isinstance(self.verdict, Exception):
            raise self.verdict
        return self.verdict


def spawn_two(hosts):
    return hosts.spawn_procs({"gpus": 2}, preload=[])


@pytest.mark.cluster(hosts=2)
@pytest.mark.parametrize("where", ["counters", "procs"])
async def test_after_true_the_slices_that_avoid_the_dead_rank_keep_working(hosts, where):
    def supervised(launch, name):
        return launch.supervised(handler) if name == where else launch

    handler = Handler()
    async with (
        supervised(spawn_two(hosts), "procs") as procs,
        supervised(procs.spawn("counters", Counter), "counters") as counters,
    ):
        await kill_procs(procs.slice(hosts=1, gpus=0))
        await handler.called.wait()
        with pytest.raises(MeshFailure, match="SIGKILL"):
            await counters.add.call()
        with pytest.raises(MeshFailure, match="SIGKILL"):
            await counters.add.cast()
        assert (await counters.slice(gpus=1).add.call()).values() == [1, 1]
        assert (await counters.slice(hosts=0).add.call()).values() == [1, 2]
        for _ in range(6):
            await counters.add.choose()
        async with procs.slice(hosts=0).spawn("more", Counter) as more:
            assert (await more.add.call()).values() == [1, 1]
    (failure,) = handler.failures
    assert (failure.mesh_name, failure.signal) == (where, signal.SIGKILL)
    assert [dict(point) for point in failure.points] == [{"hosts": 1, "gpus": 0}]


async def test_only_an_explicit_true_stops_a_failure(hosts):
    async with spawn_two(hosts) as procs:
        for verdict in (None, False, 1, "yes"):
            handler = Handler(verdict)
            with pytest.raises(MeshFailure, match="the first cause") as caught:  # noqa: PT012
                async with procs.spawn("counters", Counter).supervised(handler) as counters:
                    await counters.slice(gpus=1).stumble.cast()
                    await trio.sleep_forever()
            assert handler.failures == [caught.value]


async def test_what_a_handler_raises_leaves_the_block(hosts):
    handler = Handler(KeyError("a bug in the handler"))
    async with spawn_two(hosts) as procs:
        with pytest.raises(KeyError) as caught:  # noqa: PT012
            async with procs.spawn("counters", Counter).supervised(handler) as counters:
                await counters.slice(gpus=1).stumble.cast()
                await trio.sleep_forever()
    assert caught.value.__context__ is handler.failures[0]


async def test_a_handler_can_call_the_survivors_and_stop_the_mesh(hosts):
    async def save_and_stop(failure):
        saved.append(await counters.slice(gpus=0).add.call_one())
        await counters.stop()
        stopped.set()
        return True

    saved, stopped = [], trio.Event()
    async with (
        spawn_two(hosts) as procs,
        procs.spawn("counters", Counter).supervised(save_and_stop) as counters,
    ):
        await kill_procs(procs.slice(gpus=1))
        await stopped.wait()
    assert saved == [1]


async def test_each_failure_is_handled_once(hosts):
    handler = Handler()
    async with spawn_two(hosts).supervised(handler) as procs, procs.spawn("counters", Counter):
        await kill_procs(procs)
    assert sorted(failure.points[0].rank for failure in handler.failures) == [0, 1]


async def test_a_handler_further_out_hears_what_an_inner_policy_passes_on(hosts):
    for inner in (Handler(False), Restart(0)):
        outer = Handler()
        async with (
            spawn_two(hosts).supervised(outer) as procs,
            procs.spawn("counters", Counter).supervised(inner) as counters,
        ):
            await kill_procs(procs.slice(gpus=1))
            await outer.called.wait()
            assert await counters.slice(gpus=0).add.call_one() == 1
        assert len(outer.failures) == 1


async def test_a_failure_that_a_handler_has_not_settled_outlives_a_cancelled_block(hosts):
    async def dither(failure):
        scope.cancel()
        await trio.sleep_forever()

    with pytest.raises(MeshFailure, match="SIGKILL"), trio.CancelScope() as scope:  # noqa: PT012
        async with spawn_two(hosts).supervised(dither) as procs:
            await kill_procs(procs.slice(gpus=1))
            await trio.sleep_forever()


async def test_a_policy_is_checked_when_it_is_given(simulated_hosts):
    for policy in (lambda failure: True, Restart, None):
        with pytest.raises(TypeError, match="a Restart or an async function"):
            spawn_two(simulated_hosts).supervised(policy)
    with pytest.raises(RuntimeError, match="one policy"):
        spawn_two(simulated_hosts).supervised(Restart(1)).supervised(Handler())


@pytest.mark.cluster(hosts=2)
async def test_a_handler_covers_a_lost_host_and_restart_does_not(simulation, simulated_hosts):
    handler = Handler()
    async with (
        spawn_two(simulated_hosts) as procs,
        procs.spawn("counters", Counter).supervised(handler) as counters,
    ):
        with pytest.raises(MeshFailure, match="was lost"):  # noqa: PT012
            async with spawn_two(simulated_hosts).supervised(Restart(9)):
                simulation.inject(CrashHost(1))
                await trio.sleep_forever()
        assert (await counters.slice(hosts=0).add.call()).values() == [1, 1]
    (failure,) = handler.failures
    assert [point.rank for point in failure.points] == [2, 3]


@pytest.mark.cluster(hosts=2)
async def test_only_the_owner_is_told_and_holders_see_their_calls_fail(hosts):
    async with (
        hosts.slice(hosts=0).spawn_procs(preload=[]) as procs,
        procs.spawn("owner", Supervisor, True) as owner,
    ):
        journal = await open_journal()
        children = await owner.adopt.call_one(hosts.slice(hosts=1), "children", Counter)
        async with procs.spawn("holder", Holder, children) as holder:
            await kill_procs(children.slice(gpus=1))
            await journal.wait_for.call_one("supervise")
            assert await holder.add.call_one() == "lost 1"
        with pytest.raises(MeshFailure, match="SIGKILL"):
            await children.add.call()
        await children.slice(gpus=0).add.call_one()
        (failure,) = await owner.heard.call_one()
        assert (failure.mesh_name, failure.signal) == ("children' procs", signal.SIGKILL)
        assert "a holder was told" not in await journal.take.call_one()


async def test_without_true_an_owner_fails_with_its_child(hosts):
    async with spawn_two(hosts) as procs:
        for arguments in [(Parent,), (Supervisor, None), (Supervisor, 1)]:
            with pytest.raises(MeshFailure) as caught:  # noqa: PT012
                async with procs.slice(gpus=0).spawn("owner", *arguments) as owner:
                    children = await owner.adopt.call_one(procs, "children", Counter)
                    await children.slice(gpus=1).stumble.cast()
                    await trio.sleep_forever()
            assert caught.value.mesh_name == "owner"
            assert repr(caught.value.exception) == "ValueError('the first cause')"


async def test_a_supervise_that_raises_fails_its_actor_and_shows_both_errors(hosts):
    async with spawn_two(hosts) as procs:
        await (await open_journal()).spoil.call_one("supervise", 1)
        with pytest.raises(MeshFailure, match="supervise was spoilt") as caught:  # noqa: PT012
            async with procs.slice(gpus=0).spawn("owner", Supervisor, True) as owner:
                children = await owner.adopt.call_one(procs, "children", Counter)
                await children.slice(gpus=1).stumble.cast()
                await trio.sleep_forever()
    assert "the first cause" in str(caught.value)


async def test_a_report_that_has_climbed_three_levels_leads_with_the_first_cause(hosts):
    async with spawn_two(hosts) as procs:
        with pytest.raises(MeshFailure) as caught:  # noqa: PT012
            async with procs.slice(gpus=0).spawn("top", Parent) as top:
                middle = await top.adopt.call_one(procs.slice(gpus=1), "middle", Supervisor, False)
                leaves = await middle.adopt.call_one(hosts, "leaves", Counter)
                await leaves.slice(gpus=1).exit.cast()
                await trio.sleep_forever()
    first, *climb = caught.value.headline.splitlines()
    assert "leaves" in first
    assert "lost rank gpus=1/2" in first
    assert first.endswith("exited with status 3")
    assert [line.split("'")[1] for line in climb] == ["middle", "top"]
    assert (caught.value.mesh_name, caught.value.exit_code) == ("top", 3)


async def test_an_owner_hears_only_once_its_childs_budget_is_spent(hosts):
    async with spawn_two(hosts) as procs, procs.slice(gpus=0).spawn("o", Supervisor, True) as owner:
        journal = await open_journal()
        children = await owner.adopt.call_one(hosts, "children", Counter, policy=Restart(2))
        await kill_procs(children.slice(gpus=1))
        assert (await children.add.call()).values() == [1, 1]
        assert await owner.heard.call_one() == []
        await journal.spoil.call_one("bootstrap 1", 100)
        await kill_procs(children.slice(gpus=1))
        await journal.wait_for.call_one("supervise")
        with pytest.raises(MeshFailure, match="spoilt"):
            await children.add.call()
        await children.slice(gpus=0).add.call_one()
        (failure,) = await owner.heard.call_one()
        assert "bootstrap 1 was spoilt" in str(failure)


@pytest.mark.parametrize("cls", [Foreman, ThreadedForeman])
async def test_an_owner_can_replace_its_child(hosts, cls):
    async with hosts.spawn_procs(preload=[]) as procs, procs.spawn("o", cls, procs) as owner:
        journal = await open_journal()
        _, old = await owner.state.call_one()
        await old.stumble.cast()
        await journal.wait_for.call_one("the child is ready", 2)
        replacements, new = await owner.state.call_one()
        assert (replacements, await new.add.call_one()) == (1, 1)
        with pytest.raises(MeshFailure):
            await old.add.call_one()
