"""The ways to send a message, and the meshes that they go to."""

import operator

import pytest
import trio
import trio.testing
from core_actors import Probe, rank_at_spawn, wait_at_gate
from core_support import drain, procs_on, spawned, stalled
from shared_hosts import on_hosts

from monarch_trio import (
    Accumulator,
    Actor,
    ActorError,
    Extent,
    Point,
    Port,
    ValueMesh,
    context,
    current_rank,
    endpoint,
    open_port,
    send,
)


@on_hosts
async def test_call_gives_a_value_mesh_shaped_like_the_slice(one_host):
    async with (
        one_host.spawn_procs({"rows": 2, "columns": 3}, preload=[]) as procs,
        procs.spawn("grid", Probe) as grid,
    ):
        for view, ranks in [
            (grid, [0, 1, 2, 3, 4, 5]),
            (grid.slice(rows=1), [3, 4, 5]),
            (grid.slice(columns=slice(0, 3, 2)).flatten("all").slice(all=slice(1, 3)), [2, 3]),
            (grid.flatten("all").split(all=("a", "b"), b=2).slice(b=1), [1, 3, 5]),
            (grid.rename(rows="r").slice(r=-1, columns=0), [3]),
        ]:
            assert await view.run.call(rank_at_spawn) == ValueMesh(view.extent, ranks)
            assert list(view.region.ranks) == ranks
            assert (await view.rank.call()).values() == list(range(len(ranks)))

        values = await grid.run.call(current_rank)
    assert values.item(rows=1, columns=2) == Point(5, Extent(("rows", "columns"), (2, 3)))
    assert list(values) == list(values.items()) == [(each, each) for each in values.values()]


@on_hosts
async def test_hosts_procs_and_actors_share_the_algebra(one_host):
    async with (
        one_host.spawn_procs({"a": 2, "b": 2}, preload=[]) as procs,
        procs.spawn("all", Probe) as actors,
        procs.slice(b=1).rename(a="x").spawn("some", Probe) as some,
    ):
        assert (len(one_host), one_host.sizes, procs.host_mesh) == (1, {}, one_host)
        for mesh in (procs, actors):
            assert (len(mesh), mesh.size(), mesh.size("a")) == (4, 4, 2)
            assert mesh.sizes == mesh.extent == {"a": 2, "b": 2}
            assert mesh.slice(a=0) == mesh.slice(a=-2) != mesh.slice(a=1)
            assert len({mesh, mesh.slice(), mesh.flatten("n")}) == 2
            with pytest.raises(ValueError, match="a: 2, b: 2"):
                mesh.slice(c=0)
        assert (await some.run.call(current_rank)).values() == [{"x": 0}, {"x": 1}]


@on_hosts
async def test_call_one_needs_one_rank(one_host):
    async with spawned(one_host, count=2) as mesh:
        assert await mesh.slice(gpus=slice(1, 2)).run.call_one(rank_at_spawn) == 1
        with pytest.raises(ValueError, match=r"needs a mesh of one rank, not \{gpus: 2"):
            await mesh.note.call_one("sent")
        assert (await mesh.recall.call()).values() == [[], []]


@on_hosts
async def test_choose_takes_the_rank_with_the_fewest_calls_outstanding(one_host):
    async with spawned(one_host, count=3) as mesh:
        assert sorted([await mesh.rank.choose() for _ in range(6)]) == [0, 0, 1, 1, 2, 2]
        port, gates = open_port(senders=2)
        async with mesh.slice(gpus=slice(0, 3, 2)).stall.stream(port):
            await drain(gates)
            assert [await mesh.rank.choose() for _ in range(4)] == [1] * 4


@on_hosts
async def test_stream_sends_on_entry_and_yields_in_order_of_arrival(one_host):
    async def wait_and_tell(port):
        await wait_at_gate(port)
        return current_rank().rank

    async with spawned(one_host, count=3) as mesh:
        port, receiver = open_port(senders=3)
        async with mesh.run.stream(wait_and_tell, port) as replies:
            gates = {point.rank: gate async for point, gate in receiver.ranked()}
            for rank in (2, 0, 1):
                await gates[rank].send(None)
                assert await anext(replies) == rank
            assert await drain(replies) == []
        async with mesh.fail.stream(KeyError()) as replies:
            with pytest.raises(ActorError, match="KeyError"):
                await anext(replies)


@on_hosts
async def test_tasks_may_share_the_replies_of_a_stream(one_host):
    async def take(replies):
        seen.extend(await drain(replies))

    seen = []
    async with (
        spawned(one_host, count=3) as mesh,
        mesh.rank.stream() as replies,
        trio.open_nursery() as nursery,
    ):
        for _ in range(4):
            nursery.start_soon(take, replies)
    assert sorted(seen) == [0, 1, 2]


@on_hosts
async def test_the_replies_of_a_stream_end_with_its_block(one_host):
    async def be_refused(replies):
        with pytest.raises(trio.ClosedResourceError, match="block has ended"):
            await anext(replies)

    async with spawned(one_host) as probe, stalled(probe), trio.open_nursery() as nursery:
        async with probe.rank.stream() as replies:
            nursery.start_soon(be_refused, replies)
            await trio.testing.wait_all_tasks_blocked()
        await be_refused(replies)


