"""`get_or_spawn_controller`."""

import os

import pytest
import trio
from supervised_actors import (
    Counter,
    Parent,
    ThreadedCounter,
    TidyCounter,
    open_journal,
)

from monarch_trio import (
    Actor,
    ActorError,
    HostMesh,
    MeshFailure,
    endpoint,
    get_or_spawn_controller,
    this_proc,
)
from monarch_trio.testing import kill_procs


class Client(Actor):
    @endpoint
    async def add(self) -> int:
        return await (await get_or_spawn_controller("tally", Counter, [100])).add.call_one()


@pytest.mark.cluster(hosts=2)
async def test_ranks_that_ask_at_once_share_one_actor_which_outlives_them(hosts):
    async def carry_on(failure):
        return True

    async with (
        hosts.spawn_procs({"gpus": 2}, preload=[]).supervised(carry_on) as procs,
        procs.spawn("clients", Client) as clients,
    ):
        assert sorted((await clients.add.call()).values()) == [101, 102, 103, 104]
        await kill_procs(procs)
    tally = await get_or_spawn_controller("tally", Counter, [0])
    assert await tally.add.call_one() == 105
    assert await (await get_or_spawn_controller("other", Counter)).add.call_one() == 1


async def test_it_runs_in_the_controllers_process(real_hosts):
    class Witness(Actor):
        @endpoint
        def where(self):
            return os.getpid(), this_proc()

    witness = await get_or_spawn_controller("witness", Witness)
    assert await witness.where.call_one() == (os.getpid(), this_proc())


async def test_the_outermost_block_owns_it(mesh_backend, tmp_path):
    class Keeper(Actor):
        def __cleanup__(self, exc):
            (tmp_path / "ended").write_text(repr(exc))

    async with HostMesh.local():
        async with HostMesh.local():
            keeper = await get_or_spawn_controller("keeper", Keeper)
        assert await get_or_spawn_controller("keeper", Keeper) == keeper
        with pytest.raises(RuntimeError, match="only the owner's own handle"):
            await keeper.stop()
        assert not (tmp_path / "ended").exists()
    assert (tmp_path / "ended").read_text() == "None"
    with pytest.raises(RuntimeError, match="only inside"):
        await get_or_spawn_controller("keeper", Keeper)


async def test_its_failure_ends_the_outermost_block(mesh_backend):
    with pytest.raises(MeshFailure, match=r"'fragile'.*the first cause"):  # noqa: PT012
        async with HostMesh.local() as hosts, hosts.spawn_procs(preload=[]):
            await (await get_or_spawn_controller("fragile", ThreadedCounter)).stumble.cast()
            await trio.sleep_forever()


async def test_it_may_own_meshes_and_use_older_named_actors_as_it_ends(mesh_backend):
    async with HostMesh.local() as hosts:
        parent = await get_or_spawn_controller("parent", Parent)
        await open_journal()
        tidy = await get_or_spawn_controller("tidy", TidyCounter)
        children = await parent.adopt.call_one(hosts, "children", TidyCounter)
        assert (await children.add.call()).values() == [1, 1]
        assert await tidy.add.call_one() == 1


async def test_mistakes_are_raised_to_the_caller_and_leave_the_name_free(hosts):
    await (await open_journal()).spoil.call_one("setup 0", 1)
    with pytest.raises(ActorError, match="spoilt") as caught:
        await get_or_spawn_controller("name", Counter)
    assert isinstance(caught.value.exception, OSError)
    with pytest.raises(TypeError, match="argument 'history'"):
        await get_or_spawn_controller("name", Counter, "not a list")
    with pytest.raises(TypeError, match="subclass of Actor"):
        await get_or_spawn_controller("name", dict)
    assert await (await get_or_spawn_controller("name", Counter)).add.call_one() == 1
    with pytest.raises(TypeError, match=r"that name belongs to .*Counter.*not to a Parent"):
        await get_or_spawn_controller("name", Parent)


async def test_a_cancelled_caller_leaves_one_actor(hosts):
    journal = await open_journal()
    await journal.hold.call_one("setup 0")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(get_or_spawn_controller, "slow", Counter, [7])
        await journal.wait_for.call_one("setup 0")
        nursery.cancel_scope.cancel()
    await journal.release.call_one("setup 0")
    assert await (await get_or_spawn_controller("slow", Counter)).add.call_one() == 8
