"""G9: memory is bounded."""

import contextlib

import pytest
import trio
import trio.testing
from core_support import drain, on_both_engines, spawned, stalled

from monarch_trio import ActorError, Settings, open_port

WINDOW = Settings().window
CHUNK = WINDOW // 16


def fill(send_nowait):
    """Send until there is no room, and return how many chunks there was room for."""
    for count in range(100):
        try:
            send_nowait(bytes(CHUNK))
        except trio.WouldBlock:
            return count
    pytest.fail("there is no end to the room")


@on_both_engines
async def test_g9_a_sender_out_of_credit_waits_for_its_slowest_rank(hosts, cls):
    async with spawned(hosts, cls, count=2) as mesh, trio.open_nursery() as nursery:
        quick, slow = mesh.slice(gpus=0), mesh.slice(gpus=1)
        async with stalled(slow):
            assert 12 <= fill(slow.echo.broadcast) <= 20
            with pytest.raises(trio.WouldBlock, match="'probes' is full"):
                mesh.note.broadcast("refused")
            nursery.start_soon(mesh.note.cast, "waited")
            await trio.testing.wait_all_tasks_blocked()
            assert await quick.recall.call_one() == []
            assert await mesh.rank.choose() == 0
            assert nursery.child_tasks
        while nursery.child_tasks:
            await slow.echo.call(None)
        assert [notes[-1] for notes in (await mesh.recall.call()).values()] == ["waited"] * 2


async def test_g9_tiny_messages_count_too(hosts):
    async with spawned(hosts) as probe:
        port, gates = open_port()
        await probe.stall.cast(port)
        await drain(gates)
        with pytest.raises(trio.WouldBlock):  # noqa: PT012
            for _ in range(WINDOW // 100):
                probe.rank.broadcast()
        probe.cancel()


async def test_g9_an_oversized_message_is_admitted(hosts):
    async with spawned(hosts) as probe:
        async with stalled(probe):
            probe.echo.broadcast(bytes(CHUNK))
            probe.echo.broadcast(bytes(3 * WINDOW))
            assert fill(probe.echo.broadcast) == 0
        assert len(await probe.echo.call_one(bytes(3 * WINDOW))) == 3 * WINDOW


async def test_g9_credit_is_kept_for_each_sender_and_destination(hosts):
    async def cast_a_chunk(target):
        await target.note.cast("from another sender", bytes(CHUNK))

    async with spawned(hosts) as other, spawned(hosts) as probe:
        async with stalled(probe):
            fill(probe.echo.broadcast)
            await other.run.call(cast_a_chunk, probe)
        await other.run.call(probe.echo.call, None)
        assert await probe.recall.call_one() == ["from another sender"]


async def test_g9_an_actor_that_overflows_its_own_queue_raises_instead_of_waiting(hosts):
    async def flood(me):
        while True:
            await me.echo.cast(bytes(CHUNK))

    async with spawned(hosts) as probe:
        with pytest.raises(ActorError, match=r"WouldBlock: .* is full"):
            await probe.run.call(flood, probe)
        assert await probe.echo.call_one(1) == 1


async def test_g9_a_stalled_reader_stops_its_producer_and_no_other(hosts):
    async def produce(actor, port):
        with contextlib.suppress(trio.BrokenResourceError):
            while True:
                await port.send(bytes(CHUNK))
                actor.notes.append(port)

    async def count_sent(actor):
        return sum(each is actor.notes[0] for each in actor.notes)

    async with spawned(hosts) as probe:
        (stuck, unread), (moving, read) = open_port(bytes), open_port(bytes)
        await probe.act_concurrently.cast(produce, stuck)
        await probe.act_concurrently.cast(produce, moving)
        for _ in range(100):
            await read.receive()
        assert 12 <= await probe.act.call_one(count_sent) <= 20
        for _ in range(40):
            await unread.receive()
        unread.close()
        read.close()


async def test_g9_replies_cancellations_and_failures_need_no_credit(hosts):
    async def fill_and_answer(actor, caller):
        with contextlib.suppress(trio.WouldBlock):
            while True:
                caller.echo.broadcast(bytes(CHUNK))
        raise KeyError

    async def ask(caller, callee):
        try:
            await callee.act.call(fill_and_answer, caller)
        except ActorError:
            return await callee.echo.call_one("answered")

    async with spawned(hosts, count=2) as mesh:
        a, b = mesh.slice(gpus=0), mesh.slice(gpus=1)
        assert await a.run.call_one(ask, a, b) == "answered"
        port, gates = open_port()
        async with b.stall.stream(port):
            await drain(gates)
            fill(b.echo.broadcast)
        assert await b.recall.call_one() == ["cancelled"]


def test_g9_thousands_of_arrays_stay_alive_under_a_low_limit_on_descriptors(program):
    assert program("""
        import resource
        import numpy as np
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

        async def main():
            async with HostMesh.local() as hosts, hosts.spawn_procs() as procs:
                async with procs.spawn("probe", Probe) as probe:
                    for number in range(2000):
                        await probe.note.cast(np.full(1 << 15, number, np.int16))
                    kept = []
                    for number in range(2000):
                        kept.append(await probe.act.call_one(lambda it: it.notes[number]))
                    print(all((each == n).all() for n, each in enumerate(kept)))
        trio.run(main)
    """).output() == ["True"]


def test_g9_large_replies_to_a_busy_caller_fit_a_low_limit_on_descriptors(program):
    assert program("""
        import pathlib, resource, time
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

        class Source(Actor):
            @endpoint
            async def get(self, number):
                if number == 999:
                    pathlib.Path("answered").touch()
                return bytes([number % 256]) * 70_000

            @endpoint
            async def wait(self):
                while not os.path.exists("asked"):
                    await trio.sleep(0.01)

        async def main():
            async with HostMesh.local() as hosts, hosts.spawn_procs() as procs:
                async with procs.spawn("source", Source) as source:
                    port, receiver = open_port()
                    await source.wait.cast()
                    for number in range(1000):
                        await send(source.get, [number], {}, port)
                    pathlib.Path("asked").touch()
                    deadline = time.monotonic() + 1
                    while not os.path.exists("answered") and time.monotonic() < deadline:
                        time.sleep(0.01)
                    print(all([(await receiver.receive())[-1] == n % 256 for n in range(1000)]))
        trio.run(main)
    """).output() == ["True"]


@pytest.mark.parametrize(
    ("work", "cls", "rounds"),
    [("calls", "Probe", 100), ("calls", "ThreadProbe", 100), ("spawns", "Probe", 30)],
)
def test_g9_without_the_collector_values_are_freed_and_no_table_grows(program, work, cls, rounds):
    readings = program(f"""
        import core_census
        trio.run(core_census.measure, core_census.{work}, {cls}, {rounds})
    """).output()
    assert len(readings) == 3  # the controller and two procs
    for line in readings:
        cargo, *growths = map(int, line.split())
        assert cargo == 0, readings
        assert max(growths) < rounds / 2, readings
