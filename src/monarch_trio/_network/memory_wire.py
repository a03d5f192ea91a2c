"""Simulated connections. Each fragment carries the time of its arrival."""

import enum
import math
import random
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple, TypeAlias

import attrs
import trio
from trio.lowlevel import ParkingLot

from .errors import Broken
from .seam import MESSAGE_LIMIT, STRANGER_LIMIT, Buffer, Stranger, T

_CAPACITY = 256 << 10
_LARGEST_FRAGMENT = 64 << 10
_SHARE_SPLIT = 0.2

CallAt: TypeAlias = Callable[[float, Callable[[], object]], None]
"""Has a function called at a time on Trio's clock."""


def call_from_a_task(when: float, callback: Callable[[], object]) -> None:
    async def wait_and_call() -> None:
        await trio.sleep_until(when)
        callback()

    trio.lowlevel.spawn_system_task(wait_and_call)


@attrs.define
class Route:
    """The way from one machine to another."""

    rng: random.Random
    jitter: float
    call_at: CallAt
    latency: float = 0.0
    bandwidth: float = math.inf
    held: bool = False
    _waiting: list[ParkingLot] = attrs.Factory(list)

    def delay(self) -> float:
        return self.latency + self.rng.random() * self.jitter

    def fragment_size(self, remaining: int) -> int:
        # At any speed some bytes arrive each tenth of a second, as they would in packets.
        largest = math.ceil(min(_LARGEST_FRAGMENT, self.bandwidth / 10))
        # Whether it splits does not depend on its size, so a longer path in a traceback changes
        # no schedule.
        return min(int(remaining * self.rng.random() / _SHARE_SPLIT), remaining, largest)

    async def wait_for_release(self, lot: ParkingLot) -> None:
        self._waiting.append(lot)
        await lot.park()

    def release(self) -> None:
        self.held = False
        while self._waiting:
            self._waiting.pop().unpark_all()


class _Flow(enum.Enum):
    OPEN = enum.auto()
    FINISHED = enum.auto()  # the sender hung up, and what is in flight still arrives
    RESET = enum.auto()
    SILENT = enum.auto()


class _Fragment(NamedTuple):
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
        self._reader = ParkingLot()
        self._writer = ParkingLot()
        self.backlog: deque[memoryview] = deque()
        self.heard_at = trio.current_time()

    def put(self, message: Buffer) -> None:
        if self._flow in (_Flow.OPEN, _Flow.SILENT):
            self.backlog.append(memoryview(message))
            self._launch()

    def _launch(self) -> None:
        route, now, was_empty = self._route, trio.current_time(), not self._in_flight
        while self.backlog and self._room > 0:
            rest = self.backlog.popleft()
            size = route.fragment_size(len(rest))
            if size < len(rest):
                self.backlog.appendleft(rest[size:])
            self._room -= size
            self._free_at = max(self._free_at, now) + size / route.bandwidth
            if self._flow is _Flow.OPEN:
                arrival = self._free_at + route.delay()
                self._in_flight.append(_Fragment(arrival, bytes(rest[:size]), size == len(rest)))
        if was_empty and self._in_flight and self._reader:
            self._set_alarm()
        if self._writer:
            self._writer.unpark_all()

    def _set_alarm(self) -> None:
        self._route.call_at(self._in_flight[0].arrives_at, self._reader.unpark_all)

    async def drain(self) -> None:
        await trio.lowlevel.checkpoint()
        while self.backlog:
            await self._writer.park()

    async def take(self, limit: int) -> bytes:
        message = b""
        while self._flow is not _Flow.RESET:
            if (fragment := self._next_fragment()) is None:
                await self._wait()
                continue
            message += fragment.data
            if len(message) > limit:
                raise Broken("a message is too long")
            if fragment.is_last:
                return message
        raise Broken("the connection was reset")

    def _next_fragment(self) -> _Fragment | None:
        if not self._in_flight or self._route.held:
            return None
        if self._in_flight[0].arrives_at > (now := trio.current_time()):
            return None
        fragment = self._in_flight.popleft()
        self.heard_at = now
        self._room += len(fragment.data)
        if self.backlog:
            self._launch()
        return fragment

    def _wait(self) -> Awaitable[None]:
        if self._route.held:
            return self._route.wait_for_release(self._reader)
        if self._in_flight:
            self._set_alarm()
        elif self._flow is _Flow.FINISHED:
            raise Broken("the connection was closed")
        return self._reader.park()

    def finish(self) -> None:
        self.backlog.clear()
        if self._flow is _Flow.OPEN:
            self._flow = _Flow.FINISHED
        self._reader.unpark_all()
        self._writer.unpark_all()

    def reset(self) -> None:
        self._flow = _Flow.RESET
        self._in_flight.clear()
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
