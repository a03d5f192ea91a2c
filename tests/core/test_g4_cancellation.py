"""G4: cancellation crosses processes."""

import contextlib

import pytest
import trio
import trio.testing
from core_actors import Probe, ThreadProbe, wait_at_gate
from core_support import drain, on_both_engines, procs_on, spawned, stalled

from monarch_trio import Settings, open_port, send

WINDOW = Settings().window


@contextlib.asynccontextmanager
async def cancelled_at_exit(async_fn, *args):
    """Let a call go as far as it can, and cancel it when the block ends."""
    async with trio.open_nursery() as nursery:
        nursery.start_soon(async_fn, *args)
        await trio.testing.wait_all_tasks_blocked()
        yield
        assert nursery.child_tasks
        nursery.cancel_scope.cancel()


async def test_g4_nothing_is_sent_from_a_cancelled_scope(hosts):
    async def stream(value):
        async with probe.note.stream(value):
            pytest.fail("the block ran")

    async with spawned(hosts) as probe:
        note = probe.note
        for adverb in (note.call, note.call_one, note.choose, note.cast, stream):
            with trio.CancelScope() as scope:
                scope.cancel()
                await adverb("sent")
            assert scope.cancelled_caught
        with trio.CancelScope() as scope:
            scope.cancel()
            await send(note, ["sent"], {})
        assert await probe.recall.call_one() == []


@on_both_engines
async def test_g4_a_queued_call_to_one_actor_is_dropped(hosts, cls):
    async with spawned(hosts, cls) as probe:
        async with stalled(probe):
            await probe.note.cast("before")
            async with cancelled_at_exit(probe.note.call_one, "dropped"):
                await probe.note.cast("after")
        assert (await probe.recall.call_one())[-2:] == ["before", "after"]


async def test_g4_a_running_async_body_is_cancelled_and_so_are_its_own_calls(hosts):
    async with spawned(hosts, count=2) as mesh:
        near, far = mesh.slice(gpus=0), mesh.slice(gpus=1)
        port, gates = open_port()
        async with cancelled_at_exit(near.run.call_one, lambda: far.stall.call_one(port)):
            await gates.receive()
        assert (await mesh.recall.call()).values() == [[], ["cancelled"]]


async def test_g4_a_cancelled_caller_returns_at_once_and_a_def_body_runs_to_its_end(hosts):
    async with spawned(hosts, ThreadProbe) as probe:
        port, gates = open_port()
        async with cancelled_at_exit(probe.stall.call_one, port):
            gate = await gates.receive()
        await gate.send(None)
        assert await probe.recall.call_one() == ["finished"]


@on_both_engines
async def test_g4_once_queued_for_several_every_rank_starts_it(hosts, cls):
    async with spawned(hosts, cls, count=3) as mesh:
        async with stalled(mesh.slice(gpus=1)), cancelled_at_exit(mesh.note.call, "collective"):
            pass
        assert [notes[-1] for notes in (await mesh.recall.call()).values()] == ["collective"] * 3


@pytest.mark.parametrize("adverb", ["call", "cast"])
async def test_g4_a_message_that_waits_for_one_ranks_room_reaches_none(hosts, adverb):
    async with spawned(hosts, count=2) as mesh:
        slow = mesh.slice(gpus=1)
        async with stalled(slow):
            await slow.note.cast("filler", bytes(WINDOW))
            async with cancelled_at_exit(getattr(mesh.note, adverb), "waiting"):
                pass
        assert (await mesh.recall.call()).values() == [[], ["filler"]]


async def test_g4_leaving_a_stream_cancels_the_ranks_that_have_not_answered(hosts):
    async def answer_on_rank_zero(actor):
        if actor.notes != ["quick"]:
            try:
                await trio.sleep_forever()
            finally:
                actor.notes.append("cancelled")
        return "first"

    async with spawned(hosts, count=2) as mesh:
        await mesh.slice(gpus=0).note.call("quick")
        async with mesh.act.stream(answer_on_rank_zero) as replies:
            assert await anext(replies) == "first"
        assert (await mesh.recall.call()).values() == [["quick"], ["cancelled"]]


async def test_g4_only_the_cancelled_one_of_two_concurrent_calls_ends(hosts):
    async def wait(actor, port):
        await wait_at_gate(port)
        return "opened"

    async with spawned(hosts) as probe:
        (kept, kept_gates), (doomed, doomed_gates) = open_port(), open_port()
        async with probe.act_concurrently.stream(wait, kept) as replies:
            async with cancelled_at_exit(probe.act_concurrently.call, wait, doomed):
                await doomed_gates.receive()
            await (await kept_gates.receive()).send(None)
            assert await drain(replies) == ["opened"]


@on_both_engines
async def test_g4_the_link_stays_usable_wherever_a_call_is_cancelled(hosts, cls):
    async with procs_on(hosts, 2) as procs, procs.spawn("probes", cls) as mesh:
        for turn in range(40):
            value = bytes([turn]) * (1 << turn % 20)
            async with trio.open_nursery() as nursery:
                nursery.start_soon((mesh.echo.call, mesh.echo.choose)[turn % 2], value)
                for _ in range(turn % 7):
                    await trio.lowlevel.checkpoint()
                nursery.cancel_scope.cancel()
            assert (await mesh.echo.call(turn)).values() == [turn, turn]


async def test_g4_receives_that_time_out_lose_nothing(hosts):
    async def count(port):
        async with port:
            for number in range(6):
                await port.send(number)

    async with spawned(hosts, Probe) as probe:
        port, receiver = open_port(int)
        for _ in range(3):
            with trio.move_on_after(0.01):
                await receiver.receive()
        await probe.run.call(count, port)
        with trio.CancelScope() as scope:
            scope.cancel()
            await receiver.receive()
        assert await drain(receiver) == [0, 1, 2, 3, 4, 5]
