"""The platform of a node, and the launcher of a daemon, that are tasks."""

from __future__ import annotations

import functools
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Literal, NoReturn

from .._host.seam import OutputSink, Process
from .._runtime.meter import Activity, Slate
from .._runtime.platform import Worker
from .._runtime.proc import run_proc
from .._wire import messages as wire
from .blobs import MemoryBlobs
from .links import MemoryLink, link_pair
from .process import Exited, MortalWorker, TaskProcess


class TaskPlatform:
    in_process = True

    def __init__(self, process: TaskProcess) -> None:
        self.process = process
        self.pid = process.pid
        self.blobs = MemoryBlobs()
        self.board: dict[int, int] = {}
        self.slate = Slate()
        self.random_id = process.world.random_id

    def link_pair(self) -> tuple[MemoryLink, MemoryLink]:
        return link_pair(self.process, self.process)

    def start_worker(self, name: str) -> Worker:
        return MortalWorker(self.process, self.process.world.start_thread(self.process, name))

    def exit(self, request: SystemExit) -> None:
        code = request.code
        self.end(code & 0xFF if isinstance(code, int) else int(code is not None))

    def end(self, status: int) -> NoReturn:
        """End the process from inside it, on any of its threads."""
        self.process.world.on_loop(functools.partial(self.process.exit, status))
        raise Exited


class TaskControllerPlatform(TaskPlatform):
    def host_name(self) -> str:
        return self.process.machine

    def start_daemon(self) -> ChildDaemon:
        return ChildDaemon(self.process)

    def origin(self) -> wire.Origin:
        return wire.Origin(b"", (), None)  # the procs have this process's own

    def write(self, stream: Literal["stdout", "stderr"], text: str) -> None:
        getattr(sys, stream).write(text)

    def exit(self, request: SystemExit) -> None:
        if not self.process.alive:
            raise Exited


class ChildDaemon:
    def __init__(self, parent: TaskProcess) -> None:
        self._process = parent.world.start_daemon(
            parent.machine, lambda daemon: daemon.serve_parent(theirs), parent
        )
        self.link, theirs = link_pair(parent, self._process)

    async def aclose(self) -> None:
        self.link.close()
        await self._process.exited.wait()


class TaskLauncher:
    def __init__(self, daemon: TaskProcess) -> None:
        self._daemon = daemon

    async def launch(
        self, order: wire.SpawnProcs, on_started: Callable[[wire.ProcSpec, Process], None]
    ) -> None:
        await self._daemon.world.pause()
        for spec in order.procs:
            on_started(spec, ChildProc(self._daemon, order, spec))


class ChildProc:
    def __init__(self, daemon: TaskProcess, order: wire.SpawnProcs, spec: wire.ProcSpec) -> None:
        process = self._process = TaskProcess(daemon.world, "proc", daemon.machine, daemon)
        process.name, process.point = order.name, wire.unpack_point(spec.point)
        process.address = order.placement.address(spec.rank)
        self.pid = process.pid
        self.kill = process.kill
        self.link, self._theirs = link_pair(daemon, process)
        self._platform = TaskPlatform(process)
        process.start(self._main)

    async def _main(self) -> None:
        if (welcome := self._theirs.take_first()) is not None:
            await run_proc(self._platform, self._theirs, wire.unpack(welcome))

    def board(self) -> set[int]:
        return set(self._platform.board.copy().values()) - {0}

    def activities(self) -> list[Activity]:
        return []

    def usage(self) -> None:
        return None

    async def dump_stacks(self, seconds: float) -> dict[int, str]:
        return {}

    async def wait(self, output: OutputSink) -> int:
        await self._process.exited.wait()
        if self._process.error is not None:
            output.feed("stderr", "".join(traceback.format_exception(self._process.error)).encode())
        return self._process.status

    def terminate(self) -> None:
        self._process.kill(signal.SIGTERM)
