"""G5: order, one message at a time, and deadlocks."""

import random

import pytest
import trio
from core_actors import wait_at_gate
from core_support import drain, on_both_engines, spawned, stalled

from monarch_trio import ActorError, DeadlockError, context, open_port, send


async def interleave(mesh):
    """Send numbered messages in every way, and return those that each rank must have."""
    rng, expected = random.Random(5), [[], [], []]
    port, _receiver = open_port()
    for number in range(150):
        ranks = rng.choice([slice(0, 3), slice(0, 3, 2), slice(1, 3), slice(1, 2)])
        note = mesh.slice(gpus=ranks).note
        padding = bytes(rng.choice([0, 0, 0, 100, 60_000, 70_000, 70_000, 1 << 20]))
        if number == 75:
            padding = bytes(9 << 20)
        match rng.randrange(6):
            case 0:
                await note.call(number, padding)
            case 1:
                await send(note, (number, padding), {}, port)
            case 2:
                try:
                    note.broadcast(number, padding)
                except trio.WouldBlock:
                    continue
            case _:
                await note.cast(number, padding)
        for notes in expected[ranks]:
            notes.append(number)
    return expected, (await mesh.recall.call()).values()


@on_both_engines
async def test_g5_every_actor_sees_its_senders_order(hosts, cls):
    async with spawned(hosts, cls, count=3) as mesh:
        expected, seen = await interleave(mesh)
    assert seen == expected


async def test_g5_each_of_several_senders_keeps_its_order_at_an_actor_and_a_port(hosts):
    async def count(target, port):
        me = context().actor_instance.rank.rank
        async with port:
            for number in range(60):
                padding = bytes(200_000 * (number % 3 == me))
                await target.note.cast((me, number), padding)
                await port.send((me, number, padding))
        await target.echo.call(None)

    async with spawned(hosts, count=3) as mesh, spawned(hosts) as target:
        port, receiver = open_port(senders=3)
        await mesh.run.cast(count, target, port)
        at_port = await drain(receiver)
        await mesh.echo.call(None)
        at_actor = await target.recall.call_one()
    for seen in (at_port, at_actor):
        for sender in range(3):
            assert [each[1] for each in seen if each[0] == sender] == list(range(60))


async def test_g5_results_reach_a_port_in_the_order_of_the_sends(hosts):
    async with spawned(hosts) as probe:
        port, receiver = open_port()
        async with stalled(probe):
            for number in range(100):
                await send(probe.echo, [number], {}, port)
        assert [await receiver.receive() for _ in range(100)] == list(range(100))


async def test_g5_a_message_finishes_before_the_next_starts_unless_concurrent(hosts):
    async def visit(actor, name, port):
        actor.notes.append(f"{name} in")
        await wait_at_gate(port)
        actor.notes.append(f"{name} out")

    async with spawned(hosts) as probe:
        ports = {name: open_port() for name in ("c1", "c2", "x1", "x2")}
        for name, (port, _) in ports.items():
            await (probe.act_concurrently if "c" in name else probe.act).cast(visit, name, port)
        for name in ("x1", "x2"):
            await (await ports[name][1].receive()).send(None)
        notes = await probe.recall.call_one()
        assert notes == ["c1 in", "c2 in", "x1 in", "x1 out", "x2 in", "x2 out"]
        for name in ("c1", "c2"):
            await (await ports[name][1].receive()).send(None)


def innermost(error):
    while isinstance(error, ActorError):
        error = error.exception
    return error


@on_both_engines
async def test_g5_a_call_that_re_enters_its_own_chain_names_the_chain(hosts, cls):
    async def go_round(mesh, ranks):
        return await mesh.slice(gpus=ranks[0]).run.call_one(go_round, mesh, ranks[1:])

    async with spawned(hosts, cls, count=3) as mesh:
        for ranks in ([0, 0], [0, 1, 0], [0, 1, 2, 0], [0, 1, 2, 1]):
            with pytest.raises(ActorError, match="could never be answered") as caught:
                await go_round(mesh, ranks)
            deadlock = innermost(caught.value)
            assert isinstance(deadlock, DeadlockError)
            cycle = ranks[ranks.index(ranks[-1]) :]
            assert deadlock.chain == [f"probes[gpus={rank}/3]" for rank in cycle]
        assert (await mesh.rank.call()).values() == [0, 1, 2]


async def test_g5_a_deadlock_is_found_through_a_nursery_and_a_whole_mesh(hosts):
    async def call_everyone(mesh):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(mesh.rank.call)

    async with spawned(hosts, count=2) as mesh:
        with pytest.raises(ActorError) as caught:
            await mesh.slice(gpus=0).run.call(call_everyone, mesh)
    assert [type(each) for each in caught.value.exception.exceptions] == [DeadlockError]


async def test_g5_there_are_no_false_alarms(hosts):
    async def call_back(name):
        await a.note.call(name)
        await port.send(name)

    async def by_cast():
        await b.run.cast(call_back, "cast")

    async def from_the_background():
        context().nursery.start_soon(call_back, "background")
        await b.echo.call(None)

    async def under_a_deadline():
        with trio.move_on_after(0.05) as scope:
            await a.note.call("never")
        await port.send(f"deadline passed: {scope.cancelled_caught}")

    async with spawned(hosts, count=2) as mesh:
        a, b = mesh.slice(gpus=0), mesh.slice(gpus=1)
        port, receiver = open_port(str)
        for body, expected in [
            (by_cast, "cast"),
            (from_the_background, "background"),
            (under_a_deadline, "deadline passed: True"),
        ]:
            await a.run.call(body)
            assert await receiver.receive() == expected
        await a.act_concurrently.call(lambda _: b.run.call(call_back, "concurrent"))
        assert await receiver.receive() == "concurrent"


async def test_g5_an_actor_that_has_answered_is_out_of_its_callers_chain(hosts):
    async def answer_and_call_back(actor, response, caller, port):
        if context().message_rank.rank == 1:
            await wait_at_gate(port)
            return await response.send(None)
        await response.send(None)
        async with caller.note.stream("called back") as replies:
            await wait_at_gate(port)
            await anext(replies)

    async with spawned(hosts, count=3) as mesh:
        caller, callees = mesh.slice(gpus=0), mesh.slice(gpus=slice(1, 3))
        port, gates = open_port(senders=2)
        ask = callees.act_with_port
        await caller.run.cast(lambda: ask.call(answer_and_call_back, caller, port))
        for gate in await drain(gates):
            await gate.send(None)
        await callees.echo.call(None)
        assert await caller.recall.call_one() == ["called back"]
