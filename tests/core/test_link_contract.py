"""One contract for unix links and the in-memory links that stand in for them."""

import random
import threading

import pytest
import trio
import trio.testing

from monarch_trio._inprocess import World, open_world
from monarch_trio._network.memory import MemoryInternet
from monarch_trio._runtime.system import ControllerSystem

PAST_A_SOCKETS_CAPACITY = 4 << 20


@pytest.fixture(params=["unix", "memory"])
async def platform(request):
    if request.param == "unix":
        yield ControllerSystem()
    else:
        rng = random.Random(0)
        async with open_world(lambda nursery: World(nursery, rng, MemoryInternet(rng))) as world:
            yield world.start_controller("machine")


class End:
    """A link, and what it has received."""

    def __init__(self, link):
        self.link = link
        self.frames, self.arrivals = [], []
        self.served = trio.Event()
        self._changed = trio.lowlevel.ParkingLot()
        link.bind(self._receive)

    def _receive(self, frame, arrival):
        self.frames.append(frame)
        self.arrivals.append(arrival)
        self._changed.unpark_all()

    async def serve(self):
        await self.link.serve()
        self.served.set()

    async def wait_for(self, count):
        while len(self.frames) < count:
            await self._changed.park()
        return self.frames


@pytest.fixture
def open_pair(platform):
    return lambda: tuple(map(End, platform.link_pair()))


@pytest.fixture
async def unserved(open_pair):
    ends = open_pair()
    yield ends
    for end in ends:
        end.link.close()


@pytest.fixture
async def pair(unserved, nursery):
    for end in unserved:
        nursery.start_soon(end.serve)
    return unserved


def blob_of(platform, data):
    return platform.blobs.allocate(len(data), [(0, memoryview(data))])


async def test_frames_arrive_whole_and_in_order_in_both_directions(pair):
    rng = random.Random(0)
    sizes = [0, 1, PAST_A_SOCKETS_CAPACITY, *(1 << rng.randrange(18) for _ in range(300)), 0]
    frames = [rng.randbytes(size) for size in sizes]
    for frame in frames:
        for end in pair:
            end.link.send(frame)
    for end in pair:
        assert await end.wait_for(len(frames)) == frames
        assert set(end.arrivals) == {None}


async def test_threads_may_send_at_once(pair):
    def count(name):
        for number in range(300):
            left.link.send(b"%d %d " % (name, number) + bytes(2000))

    left, right = pair
    threads = [threading.Thread(target=count, args=(name,)) for name in range(3)]
    for thread in threads:
        thread.start()
    seen = [tuple(map(int, frame.split()[:2])) for frame in await right.wait_for(900)]
    for name, thread in enumerate(threads):
        thread.join()
        assert [number for sender, number in seen if sender == name] == list(range(300))


async def test_poll_delivers_what_was_sent_with_no_help_from_the_loop(unserved):
    left, right = unserved
    right.link.poll()
    for frame in (b"one", b"two"):
        left.link.send(frame)
    assert right.frames == []
    right.link.poll()
    assert right.frames == [b"one", b"two"]


async def test_a_receiver_that_polls_is_not_re_entered(unserved):
    def receive(frame, _):
        if frame == b"first":
            left.link.send(b"late")
        right.link.poll()
        finished.append(frame)

    (left, right), finished = unserved, []
    right.link.bind(receive)
    left.link.send(b"first")
    left.link.send(b"second")
    right.link.poll()
    assert finished == [b"first", b"second", b"late"]


async def test_a_receiver_that_closes_hears_no_more(unserved):
    left, right = unserved
    heard = []
    right.link.bind(lambda frame, _: (heard.append(frame), right.link.close()))
    left.link.send(b"first")
    left.link.send(b"second")
    await right.serve()
    assert heard == [b"first"]


async def test_a_receivers_error_ends_serve_and_closes_the_link(unserved):
    left, right = unserved
    right.link.bind(lambda *_: 1 / 0)
    left.link.send(b"")
    with pytest.RaisesGroup(ZeroDivisionError, allow_unwrapped=True):
        await right.serve()
    assert right.link.closed


