"""The seams through which a node reaches the world. A simulation replaces these and no more."""

from collections.abc import Callable, MutableSequence
from typing import Literal, Protocol, TypeAlias

from .._transport.link import BlobStore, Link
from .._wire.messages import Origin
from .meter import Slate

Board: TypeAlias = "MutableSequence[int] | dict[int, int] | memoryview"
"""Tokens that say what a proc's actors are doing; see `Expire`."""

BOARD_SLOTS = 16384


class Worker(Protocol):
    """A thread that belongs to one actor."""

    def submit(self, job: Callable[[], object]) -> None:
        """From the loop: run a job on the thread, after those submitted before."""

    def post(self, callback: Callable[[], object]) -> None:
        """From the thread: run a callback on the loop, soon and in order."""

    def park(self) -> None:
        """From the thread: block until `unpark`, which may have come already."""

    def unpark(self) -> None: ...

    def is_current(self) -> bool: ...

    def close(self) -> None:
        """From the loop: let the thread end after its last job."""


class Platform(Protocol):
    in_process: bool
    """Whether processes are only tasks of one interpreter."""

    @property
    def blobs(self) -> BlobStore: ...

    @property
    def board(self) -> Board: ...

    @property
    def slate(self) -> Slate: ...

    @property
    def pid(self) -> int: ...

    def link_pair(self) -> tuple[Link, Link]: ...

    def start_worker(self, name: str) -> Worker: ...

    def random_id(self) -> int:
        """Return a number below 2**62, from which a node counts its ids."""

    def exit(self, request: SystemExit) -> None:
        """End the proc as an uncaught `SystemExit` would. A controller only returns."""


class DaemonProcess(Protocol):
    @property
    def link(self) -> Link: ...

    async def aclose(self) -> None:
        """Close the link, and wait until the daemon and all below it are gone."""


class ControllerPlatform(Platform, Protocol):
    def host_name(self) -> str: ...

    def start_daemon(self) -> DaemonProcess: ...

    def origin(self) -> Origin: ...

    def write(self, stream: Literal["stdout", "stderr"], text: str) -> None: ...
