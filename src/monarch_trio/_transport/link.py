"""The seam between the runtime and whatever carries its frames on one machine."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias


class Blob(Protocol):
    """Bulk data on its way out. Once sent, it must not change."""

    @property
    def size(self) -> int: ...

    @property
    def view(self) -> memoryview: ...


class BlobStore(Protocol):
    def allocate(self, size: int, parts: Sequence[tuple[int, memoryview]] = ()) -> Blob:
        """Make a blob that holds each part at its offset. Thread-safe."""

    async def run(self) -> None:
        """Do the store's housekeeping until cancelled."""


Arrival: TypeAlias = "memoryview | Link | None"
"""What comes with a frame. A blob arrives as a writable view that is the receiver's alone."""

Receiver: TypeAlias = Callable[[bytes, Arrival], None]


class Link(Protocol):
    """One end of an ordered, reliable connection between two processes.

    A link applies no back-pressure: credit between senders and destinations bounds what is sent,
    so the other end can always read, and one stalled actor holds up no other.
    """

    @property
    def closed(self) -> bool: ...

    def send(self, frame: bytes, attachment: "Blob | Link | None" = None, /) -> None:
        """Queue a frame. Never blocks, is thread-safe, and does nothing once the link is closed.

        An attached link is handed over: the sender must not use it again.
        """

    def cork(self) -> None:
        """Let frames gather, to leave together. `uncork` must follow before any checkpoint."""

    def uncork(self) -> None: ...

    def bind(self, receiver: Receiver) -> None:
        """Say where frames go. This comes before `serve` and `poll`."""

    async def serve(self) -> None:
        """Move frames until either end closes. The link is closed on the way out."""

    def poll(self) -> None:
        """Deliver everything that has already arrived."""

    async def flush(self) -> None:
        """Wait until what was sent would outlive this process."""

    def close(self) -> None: ...
