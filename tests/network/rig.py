"""A listening and a dialling station on one of the networks, and what lies between them."""

import random
from contextlib import asynccontextmanager, suppress

import attrs
import trio

from monarch_trio._network.address import Address
from monarch_trio._network.errors import TrunkLost
from monarch_trio._network.keys import Key
from monarch_trio._network.memory import MemoryInternet
from monarch_trio._network.station import Station
from monarch_trio._network.websockets import WebSocketNetwork
from monarch_trio._settings import Settings

KEY = Key.generate()
DEFAULTS = Settings()
MiB = 1 << 20


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


class Blob:
    def __init__(self, size):
        self.view = memoryview(bytearray(size))


class End:
    """A running trunk, and all that it has delivered."""

    def __init__(self, trunk, nursery):
        self.trunk = trunk
        self.frames = []
        self.blobs = []
        self.error = None
        self.ended_at = None
        self._changed = trio.lowlevel.ParkingLot()
        nursery.start_soon(self._run)

    async def _run(self):
        try:
            await self.trunk.run(self._on_frame, self._on_bulk)
        except TrunkLost as error:
            self.error = error
        self.ended_at = trio.current_time()
        self._changed.unpark_all()

    def _on_frame(self, frame):
        self.frames.append(frame)
        self._changed.unpark_all()

    def _on_bulk(self, bulk_id, blob):
        self.blobs.append((bulk_id, blob.view.obj))
        self._changed.unpark_all()

    def send_bulk(self, bulk_id, data):
        self.trunk.send_bulk(bulk_id, memoryview(data))

    async def has(self, *, frames=0, blobs=0):
        while len(self.frames) < frames or len(self.blobs) < blobs:
            assert self.ended_at is None, f"the trunk ended: {self.error}"
            await self._changed.park()

    async def outcome(self):
        while self.ended_at is None:
            await self._changed.park()
        return self.error


class Rig:
    """The dialler is on the machine "near", and the listener on "far"."""

    def __init__(self, kind, settings, seed, nursery):
        self.nursery = nursery
        self.admitted = []
        if kind == "memory":
            self.internet = MemoryInternet(random.Random(seed))
            networks = self.internet.machine("near"), self.internet.machine("far")
            self.address = Address("far", 0, secure=False)
        else:
            networks = WebSocketNetwork(), WebSocketNetwork()
            self.address = Address.parse(f"{kind}://127.0.0.1:0")
        self.near, self.far = (Station(each, KEY, settings, nursery, Blob) for each in networks)

    def admit(self, greeting, trunk):
        self.admitted.append(End(trunk, self.nursery))
        return b"welcome " + greeting

    async def listen(self, address=None, admit=None):
        """Listen on one more address, and return it."""
        address = address or attrs.evolve(self.address, port=0)
        return await self.nursery.start(self.far.listen, address, admit or self.admit)

    async def connect(self, address=None, **options):
        """Return the dialler's and the listener's end of a new trunk."""
        trunk, _ = await self.near.dial(address or self.address, b"", **options)
        return End(trunk, self.nursery), self.admitted[-1]

    async def check_service(self, address=None, **options):
        near, far = await self.connect(address, **options)
        await check_both_ways(near, far)
        near.trunk.close()
        assert await near.outcome() is None


@asynccontextmanager
async def open_rig(kind, settings=DEFAULTS, seed=0):
    async with trio.open_nursery() as nursery:
        rig = Rig(kind, settings, seed, nursery)
        rig.address = await rig.listen()
        yield rig
        nursery.cancel_scope.cancel()


async def check_both_ways(near, far, size=100_000):
    """Send a small frame, a large one and bulk data in each direction at once."""
    data = noise(size)
    counts = [(end, len(end.frames), len(end.blobs)) for end in (near, far)]
    for end in (near, far):
        end.trunk.send(b"small")
        end.trunk.send(data)
        end.send_bulk(7, data)
    for end, frames, blobs in counts:
        await end.has(frames=frames + 2, blobs=blobs + 1)
        assert end.frames[frames:] == [b"small", data]
        assert end.blobs[blobs:] == [(7, data)]


async def serve_tcp(nursery, handler):
    """Serve on a free loopback port, and return it. A peer that hangs up is no error."""

    async def serve(stream):
        with suppress(trio.BrokenResourceError):
            await handler(stream)

    listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
    await nursery.start(trio.serve_listeners, serve, listeners)
    return listeners[0].socket.getsockname()[1]


class Tap:
    """A TCP relay that records each connection, and cuts it after ``budget`` bytes one way."""

    def __init__(self, budget=float("inf")):
        self.budget = budget
        self.recordings = []

    async def start(self, rig):
        self._target = rig.address
        return attrs.evolve(rig.address, port=await serve_tcp(rig.nursery, self._relay))

    async def _relay(self, client):
        up, down = bytearray(), bytearray()
        self.recordings.append((up, down))
        server = await trio.open_tcp_stream(self._target.host, self._target.port)
        async with server, trio.open_nursery() as nursery:
            nursery.start_soon(self._pump, client, server, up, True, nursery.cancel_scope)
            nursery.start_soon(self._pump, server, client, down, False, nursery.cancel_scope)

    async def _pump(self, source, sink, recording, from_client, connection):
        with suppress(trio.BrokenResourceError):
            await self.forward(source, sink, recording, from_client)
        connection.cancel()

    async def forward(self, source, sink, recording, from_client):
        async for data in source:
            allowed = data[: min(len(data), self.budget - len(recording))]
            recording += allowed
            await sink.send_all(allowed)
            if len(allowed) < len(data):
                return
