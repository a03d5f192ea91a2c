"""The framing of binary websocket messages, with no extensions. No I/O."""

import enum
import struct
from typing import NamedTuple

from .errors import Broken
from .seam import Buffer

MASK_SIZE = 4

_FINAL = 0x80
_MASKED = 0x80
_LARGEST_SHORT = 125
_SHORT = struct.Struct("!BB")
_MEDIUM = struct.Struct("!BBH")
_LONG = struct.Struct("!BBQ")
_EXTENDED = {126: _MEDIUM, 127: _LONG}

# From here on a payload is masked by NumPy, and not copied just to put a header before it.
_LARGE = 4 << 10


class Opcode(enum.IntEnum):
    CONTINUATION = 0
    BINARY = 2
    CLOSE = 8
    PING = 9
    PONG = 10


class Header(NamedTuple):
    opcode: int
    final: bool
    length: int
    mask: bytes

    @property
    def is_control(self) -> bool:
        return self.opcode >= 8


def encode(opcode: int, payload: Buffer, mask: bytes) -> tuple[Buffer, ...]:
    """Return the parts of one unfragmented frame. Servers give an empty mask."""
    first, flag, length = _FINAL | opcode, _MASKED if mask else 0, len(payload)
    if length <= _LARGEST_SHORT:
        header = _SHORT.pack(first, flag | length)
    elif length < 1 << 16:
        header = _MEDIUM.pack(first, flag | 126, length)
    else:
        header = _LONG.pack(first, flag | 127, length)
    if mask:
        header, payload = header + mask, masked(payload, mask)
    return (header + payload,) if length < _LARGE else (header, payload)


class HeaderDecoder:
    """Reads the headers of one connection's frames, and refuses any that break the rules."""

    def __init__(self, *, from_client: bool) -> None:
        self._mask_size = MASK_SIZE if from_client else 0
        self._expected = Opcode.BINARY

    def take(self, buffer: bytearray) -> Header | None:
        """Remove a header from the front of ``buffer``, if all of it is there."""
        if len(buffer) < _SHORT.size:
            return None
        first, second = buffer[0], buffer[1]
        if bool(second & _MASKED) != bool(self._mask_size):
            raise Broken("a websocket frame is masked wrongly")
        length = second & ~_MASKED
        layout = _EXTENDED.get(length, _SHORT)
        end = layout.size + self._mask_size
        if len(buffer) < end:
            return None
        if layout is not _SHORT:
            length = layout.unpack_from(buffer)[2]
        # The reserved bits stay in the opcode, where they make it an unknown one.
        header = Header(first & ~_FINAL, first >= _FINAL, length, bytes(buffer[layout.size : end]))
        self._check(header)
        del buffer[:end]
        return header

    def _check(self, header: Header) -> None:
        if header.opcode == self._expected:
            self._expected = Opcode.BINARY if header.final else Opcode.CONTINUATION
        elif header.opcode not in (Opcode.CLOSE, Opcode.PING, Opcode.PONG):
            raise Broken(f"a websocket frame has the unexpected opcode {header.opcode}")
        elif not header.final or header.length > _LARGEST_SHORT:
            raise Broken("a websocket control frame is fragmented or too long")


def masked(payload: Buffer, mask: bytes) -> Buffer:
    """Return a copy with the mask applied, which is also how it is removed."""
    length = len(payload)
    if length < _LARGE:
        pad = (mask * (length // MASK_SIZE + 1))[:length]
        return (int.from_bytes(payload) ^ int.from_bytes(pad)).to_bytes(length)
    import numpy

    target = numpy.empty(length, numpy.uint8).data
    _mask_large(payload, mask, target)
    return target


def mask_in_place(payload: memoryview, mask: bytes) -> None:
    if len(payload) < _LARGE:
        payload[:] = masked(payload, mask)
    else:
        _mask_large(payload, mask, payload)


def _mask_large(source: Buffer, mask: bytes, target: memoryview) -> None:
    import numpy

    words = len(source) // MASK_SIZE
    numpy.bitwise_xor(
        numpy.frombuffer(source, numpy.uint32, words),
        numpy.frombuffer(mask, numpy.uint32)[0],
        out=numpy.frombuffer(target, numpy.uint32, words),
    )
    target[words * MASK_SIZE :] = masked(source[words * MASK_SIZE :], mask)
