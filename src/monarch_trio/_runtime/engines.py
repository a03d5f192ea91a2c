"""The two ways to run an actor's messages: on the proc's loop, or on a thread of its own."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import outcome
import trio

from .._nurseries import is_cancellation, is_unwinding
from .._wire.messages import Dropped
from .context import Context, current
from .interface import Method
from .mailbox import Letter
from .meter import Tally, ticks

if TYPE_CHECKING:
    from .cell import Cell

T = TypeVar("T")

# A queue of quick messages is worked off in stretches, since yielding costs as much as they do.
_STRETCH_MESSAGES = 64
_STRETCH_SECONDS = 0.001


class Engine:
    def __init__(self, cell: Cell) -> None:
        self._cell = cell
        self.exclusive: Context | None = None
        """The message that must finish before the next one starts."""

    async def serve(self) -> None:
        """Handle messages until the cell is stopping and its queue is empty."""
        raise NotImplementedError

    def wake(self) -> None:
        raise NotImplementedError

    def cancel(self) -> None:
        raise NotImplementedError

    async def settle(self) -> bool:
        """Wait for the work at hand, and return whether there is none left."""
        raise NotImplementedError

    async def run(self, function: Callable[..., T], *args: object) -> T:
        """Call a plain function where the actor lives. Once started, it is not cancelled."""
        return function(*args)

    def owns_this_thread(self) -> bool:
        return False

    def call_on_loop(self, function: Callable[..., T], args: tuple[object, ...]) -> T:
        raise NotImplementedError

    def run_on_loop(
        self, context: Context, async_fn: Callable[..., Awaitable[T]], args: tuple[object, ...]
    ) -> T:
        raise RuntimeError(
            "context().run is for the thread of an actor whose endpoints are all `def`; "
            "on the Trio loop, use `await`"
        )

    def close(self) -> None:
        del self._cell


class LoopEngine(Engine):
    def __init__(self, cell: Cell) -> None:
        super().__init__(cell)
        self._running: dict[Letter, None] = {}
        self._sleeper: trio.lowlevel.Task | None = None
        self._settling = trio.lowlevel.ParkingLot()

    def wake(self) -> None:
        if self._sleeper is not None:
            task, self._sleeper = self._sleeper, None
            trio.lowlevel.reschedule(task)

    def cancel(self) -> None:
        for letter in self._running:
            letter.cancel()

    async def settle(self) -> bool:
        if self._cell.queue or self._running:
            await self._settling.park()
            return False
        return True

    async def serve(self) -> None:
        cell, task = self._cell, trio.lowlevel.current_task()
        now = trio.lowlevel.current_clock().current_time
        stretch, stretch_ends = 0, now() + _STRETCH_SECONDS
        async with trio.open_nursery() as concurrent:
            while cell.queue or not cell.stopping:
                if (letter := cell.mailbox.take(cell.queue)) is None:
                    if not cell.stopping:
                        await self._sleep(task)
                        stretch, stretch_ends = 0, now() + _STRETCH_SECONDS
                    continue
                if method := cell.methods.get(name := letter.call.endpoint):
                    tally = cell.meter.tallies.get(name) or cell.meter.add(name)
                    self._running[letter] = None
                    if method.concurrent:
                        await concurrent.start(self._handle_concurrently, letter, method, tally)
                    else:
                        self.exclusive = Context(cell.sender, letter.call, task)
                        tally.since[0] = began = ticks()
                        await self._handle(letter, method, self.exclusive)
                        tally.finish(began)
                        self.exclusive = None
                del letter
                stretch += 1
                if cell.queue and (stretch > _STRETCH_MESSAGES or now() > stretch_ends):
                    # Twice, so that cancellations that have arrived are read before we go on.
                    await trio.lowlevel.checkpoint()
                    await trio.lowlevel.checkpoint()
                    stretch, stretch_ends = 0, now() + _STRETCH_SECONDS
        self._settling.unpark_all()

    def _sleep(self, task: trio.lowlevel.Task) -> Any:
        self._note_progress()
        self._sleeper = task
        return trio.lowlevel.wait_task_rescheduled(self._abort_sleep)  # noqa: ASYNC105

    def _abort_sleep(self, _: object) -> trio.lowlevel.Abort:
        self._sleeper = None
        return trio.lowlevel.Abort.SUCCEEDED

    def _note_progress(self) -> None:
        if not self._running:
            self._cell.show_idle()
            if self._settling:
                self._settling.unpark_all()

    async def _handle_concurrently(
        self, letter: Letter, method: Method, tally: Tally, task_status: trio.TaskStatus[None]
    ) -> None:
        # This task goes on into the body before the next message can start.
        task_status.started()
        context = Context(self._cell.sender, letter.call, trio.lowlevel.current_task())
        tally.start_overlapping(letter)
        await self._handle(letter, method, context)
        tally.finish_overlapping(letter)
        self._note_progress()

    async def _handle(self, letter: Letter, method: Method, context: Context) -> None:
        cell = self._cell
        current.set(context)
        cell.show_busy()
        scope = letter.scope = trio.CancelScope()
        if letter.cancelled:
            scope.cancel()
        try:
            with scope:
                body = cell.prepare(letter, method)
                cell.on_result(letter, method, await body() if method.is_async else body())
            if scope.cancelled_caught:
                cell.mailbox.answer(letter, Dropped(letter.call.id))
        except BaseException as error:
            if is_unwinding(error):
                raise
            cell.on_error(letter, method, error)
        finally:
            del self._running[letter]


class ThreadEngine(Engine):
    """The thread drains the queue and answers by itself, which spares two trips to the loop."""

    def __init__(self, cell: Cell) -> None:
        super().__init__(cell)
        self._worker = cell.node.platform.start_worker(cell.sender.label)
        self._variables = contextvars.Context()
        self._idle = Context(cell.sender)
        self._variables.run(current.set, self._idle)
        self._serving = False
        self._stop_requested = trio.Event()
        self._excursion: trio.CancelScope | None = None
        self._job = functools.partial(self._variables.run, self._handle_next)

    def wake(self) -> None:
        if self._cell.stopping:
            self._stop_requested.set()
        elif self._serving:
            self._worker.submit(self._job)

    def cancel(self) -> None:
        if self._excursion is not None and not self._cell.cleaning_up:
            self._excursion.cancel()

    async def settle(self) -> bool:
        queue = self._cell.queue
        await self.run(bool)
        return not queue

    async def serve(self) -> None:
        self._serving = True
        for _ in range(len(self._cell.queue)):
            self._worker.submit(self._job)
        await self._stop_requested.wait()
        await self.run(bool)

    def _handle_next(self) -> None:
        cell = self._cell
        letter = cell.mailbox.take(cell.queue)
        if letter is None or (method := cell.methods.get(name := letter.call.endpoint)) is None:
            return
        self.exclusive = Context(cell.sender, letter.call)
        current.set(self.exclusive)
        cell.show_busy()
        tally = cell.meter.tallies.get(name) or cell.meter.add(name)
        tally.since[0] = began = ticks()
        try:
            body = cell.prepare(letter, method)
            cell.on_result(letter, method, body())
        except BaseException as error:
            if not is_cancellation(error):  # from context().run, in an abandoned actor
                cell.on_error(letter, method, error)
        tally.finish(began)
        self.exclusive = None
        current.set(self._idle)
        cell.show_idle()

    async def run(self, function: Callable[..., T], *args: object) -> T:
        done = trio.Event()
        results: list[outcome.Outcome[T]] = []

        def job() -> None:
            results.append(outcome.capture(self._variables.run, function, *args))
            self._worker.post(done.set)

        self._worker.submit(job)
        # A thread cannot be interrupted. The daemon bounds this wait when it has to be bounded.
        with trio.CancelScope(shield=True):
            await done.wait()
        return results.pop().unwrap()

    def owns_this_thread(self) -> bool:
        return self._worker.is_current()

    def call_on_loop(self, function: Callable[..., T], args: tuple[object, ...]) -> T:
        results: list[outcome.Outcome[T]] = []
        variables = contextvars.copy_context()

        def callback() -> None:
            results.append(outcome.capture(variables.run, function, *args))
            self._worker.unpark()

        self._worker.post(callback)
        self._worker.park()
        return results.pop().unwrap()

    def run_on_loop(
        self, context: Context, async_fn: Callable[..., Awaitable[T]], args: tuple[object, ...]
    ) -> T:
        if not self.owns_this_thread():
            return super().run_on_loop(context, async_fn, args)
        results: list[outcome.Outcome[T]] = []
        cell = self._cell

        async def excursion() -> None:
            context._task = trio.lowlevel.current_task()
            with trio.CancelScope() as self._excursion:
                if cell.exit_error is not None and not cell.cleaning_up:
                    self._excursion.cancel()
                results.append(await outcome.acapture(async_fn, *args))
            self._excursion = None
            self._worker.unpark()

        start = functools.partial(contextvars.copy_context().run, cell.node.start_task, excursion)
        self._worker.post(start)
        self._worker.park()
        return results.pop().unwrap()

    def close(self) -> None:
        self._worker.close()
        del self._job
        super().close()
