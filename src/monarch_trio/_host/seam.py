"""How a daemon starts and watches processes. A simulation replaces this and no more."""

from collections.abc import Callable, Collection
from typing import Literal, Protocol, TypeAlias

from .._linux import Usage
from .._runtime.meter import Activity
from .._transport.link import Link
from .._wire.messages import ProcSpec, SpawnProcs

Stream: TypeAlias = Literal["stdout", "stderr"]


class OutputSink(Protocol):
    def feed(self, stream: Stream, data: bytes) -> None: ...

    async def wait_for_room(self) -> None: ...


class Process(Protocol):
    """A proc that is waiting for a `Welcome` on its link."""

    @property
    def pid(self) -> int: ...

    @property
    def link(self) -> Link: ...

    def board(self) -> Collection[int]:
        """The tokens on its board at this moment, also after its death."""

    def activities(self) -> list[Activity]: ...

    def usage(self) -> Usage | None: ...

    async def dump_stacks(self, seconds: float) -> dict[int, str]:
        """What `faulthandler` writes within so long, by thread, even if the GIL is held."""

    async def wait(self, output: OutputSink) -> int:
        """Pass on its output until it and its descendants are gone. A signal's status is < 0."""

    def terminate(self) -> None: ...

    def kill(self) -> None: ...


class LaunchError(Exception):
    def __init__(self, summary: str, stderr: str = "") -> None:
        super().__init__(summary)
        self.stderr = stderr


class Launcher(Protocol):
    async def launch(
        self, order: SpawnProcs, on_started: Callable[[ProcSpec, Process], None]
    ) -> None:
        """Start procs, or raise `LaunchError`. Each that did start has been given to the caller."""
