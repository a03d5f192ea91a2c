"""Large data, which travels beside a pickle and is not copied until the total size is known."""

from collections.abc import Callable
from pickle import PickleBuffer
from typing import Any, TypeAlias

LARGE = 64 << 10

Reduction: TypeAlias = tuple[Any, ...]
Data: TypeAlias = bytes | bytearray | memoryview
"""What a receiver gets for a buffer. Only a memoryview is in the blob, and may be kept."""


class Deferred(bytearray):
    """Holds the place of ``size`` bytes that ``read()`` will give.

    Pickle hands only buffers to its callback, so this is one, though empty. Being writable, it
    also keeps pickle from marking the receiver's view as read-only.
    """

    __slots__ = ("read", "size")

    def __init__(self, size: int, read: Callable[[], memoryview]) -> None:
        self.size = size
        self.read = read


class Buffers:
    """The large buffers of one pickle, in the order in which loading it asks for them."""

    def __init__(self) -> None:
        self.large: list[Deferred] = []

    def keep_inline(self, buffer: PickleBuffer) -> bool:
        """Pickle's ``buffer_callback``."""
        view = buffer.raw()
        if isinstance(view.obj, Deferred):
            self.large.append(view.obj)
        elif view.nbytes >= LARGE:
            self.large.append(Deferred(view.nbytes, lambda: view))
        else:
            return True
        return False


def defer(size: int, read: Callable[[], memoryview]) -> PickleBuffer:
    return PickleBuffer(Deferred(size, read))
