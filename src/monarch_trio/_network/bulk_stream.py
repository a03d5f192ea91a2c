"""Bulk transfers as one sequence of numbered pieces that can be resumed. No I/O.

Transfers take turns to have a piece cut. A piece travels as two messages, a label and its bytes,
so that the bytes can be received where they belong. As with frames, a new connection repeats
whatever is unacknowledged.
"""

import itertools
import struct
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, NamedTuple, Protocol, TypeVar

import attrs

from .errors import ProtocolError
from .seam import Buffer

PIECE_SIZE = 512 << 10

_ACKNOWLEDGEMENT = struct.Struct("!Q")
_LABEL = struct.Struct("!QQQQI")
_ACKNOWLEDGE_AFTER = 16


class Blob(Protocol):
    """Memory to receive one transfer into."""

    @property
    def view(self) -> memoryview: ...


BlobT = TypeVar("BlobT", bound=Blob)


class Label(NamedTuple):
    number: int
    transfer: int
    bulk_id: int
    total: int
    size: int


@attrs.define
class _Outgoing:
    transfer: int
    bulk_id: int
    total: int
    rest: memoryview


@attrs.define
class _Incoming(Generic[BlobT]):
    blob: BlobT
    total: int
    filled: int = 0


class BulkStream(Generic[BlobT]):
    """Both directions, as one end sees them. Positions count pieces."""

    def __init__(self, allocate: Callable[[int], BlobT]) -> None:
        self._allocate = allocate
        self._transfers: Iterator[int] = itertools.count()
        self._outgoing: deque[_Outgoing] = deque()
        self._pieces: deque[tuple[bytes, memoryview]] = deque()
        self._acknowledged = 0  # the position of the first of those pieces
        self._sent = 0
        self._incoming: dict[int, _Incoming[BlobT]] = {}
        self._received = 0
        self._report_at = 0  # having received this many, we owe the peer an acknowledgement

    @property
    def has_messages(self) -> bool:
        unsent = self._acknowledged + len(self._pieces) - self._sent
        return unsent > 0 or bool(self._outgoing) or self._received >= self._report_at

    def put(self, bulk_id: int, data: memoryview) -> None:
        if not 0 <= bulk_id < 1 << 64:
            raise ValueError(f"the bulk id {bulk_id} does not fit in 64 bits")
        flat = data.cast("B") if data.nbytes else memoryview(b"")
        self._outgoing.append(_Outgoing(next(self._transfers), bulk_id, len(flat), flat))

    def report(self) -> None:
        """Acknowledge with the next message."""
        self._report_at = 0

    def rewind(self) -> None:
        """Start on a new connection."""
        self._sent = self._acknowledged
        self.report()

    def clear(self) -> None:
        """Let go of all memory, for good."""
        self._outgoing.clear()
        self._pieces.clear()
        self._incoming.clear()

    def next_messages(self) -> tuple[Buffer, ...]:
        if self._received >= self._report_at:
            self._report_at = self._received + _ACKNOWLEDGE_AFTER
            return (_ACKNOWLEDGEMENT.pack(self._received),)
        index = self._sent - self._acknowledged
        if index == len(self._pieces):
            self._cut_piece()
        self._sent += 1
        return self._pieces[index]

    def _cut_piece(self) -> None:
        turn = self._outgoing.popleft()
        piece, turn.rest = turn.rest[:PIECE_SIZE], turn.rest[PIECE_SIZE:]
        label = _LABEL.pack(self._sent, turn.transfer, turn.bulk_id, turn.total, len(piece))
        self._pieces.append((label, piece))
        if turn.rest:
            self._outgoing.append(turn)

    def receive(self, message: Buffer) -> Label | None:
        """Take an acknowledgement, or return a label: then the next message is that piece."""
        if len(message) == _ACKNOWLEDGEMENT.size:
            self._forget(*_ACKNOWLEDGEMENT.unpack(message))
            return None
        if len(message) != _LABEL.size:
            raise ProtocolError("a piece of bulk data has no label")
        label = Label(*_LABEL.unpack(message))
        if label.number > self._received or label.size > PIECE_SIZE:
            raise ProtocolError("a piece of bulk data is out of turn or too large")
        return label

    def _forget(self, acknowledged: int) -> None:
        count = acknowledged - self._acknowledged
        if not 0 <= count <= len(self._pieces):
            raise ProtocolError("an acknowledgement does not match the bulk data that was sent")
        for _ in range(count):
            self._pieces.popleft()
        self._acknowledged = acknowledged
        self._sent = max(self._sent, acknowledged)

    def place_for(self, label: Label) -> memoryview:
        if label.number < self._received:
            return memoryview(bytearray(label.size))
        if label.transfer not in self._incoming:
            self._incoming[label.transfer] = _Incoming(self._allocate(label.total), label.total)
        incoming = self._incoming[label.transfer]
        if incoming.filled + label.size > incoming.total:
            raise ProtocolError("a bulk transfer is larger than announced")
        return incoming.blob.view[incoming.filled : incoming.filled + label.size]

    def placed(self, label: Label) -> BlobT | None:
        """Count a piece as received, and return the blob that it completes."""
        if label.number < self._received:
            return None
        self._received += 1
        incoming = self._incoming[label.transfer]
        incoming.filled += label.size
        if incoming.filled < incoming.total:
            return None
        self.report()
        return self._incoming.pop(label.transfer).blob
