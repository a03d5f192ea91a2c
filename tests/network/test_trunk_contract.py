"""What every network must give a trunk."""

import gc
import weakref

import attrs
import numpy
import psutil
import pytest
import trio
from rig import End, MiB, check_both_ways, noise, open_rig

from monarch_trio._network.bulk_stream import PIECE_SIZE
from monarch_trio._network.errors import DialError, Refused, TrunkLost
from monarch_trio._network.frame_stream import LARGEST_FRAME
from monarch_trio._network.handshake import LARGEST_GREETING
from monarch_trio._network.keys import Key

pytestmark = pytest.mark.parametrize("kind", ["ws", "wss", "memory"])


async def test_the_largest_greeting_is_answered(kind):
    async with open_rig(kind) as rig:
        greeting = noise(LARGEST_GREETING)
        _, answer = await rig.near.dial(rig.address, greeting)
        assert answer == b"welcome " + greeting
        with pytest.raises(ValueError, match="greeting"):
            await rig.near.dial(rig.address, greeting + b"!")


async def test_frames_of_every_size_arrive_in_order(kind):
    sizes = [0, 1, *range(100, 130), 4075, 4076, 16_364, 65_515, 65_516, 3 * MiB, 0, 5]
    frames = [noise(size, seed) for seed, size in enumerate(sizes)]
    async with open_rig(kind) as rig:
        near, far = await rig.connect()
        for sender, receiver in ((near, far), (far, near)):
            for count, frame in enumerate(frames, 1):  # each in a message of its own
                sender.trunk.send(frame)
                await receiver.has(frames=count)
            for frame in frames:  # and all at once
                sender.trunk.send(frame)
            await receiver.has(frames=2 * len(frames))
            assert receiver.frames == frames * 2


async def test_a_burst_of_frames_shares_messages(kind):
    async with open_rig(kind) as rig:
        near, far = await rig.connect()
        for _ in range(10_000):
            near.trunk.send(b"cast")
        await far.has(frames=10_000)
        statistics = near.trunk.statistics()
        assert statistics.frames_sent == far.trunk.statistics().frames_received == 10_000
        assert statistics.messages_sent < 500


@pytest.mark.parametrize("first", ["dialler", "listener"])
async def test_bulk_of_every_size_arrives(kind, first):
    sizes = [0, 1, 3, 4097, PIECE_SIZE - 1, PIECE_SIZE, PIECE_SIZE + 1, 3 * MiB + 2]
    sent = [(size, noise(size, size)) for size in sizes]
    async with open_rig(kind) as rig:
        near, far = await rig.connect()
        sender, receiver = (near, far) if first == "dialler" else (far, near)
        for bulk_id, data in sent:
            sender.send_bulk(bulk_id, data)
        await receiver.has(blobs=len(sent))
        assert sorted(receiver.blobs) == sent


async def test_bulk_both_ways_at_once(kind):
    async with open_rig(kind) as rig:
        near, far = await rig.connect()
        await check_both_ways(near, far, 24 * MiB)
        assert near.trunk.statistics().connections == 2


async def test_frames_and_small_transfers_overtake_a_large_one(kind):
    async with open_rig(kind) as rig:
        near, far = await rig.connect()
        near.send_bulk(0, b"opens the connection")
        await far.has(blobs=1)
        near.send_bulk(1, bytes(48 * MiB))
        near.send_bulk(2, b"small")
        near.trunk.send(b"frame")
        await far.has(frames=1, blobs=2)
        assert far.blobs[1:] == [(2, b"small")]
        assert far.trunk.statistics().bulk_bytes_received < 24 * MiB


async def test_bulk_data_is_let_go_once_it_has_arrived(kind):
    async with open_rig(kind) as rig:
        near, far = await rig.connect()
        array = numpy.arange(MiB, dtype="float32").reshape(4, -1)
        expected, freed = array.tobytes(), trio.Event()
        weakref.finalize(array, freed.set)
        near.send_bulk(1, array)
        del array
        with trio.fail_after(30):
            await freed.wait()
        assert far.blobs == [(1, expected)]


async def test_what_comes_before_run_is_kept(kind):
    def admit(greeting, trunk):
        bird = numpy.frombuffer(b"bird", "uint8")
        weakref.finalize(bird, arrived.set)
        trunk.send(b"early")
        trunk.send_bulk(1, memoryview(bird))
        return rig.admit(greeting, trunk)

    arrived = trio.Event()
    async with open_rig(kind) as rig:
        trunk, _ = await rig.near.dial(await rig.listen(admit=admit), b"")
        await arrived.wait()
        near = End(trunk, rig.nursery)
        await near.has(frames=1, blobs=1)
        assert (near.frames, near.blobs) == ([b"early"], [(1, b"bird")])


