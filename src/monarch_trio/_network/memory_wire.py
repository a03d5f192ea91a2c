"""Simulated connections. They run no tasks: each fragment carries the time of its arrival."""

import enum
import math
import random
from collections import deque
from collections.abc import Awaitable, Callable

import attrs
import trio

from .errors import Broken
from .seam import MESSAGE_LIMIT, STRANGER_LIMIT, Buffer, Stranger, T

_CAPACITY = 256 << 10
_LARGEST_FRAGMENT = 64 << 10


@attrs.define
class Route:
    """The way from one machine to another."""

    rng: random.Random
    jitter: float
    latency: float = 0.0
    bandwidth: float = math.inf
    released: trio.Event | None = None
    """While this is there, the route is held."""

    def delay(self) -> float:
        return self.latency + self.rng.random() * self.jitter

    def fragment_size(self, remaining: int) -> int:
        # At any speed some bytes arrive each tenth of a second, as they would in packets.
        largest = math.ceil(min(_LARGEST_FRAGMENT, self.bandwidth / 10))
        # The draw does not depend on the size, so a longer path in a traceback changes no schedule.
        return min(1 + int(4 * remaining * self.rng.random()), remaining, largest)

    async def wait_until_released(self) -> None:
        while self.released is not None:
            await self.released.wait()


class _Flow(enum.Enum):
    OPEN = enum.auto()
    FINISHED = enum.auto()  # the sender hung up, and what is in flight still arrives
    RESET = enum.auto()
    SILENT = enum.auto()


@attrs.frozen
class _Fragment:
    arrives_at: float
    data: bytes
    is_last: bool


class Pipe:
    """One direction of a connection."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._flow = _Flow.OPEN
        self._in_flight: deque[_Fragment] = deque()
        self._room = _CAPACITY
        self._free_at = -math.inf
        self._changed = trio.lowlevel.ParkingLot()
        self._reading = trio.CancelScope()
        self.backlog: deque[memoryview] = deque()
        self.heard_at = trio.current_time()

    def put(self, message: Buffer) -> None:
        if self._flow in (_Flow.OPEN, _Flow.SILENT):
            self.backlog.append(memoryview(message))
            self._launch()

    def _launch(self) -> None:
        route = self._route
        while self.backlog and self._room > 0:
            rest = self.backlog.popleft()
            size = route.fragment_size(len(rest))
            if size < len(rest):
                self.backlog.appendleft(rest[size:])
            self._room -= size
            self._free_at = max(self._free_at, trio.current_time()) + size / route.bandwidth
            if self._flow is _Flow.OPEN:
                arrival = self._free_at + route.delay()
                self._in_flight.append(_Fragment(arrival, bytes(rest[:size]), size == len(rest)))
        self._changed.unpark_all()

    async def drain(self) -> None:
        await trio.lowlevel.checkpoint()
        while self.backlog:
            await self._changed.park()

    async def take(self, limit: int) -> bytes:
        message = bytearray()
        with trio.CancelScope() as self._reading:
            while self._flow is not _Flow.RESET:
                fragment = await self._next_fragment()
                message += fragment.data
                if len(message) > limit:
                    raise Broken("a message is too long")
                if fragment.is_last:
                    return bytes(message)
        raise Broken("the connection was reset")

    async def _next_fragment(self) -> _Fragment:
        while True:
            if self._route.released is not None:
                await self._route.wait_until_released()
            elif not self._in_flight:
                if self._flow in (_Flow.FINISHED, _Flow.RESET):
                    raise Broken("the connection was closed")
                await self._changed.park()
            elif self._in_flight[0].arrives_at > trio.current_time():
                await trio.sleep_until(self._in_flight[0].arrives_at)
            else:
                fragment = self._in_flight.popleft()
                self.heard_at = trio.current_time()
                self._room += len(fragment.data)
                if self.backlog:
                    self._launch()
                return fragment

    def finish(self) -> None:
        self.backlog.clear()
        if self._flow is _Flow.OPEN:
            self._flow = _Flow.FINISHED
        self._changed.unpark_all()

    def reset(self) -> None:
        self._flow = _Flow.RESET
        self._in_flight.clear()
        self._reading.cancel()
        self.finish()

    def silence(self) -> None:
        if self._flow is not _Flow.RESET:
            self._flow = _Flow.SILENT
            self._in_flight.clear()


@attrs.define(eq=False)
class MemoryConnection:
    _outgoing: Pipe
    _incoming: Pipe
    _on_close: Callable[["MemoryConnection"], object]

    @property
    def heard_at(self) -> float:
        return self._incoming.heard_at

    @property
    def backlogged(self) -> bool:
        return bool(self._outgoing.backlog)

    async def open(self, authenticate: Callable[[Stranger], Awaitable[T]]) -> T:
        return await authenticate(_MemoryStranger(self._outgoing, self._incoming))

    def send(self, *messages: Buffer) -> None:
        for message in messages:
            self._outgoing.put(message)

    async def drain(self) -> None:
        await self._outgoing.drain()

    async def receive(self) -> bytes:
        return await self._incoming.take(MESSAGE_LIMIT)

    async def receive_into(self, target: memoryview) -> None:
        message = await self._incoming.take(len(target))
        if len(message) < len(target):
            raise Broken("a message is shorter than announced")
        target[:] = message

    def close(self) -> None:
        self._outgoing.finish()
        self._incoming.reset()
        self._on_close(self)

    def cut(self, *, silently: bool) -> None:
        """Lose what is in flight, and either tell both ends or neither."""
        for pipe in (self._outgoing, self._incoming):
            if silently:
                pipe.silence()
            else:
                pipe.reset()


@attrs.frozen
class _MemoryStranger:
    _outgoing: Pipe
    _incoming: Pipe

    async def send(self, message: bytes) -> None:
        self._outgoing.put(message)
        await self._outgoing.drain()

    async def receive(self) -> bytes:
        return await self._incoming.take(STRANGER_LIMIT)
