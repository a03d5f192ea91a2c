"""Metrics: what each rank reports of a step, and what they come to over all ranks."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs

Row: TypeAlias = tuple[int, dict[str, float]]
"""The number of a step, and one rank's metrics of it."""

Reductions: TypeAlias = Mapping[str, Callable[[list[float]], float]]


@attrs.frozen
class Step:
    """A step that every rank has finished."""

    number: int
    """Counted from 1."""

    metrics: dict[str, float]
    """Each metric, reduced over the ranks that gave it."""

    by_rank: list[dict[str, float]] = attrs.field(repr=False)
    """What each rank's step returned."""


def as_numbers(metrics: Any, source: str) -> dict[str, float]:
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping):
        raise TypeError(
            f"{source} must give a mapping such as {{'loss': loss}}, got {type(metrics).__name__}"
        )
    numbers = {}
    for name, value in metrics.items():
        if not isinstance(name, str) or name == "step":
            raise TypeError(f"{source} gave a metric named {name!r}: use any str but 'step'")
        try:
            numbers[name] = float(value.item() if hasattr(value, "item") else value.__float__())
        except (AttributeError, TypeError, ValueError, RuntimeError):
            problem = f"{source} gave the metric {name!r} as {value!r:.80}, which is not one number"
            raise TypeError(problem) from None
    return numbers


def _mean(values: list[float]) -> float:
    return sum(values) / len(values)  # statistics.fmean refuses inf beside -inf


class Ledger:
    """Turns the ranks' rows into steps, each once however often it is taken or reported."""

    def __init__(self, reductions: Reductions, on_steps: Callable[[list[Step]], None]) -> None:
        self._reductions = reductions
        self._on_steps = on_steps
        self.latest = Step(0, {}, [])

    def enter(self, rows_by_rank: Sequence[Sequence[Row]]) -> None:
        given: defaultdict[int, list[dict[str, float]]] = defaultdict(list)
        for rows in rows_by_rank:
            for number, metrics in rows:
                if number > self.latest.number:
                    given[number].append(metrics)
        steps = [
            Step(number, self._reduce(by_rank), by_rank)
            for number, by_rank in given.items()
            if len(by_rank) == len(rows_by_rank)
        ]
        if steps:
            self.latest = steps[-1]
            self._on_steps(steps)

    def _reduce(self, by_rank: list[dict[str, float]]) -> dict[str, float]:
        columns: defaultdict[str, list[float]] = defaultdict(list)
        for metrics in by_rank:
            for name, value in metrics.items():
                columns[name].append(value)
        reduce = self._reductions.get
        return {name: float(reduce(name, _mean)(values)) for name, values in columns.items()}