@pytest.mark.parametrize("closers", [(0,), (1,), (0, 1)])
async def test_closing_delivers_what_was_sent(kind, closers):
    last_words = noise(2 * MiB)
    async with open_rig(kind) as rig:
        ends = await rig.connect()
        for end in ends:
            end.trunk.send(last_words)
        for index in closers:
            ends[index].trunk.close()
            ends[index].trunk.send(b"too late")
        with trio.fail_after(4):  # well within the lease
            assert [await end.outcome() for end in ends] == [None, None]
        assert [end.frames for end in ends] == [[last_words], [last_words]]


async def test_abort_is_seen_at_both_ends(kind):
    async with open_rig(kind) as rig:
        near, far = await rig.connect()
        far.trunk.abort("enough")
        assert str(await far.outcome()) == "enough"
        lost = str(await near.outcome())
        assert str(rig.address) in lost
        assert "no longer knows this link" in lost


async def test_nothing_is_delivered_after_abort(kind):
    def on_frame(frame):
        seen.append(frame)
        trunk.abort("one is enough")

    seen = []
    async with open_rig(kind) as rig:
        trunk, _ = await rig.near.dial(rig.address, b"")
        for _ in range(100):
            rig.admitted[0].trunk.send(b"frame")
        with pytest.raises(TrunkLost, match="one is enough"):
            await trunk.run(on_frame, print)
        assert seen == [b"frame"]


async def test_an_error_in_a_callback_ends_only_its_trunk(kind):
    async with open_rig(kind) as rig:
        trunk, _ = await rig.near.dial(rig.address, b"")
        rig.admitted[0].trunk.send(b"not a number")
        with pytest.raises(ValueError, match="not a number"):
            await trunk.run(int, print)
        await rig.check_service()


async def test_an_oversized_frame_is_refused_and_harms_nothing(kind):
    async with open_rig(kind) as rig:
        near, far = await rig.connect()
        with pytest.raises(ValueError, match="send it as bulk data"):
            near.trunk.send(bytes(LARGEST_FRAME + 1))
        await check_both_ways(near, far)


async def test_a_refusal_reaches_the_dialler(kind):
    def admit(greeting, trunk):
        raise Refused("the host is full")

    async with open_rig(kind) as rig:
        address = await rig.listen(admit=admit)
        with pytest.raises(DialError, match=f"{address}: .*the host is full"):
            await rig.connect(address)


async def test_g10_another_key_is_admitted_to_nothing(kind):
    async with open_rig(kind) as rig:
        with pytest.raises(DialError, match=f"{rig.address}: .*same key file"):
            await rig.connect(key=Key.generate())
        assert not rig.admitted
        await rig.check_service()


async def test_a_closed_port_is_a_refused_connection(kind):
    async with open_rig(kind) as rig:
        async with trio.open_nursery() as nursery:
            free = attrs.evolve(rig.address, port=0)
            address = await nursery.start(rig.far.listen, free, rig.admit)
            nursery.cancel_scope.cancel()
        with pytest.raises(DialError, match=f"{address}: the connection was refused"):
            await rig.connect(address)


async def test_a_port_in_use_is_named(kind):
    async with open_rig(kind) as rig:
        with pytest.raises(OSError, match=f"{rig.address}: Address already in use"):
            await rig.far.listen(rig.address, rig.admit)


async def test_many_diallers_at_once_each_get_their_own_trunk(kind):
    def admit(greeting, trunk):
        trunk.send(greeting)
        return rig.admit(greeting, trunk)

    async def dial(name):
        trunk, _ = await rig.near.dial(address, name)
        near = End(trunk, rig.nursery)
        await near.has(frames=1)
        assert near.frames == [name]

    async with open_rig(kind) as rig, trio.open_nursery() as nursery:
        address = await rig.listen(admit=admit)
        for number in range(30):
            nursery.start_soon(dial, b"%d" % number)


async def test_cancellation_at_any_moment_leaves_nothing_open(kind):
    gc.collect()
    descriptors = psutil.Process().num_fds()
    for delay in [*(0.0004 * step for step in range(20)), float("inf")]:
        async with open_rig(kind) as rig:
            with trio.move_on_after(delay):
                await check_both_ways(*await rig.connect())
        if kind == "memory":
            assert rig.internet.open_connections() == 0
        assert psutil.Process().num_fds() == descriptors
