"""One attempt: a set of procs, from their start until the run ends or loses one of them."""

import contextlib
import itertools
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import attrs
import trio

from .. import ActorError, HostMesh, ProcMesh
from .._errors import logger
from ..pool import PoolDeviceMeshProvider
from ..spmd import open_process_group
from ..spmd._group import DeviceType
from ..spmd._rendezvous import PRELOAD
from ._actors import Harness, Monitor, Report
from ._errors import CheckpointError, StepTimeout
from ._fleet import open_host_source
from ._folder import Checkpoints
from ._messages import Call, Order, Summary
from ._metrics import Ledger
from ._pace import find_laggards

T = TypeVar("T")

POLL_SECONDS = 0.2

_TORCH_TIMEOUT = 1800.0
_CLEANUP_SECONDS = 1.0


@attrs.frozen(kw_only=True)
class Plan:
    """What every attempt of a run has in common."""

    hosts: HostMesh | PoolDeviceMeshProvider
    host_patience: float | None
    per_host: Mapping[str, int] | None
    proc_options: Mapping[str, Any]
    device_type: DeviceType | None
    harness: type[Harness]
    arguments: tuple[Any, ...]
    checkpoints: Checkpoints | None
    step_deadline: float


ProcSource = Callable[[], contextlib.AbstractAsyncContextManager[ProcMesh]]
"""Opens the procs of one attempt. Losing any of them raises `MeshFailure` from that block."""


@contextlib.asynccontextmanager
async def open_proc_source(plan: Plan) -> AsyncIterator[ProcSource]:
    options = {"name": "training", **plan.proc_options}
    options["preload"] = [*PRELOAD, f"{__package__}._rank", *(options.get("preload") or ())]

    @contextlib.asynccontextmanager
    async def open_procs() -> AsyncIterator[ProcMesh]:
        async with open_hosts() as hosts, hosts.spawn_procs(plan.per_host, **options) as procs:
            yield procs

    async with open_host_source(plan.hosts, plan.host_patience) as open_hosts:
        yield open_procs


@contextlib.asynccontextmanager
async def open_attempt(
    open_procs: ProcSource, plan: Plan, ledger: Ledger
) -> AsyncIterator["Attempt"]:
    # Our deadline must come first, since torch's would look like an error in the user's step.
    deadline = plan.step_deadline
    timeout = _TORCH_TIMEOUT + deadline if deadline < math.inf else None
    async with (
        open_procs() as procs,
        procs.spawn("monitors", Monitor) as monitors,
        open_process_group(procs, device_type=plan.device_type, timeout=timeout),
        procs.spawn("trainers", plan.harness) as trainers,
    ):
        attempt = Attempt(plan, ledger, procs, monitors, trainers)
        try:
            yield attempt
        except BaseException:
            await attempt.break_off()
            raise


