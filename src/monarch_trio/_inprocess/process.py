"""A process that is a tree of tasks, with the links and threads that would die with it."""

from __future__ import annotations

import contextlib
import contextvars
import signal
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Literal

import trio

from .._nurseries import open_hidden_nursery
from .._runtime.platform import Worker
from .tasks import lower_shields

if TYPE_CHECKING:
    from .links import MemoryLink
    from .world import World

_SECONDS_TO_UNWIND = 0.01


class Exited(SystemExit):
    """Unwinds code that is still running in a process that has exited."""


class TaskProcess:
    def __init__(
        self,
        world: World,
        role: Literal["controller", "daemon", "proc"],
        machine: str,
        parent: TaskProcess | None,
    ) -> None:
        self.world = world
        self.role = role
        self.name: str = role
        self.address = ""
        """That of its node, if it is a proc."""
        self.machine = machine
        self.parent = parent
        self.pid = world.new_pid()
        self.alive = True
        self.status = 0
        self.error: Exception | None = None
        """What it crashed with."""
        self.exited = trio.Event()
        self.nursery: trio.Nursery | None = None
        self.links: dict[MemoryLink, None] = {}
        self.children: dict[TaskProcess, None] = {}
        self.workers: dict[MortalWorker, None] = {}
        world.processes[self] = None
        if parent is not None:
            parent.children[self] = None

    def __str__(self) -> str:
        return f"{self.name} on {self.machine}"

    def start(self, main: Callable[[], Awaitable[object]]) -> None:
        contextvars.Context().run(self.world.nursery.start_soon, self._live, main, name=str(self))

    def kill(self, number: int = signal.SIGKILL) -> None:
        self.exit(-number)

    def exit(self, status: int) -> None:
        """End the process and its descendants. The links go first, so that none says goodbye."""
        if not self.alive:
            return
        self.alive, self.status = False, status
        for link in list(self.links):
            link.close()
        self.world.on_exit(self)
        for child in list(self.children):
            child.kill()
        if self.parent is not None:
            del self.parent.children[self]
        self.exited.set()

    @trio.lowlevel.enable_ki_protection
    async def _live(self, main: Callable[[], Awaitable[object]]) -> None:
        # A cancelled controller needs its daemons in order to wind down. `open_world` ends them.
        with trio.CancelScope(shield=True):
            unwound = trio.Event()
            async with open_hidden_nursery() as self.nursery:
                self.nursery.start_soon(self._run, main, unwound, name=main)
                with trio.CancelScope(shield=True):
                    await self.exited.wait()
                    await self.world.wait_to_unwind(self)
                    await self._unwind(self.nursery, unwound)
        del self.world.processes[self]

    @trio.lowlevel.enable_ki_protection
    async def _run(self, main: Callable[[], Awaitable[object]], unwound: trio.Event) -> None:
        try:
            if self.alive:
                await main()
        except BaseException as error:
            if self.alive and not isinstance(error, Exception):
                raise  # Ctrl-C, which is for the program
            if self.alive and isinstance(error, Exception):
                self.error = error
                self.exit(1)
        finally:
            self.exit(0)
            unwound.set()

    async def _unwind(self, nursery: trio.Nursery, unwound: trio.Event) -> None:
        nursery.cancel_scope.cancel()
        for worker in list(self.workers):
            worker.interrupt()
        while not unwound.is_set():
            with trio.move_on_after(_SECONDS_TO_UNWIND):
                await unwound.wait()
            lower_shields(nursery)
        for worker in list(self.workers):
            await worker.join()


class MortalWorker:
    """A thread that starts nothing, and is not heard, once its process has exited."""

    def __init__(self, process: TaskProcess, thread: Worker) -> None:
        self._process = process
        self._thread = thread
        self._closed = False
        self._ended = trio.Event()
        self.unpark = thread.unpark
        self.is_current = thread.is_current
        process.workers[self] = None

    def submit(self, job: Callable[[], object]) -> None:
        def run() -> None:
            if self._process.alive:
                with contextlib.suppress(Exited):
                    job()

        self._thread.submit(run)

    def post(self, callback: Callable[[], object]) -> None:
        self._thread.post(lambda: self._process.alive and callback())

    def park(self) -> None:
        if self._process.alive:
            self._thread.park()
        if not self._process.alive:
            raise Exited

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._thread.submit(lambda: self._thread.post(self._on_ended))
            self._thread.close()

    def _on_ended(self) -> None:
        del self._process.workers[self]
        self._ended.set()

    def interrupt(self) -> None:
        self._thread.unpark()
        self.close()

    async def join(self) -> None:
        await self._ended.wait()