@on_hosts
async def test_cast_and_broadcast_reach_every_rank_and_return_nothing(one_host):
    async with spawned(one_host, count=2) as mesh:
        assert await mesh.note.cast(value="cast") is None
        assert mesh.note.broadcast("broadcast") is None
        await trio.to_thread.run_sync(mesh.note.broadcast, "thread")
        await send(mesh.note, (), {"value": "send"})
        expected = ["cast", "broadcast", "thread", "send"]
        assert (await mesh.recall.call()).values() == [expected] * 2


@on_hosts
async def test_send_delivers_results_and_errors_to_a_port_that_it_keeps_open(one_host):
    async with spawned(one_host, count=2) as mesh:
        port, receiver = open_port(int)
        async with stalled(mesh), port:
            await send(mesh.rank, (), {}, port)
        assert sorted([(p.rank, value) async for p, value in receiver.ranked()]) == [(0, 0), (1, 1)]
        with pytest.raises(trio.ClosedResourceError):
            await send(mesh.note, ["sent"], {}, port)

        port, receiver = open_port(int)
        for endpoint_, value, error in [
            (mesh.fail, KeyError(), ActorError),
            (mesh.echo, "text", TypeError),
        ]:
            await send(endpoint_, [value], {}, port, selection="choose")
            with pytest.raises(error):
                await receiver.receive()
        port.close()
        assert await drain(receiver) == []
        assert (await mesh.recall.call()).values() == [[], []]


@on_hosts
async def test_a_sender_that_ends_while_it_owes_results_breaks_the_port(one_host):
    async def delegate(other, port):
        async with port:
            await send(other.rank, (), {}, port)

    async with spawned(one_host) as slow:
        port, receiver = open_port()
        async with stalled(slow):
            async with spawned(one_host) as middle:
                await middle.run.call(delegate, slow, port)
            with pytest.raises(trio.BrokenResourceError):
                await receiver.receive()


@on_hosts
async def test_an_accumulator_folds_in_rank_order(one_host):
    async def later_ranks_first(suffix):
        await trio.sleep(0.02 * (2 - current_rank().rank))
        return f"{current_rank().rank}{suffix}"

    async with spawned(one_host, count=3) as mesh:
        joined = Accumulator(mesh.run, ">", operator.add)
        assert await joined.accumulate(later_ranks_first, ",") == ">0,1,2,"
        assert await joined.accumulate(later_ranks_first, "") == ">012"


@on_hosts
async def test_an_explicit_port_may_be_answered_later_and_by_anyone(one_host):
    class Desk(Actor):
        @endpoint(explicit_response_port=True)
        def ask(self, port: Port[int], number: int) -> None:
            self.pending = port, number

        @endpoint
        def answer(self, wrongly: bool = False) -> None:
            port, number = self.pending
            port.send_nowait("text" if wrongly else number + 1)

        @endpoint(explicit_response_port=True)
        def refer(self, port: Port[bytes], other: Probe, size: int) -> None:
            other.run.broadcast(port.send, bytes(size))

        @endpoint(explicit_response_port=True)
        def delegate(self, port: Port[int], other: Probe, name: str, *args) -> None:
            context().run(send, getattr(other, name), args, {}, port)

    async with spawned(one_host, Desk) as desk, spawned(one_host) as other:
        async with desk.ask.stream(1) as replies:
            with pytest.raises(ActorError, match="expected int, got str"):
                await desk.answer.call(wrongly=True)
            await desk.answer.call()
            assert await drain(replies) == [2]
        with pytest.raises(ActorError, match="takes one value"):
            await desk.answer.call()
        for size in (0, 1, 1 << 20):
            assert await desk.refer.call_one(other, size) == bytes(size)
        assert await desk.delegate.call_one(other, "echo", 5) == 5
        with pytest.raises(ActorError, match="KeyError"):
            await desk.delegate.call_one(other, "fail", KeyError())


@on_hosts
async def test_endpoints_are_inherited_and_stay_methods_inside_the_actor(one_host):
    class Child(Probe):
        def __init__(self, name, cls, *, self_):
            self.arguments = name, cls, self_

        @endpoint
        async def echo(self, value):
            return [await super().echo(value), await self.rank(), *self.arguments]

    async with (
        procs_on(one_host) as procs,
        procs.spawn("child", Child, name="n", cls="c", self_="s") as child,
    ):
        assert await child.echo.call_one(1) == [1, 0, "n", "c", "s"]
        assert {"echo", "rank", "slice"} <= set(dir(child))


@on_hosts
async def test_an_error_for_a_response_port_is_not_overtaken_by_the_ports_end(one_host):
    class Desk(Actor):
        @endpoint(explicit_response_port=True)
        async def delegate(self, port: Port[int], other: Probe) -> None:
            await send(other.fail, [KeyError()], {}, port)

    # The two would race in Trio's random order of tasks, so many calls make a loss certain.
    async with spawned(one_host, Desk) as desk, spawned(one_host) as other:
        for _ in range(300):
            with pytest.raises(ActorError, match="KeyError"):
                await desk.delegate.call_one(other)
