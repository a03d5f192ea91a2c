"""A run as the loop's body sees it: one line of steps, whatever attempts lie behind them."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, Generic, SupportsFloat, TypeVar

import trio

from .. import Restart, ValueMesh
from .._errors import logger
from .._shape import Region
from ._attempt import Attempt, Plan
from ._calls import Trainers
from ._errors import whole_number
from ._keeper import Keeper
from ._logs import Logs
from ._messages import Call
from ._metrics import Ledger, Reductions, Step, as_numbers
from ._progress import Progress

T = TypeVar("T")
TrainerT = TypeVar("TrainerT")


class Run(Generic[TrainerT]):
    """A training run, from `open_training`."""

    trainers: TrainerT
    """The trainers, as a mesh. A call sees them as of `step`, and is retried after a recovery."""

    _region: Region

    def __init__(
        self,
        plan: Plan,
        restart: Restart,
        seed: int,
        reductions: Reductions,
        logs: Logs,
        progress: Progress,
    ) -> None:
        self._plan = plan
        self._seed = seed
        self._logs = logs
        self._progress = progress
        self._ledger = Ledger(reductions, self._report)
        self._keeper = Keeper(plan, self._ledger, restart, self._start)
        self._turn = trio.Lock()
        self._calls: list[Call] = []
        self._step = 0
        self._resumed_from: int | None = None
        self._yielded = True
        """Whether the loop has had its chance to yield the current step."""
        self._body_pending = False
        """Whether the body has been given the current step, and has left no mark on it yet."""

    @property
    def step(self) -> int:
        """The number of the step at which the trainers last paused."""
        return self._step

    @property
    def resumed_from(self) -> int:
        """The step of the checkpoint that the run began with, or 0."""
        return self._resumed_from or 0

    @property
    def restarts(self) -> int:
        """How often the trainers have been started again since the run was opened."""
        return self._keeper.restarts

    def steps(self, until: int, *, every: int = 1) -> AsyncIterator[Step]:
        """Train up to step number `until`, and yield each multiple of `every` and the last step.

        The trainers run ahead between yields, and pause while the loop's body runs. If the loop is
        cancelled, they go on until the run is next used and then pause at the nearest step.
        """
        until, every = whole_number("until", until, least=0), whole_number("every", every)
        self._progress.begin(self._step, until)
        return _Steps(self, until, every)

    def log(self, **metrics: SupportsFloat) -> None:
        """Add metrics of the current step, such as an evaluation's, to the run's files."""
        self._check_usable()
        self._logs.write([(self._step, as_numbers(metrics, "log()"))])

    def _report(self, steps: list[Step]) -> None:
        self._logs.write_steps([(step.number, step.metrics) for step in steps])
        self._progress.update(steps[-1], self.restarts)

    def _check_usable(self) -> None:
        if self._keeper.ended.is_set():
            raise trio.ClosedResourceError("the run has ended")

    async def _perform(self, work: Callable[[Attempt], Awaitable[T]]) -> T:
        """Do `work` on trainers that have paused at the current step, one piece at a time."""

        async def when_settled(attempt: Attempt) -> T:
            await attempt.settle(self._step, self._calls)
            self._move_to(attempt.step)
            return await work(attempt)

        async with self._turn:
            return await self._keeper.perform(when_settled)

    async def _start(self, attempt: Attempt) -> None:
        summary = await attempt.start(self._seed)
        self._region = attempt.trainers.region
        if self._resumed_from is None:
            self._resumed_from = self._step = summary.step
            self._seed, self._calls, self._yielded = summary.seed, summary.calls, summary.seen
            self._logs.resume(summary.step)
        self._ledger.enter(summary.rows)

    def _move_to(self, step: int) -> None:
        if step > self._step:
            self._step, self._yielded, self._body_pending = step, False, False

    async def _open(self, cls: type[Any]) -> None:
        async def nothing(attempt: Attempt) -> None:
            pass

        await self._perform(nothing)
        self.trainers = Trainers(self, cls)  # type: ignore[assignment]

    async def _next(self, until: int, every: int) -> Step | None:
        async def go_on(attempt: Attempt) -> Step | None:
            due = self._step == until or (self._step < until and self._step % every == 0)
            if self._yielded or not due:
                if self._step >= until:
                    return None
                await attempt.advance(min(until, (self._step // every + 1) * every), self._calls)
                self._move_to(attempt.step)
            return self._ledger.latest

        self._body_pending = False
        if (step := await self._perform(go_on)) is None:
            self._progress.end()
        else:
            self._yielded = self._body_pending = True
        return step

    async def _call(self, call: Callable[[Any], Awaitable[Any]]) -> Any:
        return await self._perform(lambda attempt: attempt.call_aside(call))

    async def _record(self, name: str, arguments: bytes) -> ValueMesh[Any]:
        recorded = False

        async def record(attempt: Attempt) -> ValueMesh[Any]:
            nonlocal recorded
            if not recorded:
                self._calls.append((self._step, name, arguments))
                recorded, self._body_pending = True, False
            await attempt.settle(self._step, self._calls)
            return await attempt.trainers.run_result.call()

        return await self._perform(record)

    @property
    def _is_broken(self) -> bool:
        attempt = self._keeper.attempt
        return attempt is not None and attempt.error is not None

    async def _save(self, *, interrupted: bool) -> None:
        """Save the current step. A body that was interrupted gets that step again in a rerun."""

        async def save(attempt: Attempt) -> None:
            await attempt.save(seen=self._yielded and not (interrupted and self._body_pending))

        await self._perform(save)

    async def _close(self) -> None:
        if self._is_broken:  # and the body has caught the error
            await self._salvage(trusted=False)
            return
        attempt = self._keeper.attempt
        if self._plan.checkpoints is not None or (attempt and attempt.is_under_way):
            await self._save(interrupted=False)
        await self._keeper.release()

    async def _salvage(self, *, trusted: bool) -> None:
        """When the block ends early, save the current step or else finish saving an earlier one."""
        checkpoints = self._plan.checkpoints
        if checkpoints is None or self._resumed_from is None or self._keeper.ended.is_set():
            return
        with trio.move_on_after(checkpoints.deadline, shield=True) as scope:
            try:
                if trusted and not self._is_broken:
                    await self._save(interrupted=True)
                    logger.warning(
                        "stopped at step %d, saved in %s", self._step, checkpoints.folder
                    )
                elif attempt := self._keeper.attempt:
                    await attempt.finish_write()
            except Exception as error:
                logger.error("could not save before leaving: %s", error)
        if scope.cancelled_caught:
            logger.error("could not save within %g s before leaving", checkpoints.deadline)


class _Steps(AsyncIterator[Step]):
    """Not a generator, so that ``break`` leaves nothing to be finalised."""

    def __init__(self, run: Run[Any], until: int, every: int) -> None:
        self._run = run
        self._until = until
        self._every = every

    async def __anext__(self) -> Step:
        if (step := await self._run._next(self._until, self._every)) is None:
            raise StopAsyncIteration
        return step
