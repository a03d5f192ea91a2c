"""Questions that await one answer from each of some nodes."""

import collections
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import trio

from .._wire.messages import Answer, Reply
from .context import Context
from .credit import Window

Answered: TypeAlias = tuple[str, Answer, memoryview | None]
"""Who answered, what, and with which bulk data."""


class Request:
    __slots__ = (
        "_eager",
        "_task",
        "answers",
        "blocker",
        "id",
        "on_late",
        "purpose",
        "trouble",
        "waiting",
    )

    def __init__(self, request_id: int, waiting: Mapping[str, Window | None]) -> None:
        self.id = request_id
        self.waiting = dict(waiting)
        self.answers: collections.deque[Answered] = collections.deque()
        self.trouble = False
        """Whether any answer was not a `Reply`."""
        self.blocker: object = None
        """The context of the message that cannot finish before this does, if there is one."""
        self.purpose: tuple[Context, int, str, float] | None = None
        """For the admin view: who calls which mesh's endpoint, and since when."""
        self.on_late: Callable[[Answered], None] | None = None
        """Takes the answers once nobody waits for them."""
        self._task: trio.lowlevel.Task | None = None
        self._eager = False

    def take(self, address: str, answer: Answer, bulk: memoryview | None) -> None:
        if (window := self.waiting.pop(address)) is not None:
            window.calls -= 1
        if self.on_late is not None:
            self.on_late((address, answer, bulk))
            return
        self.answers.append((address, answer, bulk))
        if type(answer) is not Reply:
            self.trouble = True
        if self._task is not None and (not self.waiting or self.trouble or self._eager):
            task, self._task = self._task, None
            trio.lowlevel.reschedule(task)

    def wait(self, *, eager: bool = False) -> Any:
        """Await all the answers or the first bad one; if eager, await the next one."""
        self._eager = eager
        self._task = trio.lowlevel.current_task()
        return trio.lowlevel.wait_task_rescheduled(self._abort)  # noqa: ASYNC105

    async def wait_for_all(self) -> None:
        while self.waiting:
            await self.wait()

    def _abort(self, _: object) -> trio.lowlevel.Abort:
        self._task = None
        return trio.lowlevel.Abort.SUCCEEDED

    def leave(self, on_late: Callable[[Answered], None]) -> None:
        self.blocker = self.purpose = None
        self.on_late = on_late
        while self.answers:
            on_late(self.answers.popleft())
        if self._task is not None:  # a reader of a stream, outside its block
            task, self._task = self._task, None
            trio.lowlevel.reschedule(task)