async def test_flush_waits_for_a_reader_and_then_closing_loses_nothing(unserved, nursery):
    async def flush_and_close():
        await left.link.flush()
        left.link.close()

    left, right = unserved
    nursery.start_soon(left.serve)
    frames = [bytes([number]) * (PAST_A_SOCKETS_CAPACITY // 100) for number in range(100)]
    for frame in frames:
        left.link.send(frame)
    nursery.start_soon(flush_and_close)
    await trio.testing.wait_all_tasks_blocked()
    assert not left.link.closed
    await right.serve()
    assert right.frames == frames


async def test_closing_without_a_flush_loses_only_a_tail(unserved):
    left, right = unserved
    frames = [bytes([number]) * (PAST_A_SOCKETS_CAPACITY // 100) for number in range(100)]
    for frame in frames:
        left.link.send(frame)
    left.link.close()
    await right.serve()
    assert 0 < len(right.frames) < len(frames)
    assert right.frames == frames[: len(right.frames)]


@pytest.mark.parametrize("closer", [0, 1])
async def test_closing_either_end_releases_a_flush(unserved, nursery, closer):
    left, _ = unserved
    nursery.start_soon(left.serve)
    for _ in range(2):
        left.link.send(bytes(PAST_A_SOCKETS_CAPACITY))
    async with trio.open_nursery() as flushing:
        flushing.start_soon(left.link.flush)
        await trio.testing.wait_all_tasks_blocked()
        assert flushing.child_tasks
        unserved[closer].link.close()


async def test_closing_ends_both_ends_and_later_use_does_nothing(pair, platform):
    pair[0].link.close()
    for end in pair:
        await end.served.wait()
        assert end.link.closed
        end.link.send(b"late", blob_of(platform, b"data"))
        end.link.poll()
        end.link.close()
        with trio.testing.assert_checkpoints():
            await end.link.flush()
        assert end.frames == []


async def test_cancelling_serve_closes_the_link(unserved):
    left, right = unserved
    with trio.CancelScope() as scope:
        scope.cancel()
        await left.serve()
    assert left.link.closed
    await right.serve()


async def test_each_receiver_of_a_blob_has_a_private_writable_view(pair, platform):
    left, right = pair
    data = random.Random(0).randbytes(100_000)
    blob = blob_of(platform, data)
    left.link.send(b"first", blob)
    left.link.send(b"plain")
    left.link.send(b"second", blob)
    assert await right.wait_for(3) == [b"first", b"plain", b"second"]
    first, plain, second = right.arrivals
    first[:4] = b"mine"
    assert (first[4:], plain, second, blob.view) == (data[4:], None, data, data)


async def test_blobs_keep_their_bytes_in_a_backlog_and_after_the_link(unserved, nursery, platform):
    left, right = unserved
    left.link.send(bytes(PAST_A_SOCKETS_CAPACITY))
    expected = [bytes([number]) * 5000 for number in range(200)]
    for data in expected:
        left.link.send(b"", blob_of(platform, data))
    for end in unserved:
        nursery.start_soon(end.serve)
    await right.wait_for(201)
    left.link.close()
    await right.served.wait()
    for _ in range(50):
        blob_of(platform, bytes(5000))
    assert right.arrivals[1:] == expected


async def test_a_link_can_be_handed_over_with_what_waits_in_it(pair, open_pair, nursery):
    left, right = pair
    kept, handed = open_pair()
    kept.link.send(b"early")
    left.link.send(b"here is a link", handed.link)
    await right.wait_for(1)
    taken = End(right.arrivals[0])
    for end in (kept, taken):
        nursery.start_soon(end.serve)
    taken.link.send(b"back")
    assert (await taken.wait_for(1), await kept.wait_for(1)) == ([b"early"], [b"back"])
    taken.link.close()
    await kept.served.wait()


@pytest.mark.parametrize("when", ["already closed", "unread", "in the backlog"])
async def test_a_link_that_is_lost_in_transit_is_closed(unserved, open_pair, when):
    left, right = unserved
    kept, handed = open_pair()
    if when == "already closed":
        left.link.close()
    elif when == "in the backlog":
        left.link.send(bytes(PAST_A_SOCKETS_CAPACITY))
    left.link.send(b"", handed.link)
    (right if when == "unread" else left).link.close()
    await kept.serve()
    assert kept.link.closed


@pytest.mark.parametrize("size", [1, PAST_A_SOCKETS_CAPACITY])
async def test_corking_changes_nothing_that_arrives(pair, platform, size):
    left, right = pair
    frames = [b"before", bytes(size), b"with a blob", b"after"]
    for _ in range(2):  # the second time, perhaps behind a backlog
        left.link.cork()
        for frame in frames:
            left.link.send(frame, blob_of(platform, b"bulk") if frame == frames[2] else None)
        left.link.uncork()
    assert await right.wait_for(8) == frames * 2
    assert [each and bytes(each) for each in right.arrivals] == [None, None, b"bulk", None] * 2


async def test_closing_a_corked_link_loses_nothing(pair):
    left, right = pair
    left.link.cork()
    left.link.send(b"last words")
    left.link.close()
    await right.served.wait()
    assert right.frames == [b"last words"]
