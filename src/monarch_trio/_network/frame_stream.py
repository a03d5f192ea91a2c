"""Frames as a stream of bytes that can be resumed on a new connection. No I/O.

A message holds how much of the peer's stream has arrived, where its own bytes belong in ours, and
those bytes. A new connection repeats whatever is unacknowledged and the receiver skips what it
has, so the two ends need not agree on where to resume.
"""

import enum
import struct

from .errors import ProtocolError
from .seam import Buffer

LARGEST_FRAME = 64 << 20

_HEADER = struct.Struct("!QQ")
_LENGTH = struct.Struct("!I")
_MESSAGE_SIZE = 128 << 10
_ACKNOWLEDGE_AFTER = 256 << 10


class Signal(enum.Enum):
    """Takes its turn among the frames, written as a length that no frame has."""

    END = 0xFFFFFFFF
    WANT_BULK = 0xFFFFFFFE


class FrameStream:
    """Both directions, as one end sees them. Positions count bytes from a stream's start."""

    def __init__(self) -> None:
        self._outbox = bytearray()
        self._acknowledged = 0  # the position of the outbox
        self._sent = 0
        self._inbox = bytearray()
        self._received = 0
        self._report_at = 0  # having received this much, we owe the peer a message

    @property
    def has_message(self) -> bool:
        unsent = self._acknowledged + len(self._outbox) - self._sent
        return unsent > 0 or self._received >= self._report_at

    @property
    def settled(self) -> bool:
        """Whether the peer has all that was put, and is owed nothing."""
        return not self._outbox and not self.has_message

    def put(self, frame: bytes) -> None:
        if len(frame) > LARGEST_FRAME:
            raise ValueError(f"a frame of {len(frame)} bytes is too large; send it as bulk data")
        self._outbox += _LENGTH.pack(len(frame))
        self._outbox += frame

    def put_signal(self, signal: Signal) -> None:
        self._outbox += _LENGTH.pack(signal.value)

    def report(self) -> None:
        """Have a message, even if there are no frames for it."""
        self._report_at = 0

    def rewind(self) -> None:
        """Start on a new connection."""
        self._sent = self._acknowledged
        self.report()

    def next_message(self) -> bytes:
        start = self._sent - self._acknowledged
        data = self._outbox[start : start + _MESSAGE_SIZE]
        header = _HEADER.pack(self._received, self._sent)
        self._sent += len(data)
        self._report_at = self._received + _ACKNOWLEDGE_AFTER
        return header + data

    def receive(self, message: Buffer) -> list[bytes | Signal]:
        """Return what the message completes."""
        if len(message) < _HEADER.size:
            raise ProtocolError("a message has no header")
        acknowledged, position = _HEADER.unpack_from(message)
        if position > self._received:
            raise ProtocolError("some frames are missing")
        self._forget(acknowledged)
        news = message[_HEADER.size + self._received - position :]
        self._received += len(news)
        self._inbox += news
        return self._split()

    def _forget(self, acknowledged: int) -> None:
        count = acknowledged - self._acknowledged
        if not 0 <= count <= len(self._outbox):
            raise ProtocolError("an acknowledgement does not match the frames that were sent")
        del self._outbox[:count]
        self._acknowledged = acknowledged
        self._sent = max(self._sent, acknowledged)

    def _split(self) -> list[bytes | Signal]:
        items: list[bytes | Signal] = []
        start, size = 0, len(self._inbox)
        with memoryview(self._inbox) as inbox:
            while (body := start + _LENGTH.size) <= size:
                (length,) = _LENGTH.unpack_from(inbox, start)
                if length > LARGEST_FRAME:
                    items.append(_signal(length))
                    start = body
                elif body + length <= size:
                    start = body + length
                    items.append(inbox[body:start].tobytes())
                else:
                    break
        del self._inbox[:start]
        return items


def _signal(length: int) -> Signal:
    try:
        return Signal(length)
    except ValueError:
        raise ProtocolError(f"a frame claims to have {length} bytes") from None
