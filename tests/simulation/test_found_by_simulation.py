"""Faults of the runtime that the model test has found. Each is swept over moments and seeds."""

import contextlib
from typing import ClassVar

import pytest
import trio
from toy_programs import Log, Writer

from monarch_trio import Actor, ActorError, MeshFailure, Restart, current_rank, endpoint
from monarch_trio.testing import KillProc, Simulation, Slow, current_simulation, kill_procs


def test_a_death_just_as_a_supervised_mesh_begins_to_stop():
    async def program(hosts, turns):
        async with hosts.spawn_procs() as procs, procs.spawn("log", Log).supervised(Restart(1)):
            current_simulation().inject(KillProc(0))
            for _ in range(turns):
                await trio.lowlevel.checkpoint()

    for seed in range(40):
        with contextlib.suppress(MeshFailure):
            Simulation(None, seed=seed).run(program, seed % 5)


@pytest.mark.parametrize("seed", range(3))
def test_an_actor_comes_back_though_an_older_one_is_abandoned_during_its_restart(seed):
    async def program(hosts):
        async with (
            hosts.spawn_procs().supervised(Restart(1)) as procs,
            procs.spawn("older", Log) as older,
            procs.spawn("younger", Log) as younger,
        ):
            await kill_procs(procs)
            await trio.lowlevel.checkpoint()
            older.cancel()
            return await younger.add.call_one(0)

    assert Simulation(1, seed=seed).run(program) == 1


def test_a_call_to_an_actor_that_was_not_restarted_with_its_proc_is_refused():
    async def accept(failure):
        return True

    async def program(hosts):
        async with (
            hosts.spawn_procs() as procs,
            procs.spawn("lost", Log).supervised(accept) as lost,
            procs.spawn("writers", Writer).supervised(Restart(1)) as writers,
        ):
            await writers.write_now.call(lost)  # so that the hosts know each other
            await kill_procs(procs.slice(hosts=0))
            with pytest.raises(ActorError, match="not restarted"):
                await writers.slice(hosts=1).write_now.call_one(lost.slice(hosts=0))

    for seed in range(30):
        Simulation(2, seed=seed).run(program)


async def kill_newborns_behind_a_slow_link():
    current_simulation().inject(Slow("controller", 0, bandwidth=2000, seconds=1))
    for _ in range(200):
        current_simulation().inject(KillProc(0))
        await trio.sleep(0.005)


def test_a_proc_that_dies_before_its_owner_has_reached_it_fails_the_start():
    async def program(hosts):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(kill_newborns_behind_a_slow_link)
            await trio.sleep(0.1)
            with pytest.raises(MeshFailure, match="SIGKILL"):
                await hosts.spawn_procs().supervised(Restart(100)).start(nursery)

    for seed in range(3):
        Simulation(1, seed=seed).run(program)


def test_a_successor_that_dies_before_its_owner_has_reached_it_is_restarted():
    async def program(hosts):
        async with (
            hosts.spawn_procs().supervised(Restart(100)) as procs,
            procs.spawn("log", Log) as log,
        ):
            await kill_newborns_behind_a_slow_link()
            await trio.sleep(1)
            return await log.add.call_one(0)

    assert [Simulation(1, seed=seed).run(program) for seed in range(3)] == [1] * 3


class Witness(Actor):
    ranks_called: ClassVar[list[int]] = []

    @endpoint
    async def meet(self, other):
        await other.note.cast()

    @endpoint
    async def call_after(self, delay, others):
        await trio.sleep(delay)
        try:
            await others.note.call(True)
        except MeshFailure:
            return False
        return True

    @endpoint
    async def note(self, counts=False):
        if counts:
            self.ranks_called.append(current_rank().rank)


def test_g4_an_owners_call_to_a_mesh_that_is_stopping_starts_on_all_ranks_or_on_none():
    async def program(hosts, delay):
        async with (
            hosts.spawn_procs() as procs,
            procs.spawn("witnesses", Witness) as witnesses,
            trio.open_nursery() as nursery,
        ):
            await witnesses.slice(hosts=0).meet.call_one(witnesses.slice(hosts=1))
            nursery.start_soon(witnesses.stop)
            await trio.sleep(delay)
            with contextlib.suppress(MeshFailure, trio.ClosedResourceError):
                await witnesses.note.call(True)

    for seed in range(12):
        Witness.ranks_called.clear()
        Simulation(2, seed=seed).run(program, 0.001 * seed)
        assert sorted(Witness.ranks_called) in ([], [0, 1])


def test_g4_a_strangers_call_that_races_a_stop_raises_unless_all_ranks_ran_it():
    async def stop_soon(witnesses):
        await trio.sleep(0.001)
        await witnesses.stop()

    async def program(hosts, delay):
        async with (
            hosts.spawn_procs() as procs,
            procs.spawn("strangers", Witness) as strangers,
            procs.spawn("witnesses", Witness) as witnesses,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(stop_soon, witnesses)
            return await strangers.slice(hosts=0).call_after.call_one(delay, witnesses)

    outcomes = set()
    for seed, delay in enumerate([0, 0.001, 0.002, 0.1] * 4):
        Witness.ranks_called.clear()
        returned = Simulation(2, seed=seed).run(program, delay)
        outcomes.add((returned, len(Witness.ranks_called)))
    assert {(False, 0), (False, 1)} <= outcomes <= {(False, 0), (False, 1), (True, 2)}


def test_two_deaths_during_a_spawn_raise_one_plain_error():
    async def program(hosts):
        async with trio.open_nursery() as nursery:
            procs = await hosts.spawn_procs({"gpus": 2}).start(nursery)
            with trio.CancelScope(shield=True):
                # The first death comes just behind the constructor's answer.
                current_simulation().inject(KillProc(1, at=3), KillProc(0, at=5))
                with pytest.raises((MeshFailure, trio.ClosedResourceError)):
                    async with procs.slice(gpus=0).spawn("log", Log):
                        await trio.sleep_forever()

    for seed in range(60):
        with pytest.RaisesGroup(MeshFailure):
            Simulation(None, seed=seed).run(program)
