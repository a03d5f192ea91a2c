"""Threads for `def` actors that run only while the loop waits for them, one at a time."""

from __future__ import annotations

import collections
import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING

from .._inprocess.process import Exited, TaskProcess

if TYPE_CHECKING:
    from ._world import SimulatedWorld

BLOCKED_SECONDS = 30.0
"""On the real clock. A thread that uses no CPU for so long awaits one that is awaiting it."""


class BatonThread(threading.Thread):
    def __init__(self, world: SimulatedWorld, process: TaskProcess, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self.process = process
        self.sleeping = False
        self.given_up = False
        self._world = world
        self._jobs: collections.deque[Callable[[], object] | None] = collections.deque()
        self._errands: list[Callable[[], object]] = []
        self._idle, self._parked, self._permits, self._done = True, False, 0, False
        self._to_thread, self._to_loop = threading.Lock(), threading.Lock()
        self._to_thread.acquire()
        self._to_loop.acquire()
        self.start()

    def is_current(self) -> bool:
        return threading.current_thread() is self

    # On the loop

    def submit(self, job: Callable[[], object] | None) -> None:
        self._jobs.append(job)
        if self.given_up:
            self._drop_jobs()
        elif self._idle:
            self._idle = False
            self._world.soon(self._take_turn)

    def close(self) -> None:
        self.submit(None)

    def unpark(self) -> None:
        if self._parked:
            self._parked = False
            self._world.soon(self._take_turn)
        else:
            self._permits += 1

    def _take_turn(self) -> None:
        self._hand_over()
        while self._errands:
            self._errands.pop()()
            self._hand_over()
        if self._done:
            self.join()

    def _hand_over(self) -> None:
        self._to_thread.release()
        used = None
        while not self._to_loop.acquire(timeout=BLOCKED_SECONDS / 2):
            assert self.ident is not None
            before, used = used, time.clock_gettime(time.pthread_getcpuclockid(self.ident))
            if used == before and not self._is_in_the_debugger():
                self.given_up = True
                self._world.give_up(
                    f"the thread of {self.name} is blocked, and nothing else runs until it returns"
                )
                self._drop_jobs()
                return

    def stack(self) -> list[tuple[FrameType, int]]:
        """Outermost first. Empty once it has ended."""
        frame = sys._current_frames().get(self.ident or 0) if self.is_alive() else None
        return list(traceback.walk_stack(frame))[::-1] if frame else []

    def _is_in_the_debugger(self) -> bool:
        return any(frame.f_globals.get("__name__") == "bdb" for frame, _ in self.stack())

    def _drop_jobs(self) -> None:
        # Its process is dead, so that the only job to do anything is the one that reports its end.
        while self._jobs:
            if job := self._jobs.popleft():
                job()

    # On the thread

    def run(self) -> None:
        self._to_thread.acquire()
        try:
            while job := self._jobs.popleft():
                job()
                del job
                if self.given_up:
                    return
                if not self._jobs:
                    self._idle = True
                    self._hand_back()
                elif self._jobs[0] is not None:
                    self._world.soon(self._take_turn)
                    self._hand_back()
        finally:
            self._done = True
            self._to_loop.release()

    def _hand_back(self) -> None:
        self._to_loop.release()
        self._to_thread.acquire()

    def post(self, callback: Callable[[], object]) -> None:
        agenda = self._world.agenda
        agenda.at(agenda.now(), callback)

    def park(self) -> None:
        if self._permits:
            self._permits -= 1
        else:
            self._parked = True
            self._hand_back()

    def run_errand(self, function: Callable[[], object]) -> None:
        """Have the loop call a function, with nothing else happening meanwhile."""
        self._errands.append(function)
        self._hand_back()

    def sleep(self, seconds: float) -> None:
        if self.process.alive:
            agenda, self.sleeping = self._world.agenda, True
            agenda.at(agenda.now() + seconds, self.unpark)
            self.park()
            self.sleeping = False
        if not self.process.alive:
            raise Exited


@contextlib.contextmanager
def virtual_sleep() -> Iterator[None]:
    """Make `time.sleep` wait on the virtual clock, in the threads of actors only."""
    real_sleep = time.sleep

    def sleep(seconds: float, /) -> None:
        if isinstance(thread := threading.current_thread(), BatonThread) and seconds >= 0:
            thread.sleep(seconds)
        else:
            real_sleep(seconds)

    time.sleep = sleep  # type: ignore[assignment]
    try:
        yield
    finally:
        time.sleep = real_sleep
