"""A process that is a tree of tasks, with the links and threads that would die with it."""

from __future__ import annotations

import contextlib
import contextvars
import signal
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Literal

import trio

from .._runtime.platform import Worker
from .._shape import Point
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
        self.suffix = ""
        """Tells its mesh from earlier ones of the same name."""
        self.point: Point | None = None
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
        self.task: trio.lowlevel.Task | None = None
        """The root of its tasks, while that runs."""
        # A cancelled controller needs its daemons in order to wind down. `open_world` ends them.
        self._scope = trio.CancelScope(shield=True)
        self._unwound = trio.Event()
        self.links: dict[MemoryLink, None] = {}
        self.children: dict[TaskProcess, None] = {}
        self.workers: dict[MortalWorker, None] = {}
        world.processes[self] = None
        if parent is not None:
            parent.children[self] = None

    def __str__(self) -> str:
        if self.role == "daemon":
            return f"daemon on {self.machine}"
        return self.name + self.suffix + (f"[{self.point}]" if self.point else "")

    def start(self, main: Callable[[], Awaitable[object]]) -> None:
        nursery = self.world.nursery
        contextvars.Context().run(lambda: nursery.start_soon(self._live, main, name=str(self)))
        self.world.on_start(self)

    def kill(self, number: int = signal.SIGKILL) -> None:
        self.exit(-number)

    def exit(self, status: int) -> None:
        """End the process and its procs. The links go first, so that none says goodbye."""
        if not self.alive:
            return
        self.alive, self.status = False, status
        for link in list(self.links):
            link.close()
        self.world.on_exit(self)
        for child in list(self.children):
            if child.role == "proc":  # a daemon stops by itself when its link closes
                child.kill()
        if self.parent is not None:
            del self.parent.children[self]
        self._scope.cancel()
        if self.task is not None or self.workers:
            contextvars.Context().run(self.world.nursery.start_soon, self._unwind)
        self.exited.set()

    @trio.lowlevel.enable_ki_protection
    async def _live(self, main: Callable[[], Awaitable[object]]) -> None:
        self.task = trio.lowlevel.current_task()
        try:
            with self._scope:
                if self.alive:
                    await main()
        except BaseException as error:
            if self.alive and not isinstance(error, Exception):
                raise  # Ctrl-C, which is for the program
            if self.alive and isinstance(error, Exception):
                self.error = error
        finally:
            self.task = None
            self.exit(int(self.error is not None))
            self._unwound.set()
            del self.world.processes[self]

    @trio.lowlevel.enable_ki_protection
    async def _unwind(self) -> None:
        for worker in list(self.workers):
            worker.interrupt()
        # Bounded by the work that its threads are at, which nothing can cut short.
        with trio.CancelScope(shield=True):
            while self.task is not None:
                lower_shields(self.task, self._scope)
                with trio.move_on_after(_SECONDS_TO_UNWIND):
                    await self._unwound.wait()
            for worker in list(self.workers):
                worker.interrupt()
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
