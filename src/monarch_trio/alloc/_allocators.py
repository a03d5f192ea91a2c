"""What all allocators do, and the two that need no other machine."""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, nullcontext
from typing import ClassVar

import trio

from .._inprocess import open_in_process_controller
from .._mesh.host_mesh import HostMesh, shared_controller
from .._mesh.proc_options import BootstrapCommand, default_bootstrap_cmd
from .._runtime.controller import Controller, open_controller
from .._runtime.system import controller_platform
from .._settings import Settings
from ._alloc import Alloc, Grant
from ._events import Journal
from ._spec import AllocSpec


class Allocator:
    """The type of all allocators."""

    _in_process: ClassVar[bool] = False
    _name = "procs"
    _command: BootstrapCommand | None = None

    @asynccontextmanager
    @trio.lowlevel.enable_ki_protection
    async def allocate(
        self, spec: AllocSpec, *, stream_logs: bool = True, settings: Settings | None = None
    ) -> AsyncIterator[Alloc]:
        """Open hosts that suit the spec, for the length of a block.

        Raises:
            ConnectionError: On entry, if there are too few such hosts.
        """
        if not isinstance(spec, AllocSpec):
            raise TypeError(f"allocate() takes an AllocSpec, not {spec!r}")
        journal = Journal()
        with closing(journal):
            async with self._runtime(settings), await self._find_hosts(spec, stream_logs) as hosts:
                yield Alloc(Grant(spec, hosts, self._name, self._command, journal), spec.extent)

    def _runtime(self, settings: Settings | None) -> AbstractAsyncContextManager[Controller]:
        """Share that of an enclosing block only if its procs are as real as ours are to be."""
        node = shared_controller(settings)
        if node is not None and node.platform.in_process == self._in_process:
            return nullcontext(node)
        if self._in_process:
            return open_in_process_controller(settings or Settings())
        return open_controller(controller_platform.get(), settings or Settings())

    async def _find_hosts(
        self, spec: AllocSpec, stream_logs: bool
    ) -> AbstractAsyncContextManager[HostMesh]:
        return HostMesh.local(stream_logs=stream_logs)


class LocalAllocator(Allocator):
    """Procs that are tasks of this process, on the real clock, for debugging. Ignores labels."""

    _in_process = True


class ProcessAllocator(Allocator):
    """A process on this machine for each rank. Ignores labels.

    Args:
        cmd: Another Python, or a wrapper; see `BootstrapCommand`.
        args: All its arguments. With none, it gets those of `default_bootstrap_cmd`.
        env: More variables for the procs.
    """

    def __init__(
        self,
        cmd: str | os.PathLike[str] | None = None,
        args: Sequence[str] | None = None,
        env: Mapping[str, str] | None = None,
    ) -> None:
        usual = default_bootstrap_cmd()
        self._command = BootstrapCommand(
            usual.program if cmd is None else os.fspath(cmd),
            args or usual.args,
            env or {},
        )
