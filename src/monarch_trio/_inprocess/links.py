"""Links that behave as unix socket pairs do."""

from __future__ import annotations

import collections
import threading
from typing import TYPE_CHECKING

import trio

from .._transport.link import Arrival, Blob, Link, Receiver
from .blobs import private_copy

if TYPE_CHECKING:
    from .process import TaskProcess

_CAPACITY = 208 << 10
"""What a socket holds. The rest of an inbox counts as the sender's backlog, and dies with it."""


def link_pair(left: TaskProcess, right: TaskProcess) -> tuple[MemoryLink, MemoryLink]:
    ends = MemoryLink(left), MemoryLink(right)
    ends[0].other, ends[1].other = ends[1], ends[0]
    return ends


class MemoryLink:
    other: MemoryLink

    def __init__(self, owner: TaskProcess) -> None:
        self.closed = False
        self.owner = owner
        """The process that holds this end, or that held it last."""
        self._world = owner.world
        self._inbox: collections.deque[tuple[bytes, Blob | Link | None]] = collections.deque()
        self._reader = trio.lowlevel.ParkingLot()
        self._flushers = trio.lowlevel.ParkingLot()
        self._delivering = False
        owner.links[self] = None

    def bind(self, receiver: Receiver) -> None:
        self._receiver = receiver

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self.owner.links.pop(self, None)
        self._drop(len(self._inbox))
        self.other._drop(len(self.other._inbox) - self.other._arrived())
        for end in (self, self.other):
            end._reader.unpark_all()
            end._flushers.unpark_all()
        vars(self).pop("_receiver", None)

    def _drop(self, count: int) -> None:
        for _ in range(count):
            _close(self._inbox.pop()[1])

    # Writing

    def send(self, frame: bytes, attachment: Blob | Link | None = None, /) -> None:
        other, world = self.other, self._world
        if not self.closed:
            world.on_send(self, frame)
        if self.closed or other.closed or not self.owner.alive:
            _close(attachment)
            return
        if isinstance(attachment, MemoryLink):
            attachment.owner.links.pop(attachment, None)
        other._inbox.append((frame, attachment))
        if threading.get_ident() == world.thread:
            other._reader.unpark()
        else:
            world.token.run_sync_soon(other._reader.unpark)

    async def flush(self) -> None:
        await trio.lowlevel.checkpoint()
        while not self.closed and self.other._arrived() < len(self.other._inbox):
            await self._flushers.park()

    # Reading

    async def serve(self) -> None:
        try:
            while not self.closed:
                await self._wait_readable()
                self._read()
        finally:
            self.close()

    async def receive_first(self) -> bytes | None:
        """Return one frame, before `bind`; or None if the other end closes first."""
        while not self._inbox and not self.other.closed:
            await self._wait_readable()
        return self._inbox.popleft()[0] if self._inbox else None

    async def _wait_readable(self) -> None:
        if self._inbox or self.other.closed:
            await trio.lowlevel.checkpoint()
        else:
            await self._reader.park()
        if delay := self._world.delay():
            await trio.sleep(delay)

    def poll(self) -> None:
        while not self._delivering and self._read():
            pass

    def _arrived(self) -> int:
        """Count the frames that the socket would hold."""
        count, room = 0, _CAPACITY
        # By index, since other threads may be appending.
        while room > 0 and count < len(self._inbox):
            room -= len(self._inbox[count][0])
            count += 1
        return count

    def _read(self) -> bool:
        if not self._inbox:
            if self.other.closed:
                self.close()
            return False
        self._delivering = True
        try:
            for _ in range(self._world.frames_to_read(self._arrived())):
                if self._inbox:
                    self._deliver()
        finally:
            self._delivering = False
        if self.other._flushers:
            self.other._flushers.unpark_all()
        return not self.closed

    def _deliver(self) -> None:
        frame, attachment = self._inbox.popleft()
        arrival: Arrival = None
        if isinstance(attachment, MemoryLink):
            arrival, attachment.owner = attachment, self.owner
            self.owner.links[attachment] = None
        elif attachment is not None:
            arrival = private_copy(attachment)  # type: ignore[arg-type]
        self._world.on_delivery(self, frame)
        if not self.closed:  # that may have set off a fault
            self._receiver(frame, arrival)


def _close(attachment: object) -> None:
    if isinstance(attachment, MemoryLink):
        attachment.close()
