"""Links that behave as unix socket pairs do.

The world calls back when one is to be read, which costs far less than waking the task in `serve`.
"""

from __future__ import annotations

import collections
import contextvars
from typing import TYPE_CHECKING

import trio

from .._nurseries import reraise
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
        self._changed = trio.lowlevel.ParkingLot()
        self._flushers = trio.lowlevel.ParkingLot()
        self._server: contextvars.Context | None = None
        self._errors: list[BaseException] = []
        self._rung = False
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
        self._server = None
        self._changed.unpark_all()
        self._flushers.unpark_all()
        self.other._flushers.unpark_all()
        self.other._ring()
        vars(self).pop("_receiver", None)

    def _drop(self, count: int) -> None:
        for _ in range(count):
            _close(self._inbox.pop()[1])

    # Writing

    def send(self, frame: bytes, attachment: Blob | Link | None = None, /) -> None:
        other = self.other
        if not self.closed:
            self._world.on_send(self, frame, attachment)
        if self.closed or other.closed or not self.owner.alive:
            _close(attachment)
            return
        if isinstance(attachment, MemoryLink):
            attachment.owner.links.pop(attachment, None)
        other._inbox.append((frame, attachment))
        other._ring()

    def cork(self) -> None:
        """There are no system calls to save."""

    uncork = cork

    async def flush(self) -> None:
        await trio.lowlevel.checkpoint()
        while not self.closed and self.other._arrived() < len(self.other._inbox):
            await self._flushers.park()

    # Reading

    async def serve(self) -> None:
        try:
            if not self.closed:
                self._server = contextvars.copy_context()
                if self._inbox or self.other.closed:
                    self._ring()
                await self._changed.park()
            if self._errors:
                reraise(self._errors.pop())
        finally:
            self.close()

    def take_first(self) -> bytes | None:
        """Return a frame that was sent before `bind`, if there is one."""
        return self._inbox.popleft()[0] if self._inbox else None

    def _ring(self) -> None:
        if self._server is not None and not self._rung:
            self._rung = True
            self._world.soon(self._on_ring)

    def _on_ring(self) -> None:
        self._rung = False
        if self._server is None:
            return
        try:
            self._server.run(self._read)
        except BaseException as error:
            self._errors.append(error)
            self._server = None
            self._changed.unpark_all()
        if self._inbox or self.other.closed:
            self._ring()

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
            for _ in range(self._world.frames_to_read(len(self._inbox))):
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
