"""Bulk data in this process's own memory."""

import mmap
from collections.abc import Sequence

import attrs

from .._transport.link import Blob


@attrs.frozen(eq=False)
class MemoryBlob:
    size: int
    view: memoryview


class MemoryBlobs:
    def allocate(self, size: int, parts: Sequence[tuple[int, memoryview]] = ()) -> MemoryBlob:
        # Whole pages, so that tensors are aligned as they are in shared memory.
        view = memoryview(mmap.mmap(-1, max(size, 1), mmap.MAP_PRIVATE))[:size]
        for offset, data in parts:
            view[offset : offset + len(data)] = data
        return MemoryBlob(size, view)

    async def run(self) -> None:
        pass


def private_copy(blob: Blob) -> memoryview:
    return MemoryBlobs().allocate(blob.size, [(0, blob.view)]).view
