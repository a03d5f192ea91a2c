"""A pool of shared memory segments, since filling a used one is several times faster."""

import functools
import os
import threading
from collections.abc import Sequence

import trio

from .. import _linux

_POOLED_SEGMENTS = 32  # each holds a descriptor
_IDLE_SECONDS = 5.0


class _Segment:
    def __init__(self, capacity: int) -> None:
        self.fd = _linux.anonymous_file(capacity)
        self.capacity = capacity
        self.view = _linux.map_file(self.fd, capacity, private=False)
        self.touched = 0
        self.recently_used = True

    def write(self, offset: int, data: memoryview) -> None:
        end = offset + len(data)
        if end <= self.touched:
            self.view[offset:end] = data
            return
        # The kernel fills new pages twice as fast as faulting them in one by one.
        while offset < end:
            offset += os.pwrite(self.fd, data[offset - end :], offset)

    def __del__(self, close: object = os.close) -> None:
        if hasattr(self, "fd"):
            close(self.fd)  # type: ignore[operator]


class Lease:
    """Keeps a segment from being reused. Each receiver's link holds it until told otherwise."""

    def __init__(self, pool: "SegmentPool") -> None:
        self._pool = pool
        self.key = object()
        self.reusable = True

    def __del__(self) -> None:
        self._pool.give_back(self.key, self.reusable)


class SharedBlob:
    def __init__(self, segment: _Segment, size: int, lease: Lease) -> None:
        self._segment = segment
        self.fd = segment.fd
        self.size = size
        self.lease = lease

    @property
    def view(self) -> memoryview:
        return self._segment.view[: self.size]


class ParkedBlob:
    """A copy that waits to be sent in ordinary memory, where it holds no descriptor."""

    def __init__(self, blob: SharedBlob) -> None:
        self._data = bytes(blob.view)

    @functools.cached_property
    def _segment(self) -> _Segment:
        segment = _Segment(len(self._data))
        segment.write(0, memoryview(self._data))
        return segment

    @property
    def fd(self) -> int:
        return self._segment.fd


class SegmentPool:
    """The pool may forget a segment at any time: receivers keep its memory by their mappings."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # a lease can end in a finalizer, under this very lock
        self._free: list[_Segment] = []
        self._lent: dict[object, _Segment] = {}
        self._token = trio.lowlevel.current_trio_token()
        self._in_use = trio.Event()

    def allocate(self, size: int, parts: Sequence[tuple[int, memoryview]] = ()) -> SharedBlob:
        lease = Lease(self)
        segment = self._lend(lease, capacity=1 << (size - 1).bit_length())
        for offset, data in parts:
            segment.write(offset, data)
        segment.touched = max(segment.touched, size)
        return SharedBlob(segment, size, lease)

    def _lend(self, lease: Lease, capacity: int) -> _Segment:
        with self._lock:
            fitting = [segment for segment in self._free if segment.capacity == capacity]
            if fitting:
                segment = fitting[-1]
                self._free.remove(segment)
            else:
                self._make_room()
                segment = _Segment(capacity)
            segment.recently_used = True
            self._lent[lease.key] = segment
        if not self._in_use.is_set():
            self._token.run_sync_soon(self._in_use.set)
        return segment

    def _make_room(self) -> None:
        if len(self._free) + len(self._lent) < _POOLED_SEGMENTS:
            return
        if self._free:
            del self._free[0]
        else:
            self._lent.pop(next(iter(self._lent)), None)

    def give_back(self, key: object, reusable: bool) -> None:
        with self._lock:
            segment = self._lent.pop(key, None)
            if segment is not None and reusable:
                self._free.append(segment)

    async def run(self) -> None:
        """Give idle memory back to the system."""
        try:
            while True:
                await self._in_use.wait()
                await trio.sleep(_IDLE_SECONDS)
                self._forget_idle_segments()
        finally:
            self._free.clear()
            self._lent.clear()

    def _forget_idle_segments(self) -> None:
        with self._lock:
            for key, lent in list(self._lent.items()):
                if not lent.recently_used:
                    self._lent.pop(key, None)
                lent.recently_used = False
            self._free = [segment for segment in self._free if segment.recently_used]
            for segment in self._free:
                segment.recently_used = False
            if not self._free and not self._lent:
                self._in_use = trio.Event()