class Attempt:
    def __init__(
        self, plan: Plan, ledger: Ledger, procs: ProcMesh, monitors: Monitor, trainers: Harness
    ) -> None:
        self._plan = plan
        self._ledger = ledger
        self._procs = procs
        self._monitors = monitors
        self.trainers = trainers
        self._serials = itertools.count(1)
        self._unfinished_order: int | None = None
        self._calls_sent = 0
        self._stepping = False
        self._at_rest = True
        self._is_set_aside = False
        self.step = 0
        """Where the ranks stand, unless an order is unfinished."""
        self.error: Exception | None = None
        """What has left the trainers' state half changed, if anything has."""
        self._harmless: ActorError | None = None

    @property
    def is_under_way(self) -> bool:
        return self._unfinished_order is not None

    async def perform(self, work: Callable[["Attempt"], Awaitable[T]]) -> T:
        """Do `work`, and tell the user's errors from those that come of a death."""
        if self.error is not None:
            raise trio.BrokenResourceError("the run has failed") from self.error
        self._at_rest = False
        try:
            result = await work(self)
        except ActorError as error:
            # A death breaks the others' collectives, and their errors may be first to arrive.
            await self._monitors.saves_begun.call()
            if error is self._harmless:
                raise
            self.error = error.exception if isinstance(error.exception, CheckpointError) else error
            if self.error is error:
                raise
            raise self.error.with_traceback(None) from None
        self._at_rest = True
        return result

    async def break_off(self) -> None:
        """Spare trainers the grace period that they might spend in a collective that cannot end."""
        owned = self._procs._owned
        assert owned is not None
        if owned.failure is not None:
            self._procs.kill()
        elif not self._at_rest:
            self.trainers.cancel()
            # Those that are free, as the one that raised is, clean up first.
            with trio.move_on_after(_CLEANUP_SECONDS, shield=True) as scope:
                await self.trainers.stop()
            if scope.cancelled_caught:
                self._procs.kill()

    async def start(self, seed: int) -> Summary:
        """Construct the trainers, and load the latest checkpoint."""
        plan = self._plan
        reports = await self.trainers.run_build.call(plan.arguments, seed, plan.checkpoints)
        for report in reports.values()[0]:
            logger.warning("%s", report)
        with self._watched():
            summary = (await self.trainers.run_restore.call()).values()[0]
        self.step, self._calls_sent = summary.step, len(summary.calls)
        return summary

    @contextlib.contextmanager
    def _watched(self) -> Iterator[None]:
        self._stepping = True
        try:
            yield
        finally:
            self._stepping = False

    async def advance(self, target: int, calls: Sequence[Call]) -> None:
        """Bring the ranks to `target`, making on the way those of `calls` that they have not."""
        serial = self._unfinished_order = next(self._serials)
        news = list(calls[self._calls_sent :])
        order = Order(serial, target, self._ledger.latest.number, self._calls_sent, news)
        self._is_set_aside = False
        with self._watched():
            rows = await self.trainers.run_steps.call(*order)
        self._unfinished_order = None
        self._calls_sent += len(news)
        self.step = max(self.step, target)
        self._ledger.enter(rows.values())

    async def settle(self, step: int, calls: Sequence[Call]) -> None:
        """Have all ranks pause at `step`, or as soon after it as they all can."""
        if self._unfinished_order is not None:
            # No rank knows where the others are. Each stops, and then all go to the furthest.
            stops = await self._monitors.halt.call(self._unfinished_order)
            await self.advance(max(step, *stops.values()), calls)
        elif self.step < step or self._calls_sent < len(calls):
            await self.advance(step, calls)

    async def call_aside(self, call: Callable[[Harness], Awaitable[T]]) -> T:
        """Call the user's endpoints in such a way that the training does not notice."""
        if not self._is_set_aside:
            await self.trainers.run_set_aside.call()
            self._is_set_aside = True
        try:
            return await call(self.trainers)
        except ActorError as error:
            self._harmless = error
            raise

    async def save(self, *, seen: bool) -> None:
        self._is_set_aside = False
        await self.trainers.run_save.call(seen)

    async def finish_write(self) -> None:
        """Wait for the checkpoint that is being written, if every rank has got as far as it."""
        if isinstance(self.error, CheckpointError):
            return
        if len(set((await self._monitors.saves_begun.call()).values())) == 1:
            await self._monitors.finish_write.call()

    @trio.lowlevel.enable_ki_protection
    async def watch(self) -> None:
        """Collect the metrics of ranks that run ahead, until a step outlasts its deadline."""
        while True:
            await trio.sleep(POLL_SECONDS)
            if self._stepping:
                reports = await self._poll()
                self._ledger.enter([report.rows for report in reports])
                if max(report.seconds_in_step for report in reports) > self._plan.step_deadline:
                    raise await self._explain_delay()

    async def _poll(self) -> list[Report]:
        return await self._ask_all(self._monitors.report, self._ledger.latest.number)

    async def _ask_all(self, endpoint: Any, *args: object) -> list[Any]:
        """Call the monitors. One that holds the GIL or has been stopped does not answer."""
        extent = self._procs.extent
        answers: dict[int, Any] = {}
        async with endpoint.stream(*args) as replies:
            # In two halves, so that answers are still read after our own loop has been blocked.
            for _ in range(2):
                with trio.move_on_after(self._plan.step_deadline / 2):
                    async for rank, answer in replies:
                        answers[rank] = answer
        if silent := [extent.point(r) for r in range(extent.nelements) if r not in answers]:
            raise self._timeout(self._ledger.latest.number + 1, silent, "stopped answering", "")
        return [answers[rank] for rank in range(extent.nelements)]

    async def _explain_delay(self) -> StepTimeout:
        ranks = await self._ask_all(self._monitors.whereabouts)
        laggards, why = find_laggards(ranks)
        points = [self._procs.extent.point(rank) for rank in laggards]
        first = ranks[laggards[0]]
        return self._timeout(first.finished + 1, points, why, first.stack)

    def _timeout(self, step: int, points: list[Any], why: str, stack: str) -> StepTimeout:
        return StepTimeout(step, self._plan.step_deadline, points, why, stack)
