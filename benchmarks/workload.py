"""What a suite is made of: workloads, the rows that they fill, and the meter that times them."""

import enum
import itertools
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Self

import attrs

from .sides import SIDES, Side

WARM_UP_SECONDS, WARM_UP_STEPS = 0.2, 3
TIMED_SECONDS, TIMED_STEPS = 0.4, 5

Step = Callable[[int], Awaitable[None]]
"""One piece of work, which checks its own result. It is given a number that never repeats."""


class Unit(enum.Enum):
    SECONDS = enum.auto()
    PER_SECOND = enum.auto()
    BYTES = enum.auto()
    CORES = enum.auto()
    COUNT = enum.auto()


@attrs.frozen
class Row:
    """One figure. Its target, if any, is to beat the peer `by` a factor or to be `at_most` so."""

    name: str
    title: str
    unit: Unit
    by: float | None = None
    at_most: float | None = None


class Meter:
    """Collects the figures of one run, and skips the work of rows that nobody asked for."""

    def __init__(self, wanted: Iterable[str]) -> None:
        self._wanted = frozenset(wanted)
        self._numbers = itertools.count()
        self.figures: dict[str, float] = {}

    def wants(self, *rows: str) -> bool:
        return not self._wanted.isdisjoint(rows)

    def record(self, row: str, figure: float) -> None:
        if self.wants(row):
            self.figures[row] = figure

    async def latency(self, row: str, step: Step) -> None:
        """Record the median time of a step."""
        if self.wants(row):
            self.record(row, await self._median_seconds(step))

    async def rate(self, row: str, step: Step, messages: int) -> None:
        """Record messages a second, for a step that sends that many."""
        if self.wants(row):
            self.record(row, messages / await self._median_seconds(step))

    async def _median_seconds(self, step: Step) -> float:
        await self._repeat(step, WARM_UP_SECONDS, WARM_UP_STEPS)
        return statistics.median(await self._repeat(step, TIMED_SECONDS, TIMED_STEPS))

    async def _repeat(self, step: Step, seconds: float, at_least: int) -> list[float]:
        times = [time.perf_counter()]
        while len(times) <= at_least or times[-1] - times[0] < seconds:
            await step(next(self._numbers))
            times.append(time.perf_counter())
        return [end - start for start, end in itertools.pairwise(times)]


@attrs.frozen
class Workload:
    """Rows that share a mesh. Each round of each side runs it in a new process."""

    run: Callable[[Side, Meter], Awaitable[None]]
    rows: tuple[Row, ...]
    uses_torch: bool = False
    sides: tuple[str, ...] = SIDES
    rounds: int = 3
    by_default: bool = True

    @property
    def name(self) -> str:
        return self.run.__name__

    def with_rows(self, rows: Iterable[Row]) -> Self:
        return attrs.evolve(self, rows=tuple(rows))


def workload(*rows: Row, **options) -> Callable[..., Workload]:
    """Turn an async function of a side and a meter into the `Workload` that fills `rows`."""
    return lambda run: Workload(run, rows, **options)


def verify(got: object, expected: object) -> None:
    """Refuse a figure for wrong work. Unlike an assert, this survives ``python -O``."""
    if got != expected:
        raise RuntimeError(f"wrong result: expected {expected!r}, got {got!r}")
