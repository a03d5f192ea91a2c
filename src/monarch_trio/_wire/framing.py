"""Frames on a byte stream: a length, a one-byte kind and a body."""

import struct

_HEADER = struct.Struct("<IB")
HEADER_SIZE = _HEADER.size


def frame(kind: int, body: bytes) -> bytes:
    return _HEADER.pack(len(body), kind) + body


def body_size(header: bytes) -> int:
    size: int = _HEADER.unpack(header)[0]
    return size


class FrameSplitter:
    """Turns the pieces in which a stream arrives back into frames."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._missing = 0

    def feed(self, data: bytes) -> list[tuple[int, bytes]]:
        """Return the ``(kind, body)`` of each frame that ``data`` completes."""
        if self._pieces:
            self._pieces.append(data)
            self._missing -= len(data)
            if self._missing > 0:
                return []
            data = b"".join(self._pieces)
            self._pieces.clear()

        frames = []
        start, available = 0, len(data)
        while start < available:
            end = start + HEADER_SIZE
            if end <= available:
                size, kind = _HEADER.unpack_from(data, start)
                end += size
            if end > available:
                self._pieces.append(data[start:])
                self._missing = end - available
                break
            frames.append((kind, data[start + HEADER_SIZE : end]))
            start = end
        return frames
