"""The messages for one actor. A mailbox outlives a failed actor if a successor is to come."""

from __future__ import annotations

import collections
import enum
from collections.abc import Container
from typing import TYPE_CHECKING

import trio

from .._errors import logger
from .._transport.link import Blob
from .._wire.messages import Answer, Call, Cause, Dropped, Gone, Receipt, Refused

if TYPE_CHECKING:
    from .cell import Cell
    from .switchboard import Peer


class Letter:
    __slots__ = ("bulk", "call", "cancelled", "peer", "scope", "started")

    def __init__(self, peer: Peer, call: Call, bulk: memoryview | None) -> None:
        self.peer = peer
        self.call = call
        self.bulk = bulk
        self.started = False
        self.cancelled = False
        self.scope: trio.CancelScope | None = None

    def cancel(self) -> None:
        self.cancelled = True
        if self.scope is not None:
            self.scope.cancel()


class Door(enum.Enum):
    OPEN = enum.auto()
    FAMILY_ONLY = enum.auto()
    SHUT = enum.auto()


def turn_away(peer: Peer, call: Call, cause: Cause) -> None:
    if call.id:
        peer.answer(Refused(call.id, cause))
    if call.receipt:
        peer.send(Receipt(call.mesh, call.receipt))


class Mailbox:
    """An actor's own thread may use `take` and `answer`; the rest is for the loop."""

    def __init__(self, mesh: int, owner: Peer, cause: Cause) -> None:
        self.mesh = mesh
        self.owner = owner
        self.cause = cause
        """What those who are refused are told."""
        self.cell: Cell | None = None
        self.door = Door.OPEN
        self.queue: collections.deque[Letter] = collections.deque()
        self.unanswered: dict[int, Letter] = {}
        self.correspondents: dict[str, Peer] = {}
        self.casters: dict[str, None] = {}
        self.tally = 0
        self._has_warned = False

    def refuse(self, peer: Peer, call: Call) -> None:
        turn_away(peer, call, self.cause)
        if self.door is Door.SHUT and self.cell is None:
            peer.send(Gone(self.mesh, self.cause))
        if not call.id and self.cell and self.cell.exit_error is None and not self._has_warned:
            self._has_warned = True
            name = self.cell.sender.label
            logger.warning("%s is stopping, and has dropped a cast to %s()", name, call.endpoint)

    def take(self, queue: collections.deque[Letter]) -> Letter | None:
        """Return the next letter that is to be started."""
        while True:
            try:
                letter = queue.popleft()
            except IndexError:
                return None
            call = letter.call
            if call.receipt:
                letter.peer.send(Receipt(call.mesh, call.receipt))
            letter.started = True
            if not letter.cancelled or (call.together and call.id):
                return letter
            self.answer(letter, Dropped(call.id))

    def answer(self, letter: Letter, answer: Answer, blob: Blob | None = None) -> bool:
        """Return whether this was the first answer to a call."""
        if self.unanswered.pop(answer.id, None) is None:
            return False
        letter.peer.answer(answer, blob)
        return True

    def cancel(self, letter: Letter) -> None:
        letter.cancel()
        if not letter.started and not letter.call.together:
            self.answer(letter, Dropped(letter.call.id))
            letter.bulk = None

    def refuse_all(self, queue: collections.deque[Letter]) -> None:
        """Refuse every unanswered call, and cancel the letters in the queue."""
        for letter in queue.copy():
            letter.cancel()
        for letter in list(self.unanswered.values()):
            self.answer(letter, Refused(letter.call.id, self.cause))

    def discard(self, queue: collections.deque[Letter]) -> None:
        while letter := self.take(queue):
            self.answer(letter, Refused(letter.call.id, self.cause))

    def say_goodbye(self) -> None:
        while self.correspondents:
            self.correspondents.popitem()[1].send(Gone(self.mesh, self.cause))

    def on_death(self, addresses: Container[str]) -> None:
        for address in [each for each in self.correspondents if each in addresses]:
            del self.correspondents[address]
            self.casters.pop(address, None)
            for letter in list(self.unanswered.values()):
                if letter.peer.address == address:
                    self.cancel(letter)
