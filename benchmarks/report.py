"""Figures as a Markdown table."""

import os
import platform
import statistics
from collections.abc import Iterable, Sequence

from .sides import MONARCH, OURS
from .workload import Row, Unit, Workload

Samples = dict[tuple[str, str], list[float]]
"""The figure of each round, by row name and side."""

HEADINGS = ("Work", "Ours", "Monarch", "Ratio", "Target", "Holds")


def machine() -> str:
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores, {platform.machine()}, Python {platform.python_version()}"


def catalogue(workloads: Iterable[Workload]) -> str:
    lines = []
    for workload in workloads:
        lines.append(workload.name + ("" if workload.by_default else " (runs only when named)"))
        lines += [f"  {row.name:28}{row.title}" for row in workload.rows]
    return "\n".join(lines)


def table(rows: Iterable[Row], samples: Samples) -> str:
    body = [_cells(row, samples) for row in rows]
    widths = [max(map(len, column)) for column in zip(HEADINGS, *body, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(_line(cells, widths) for cells in [HEADINGS, rule, *body])


def _line(cells: Sequence[str], widths: Sequence[int]) -> str:
    return "| " + " | ".join(map(str.ljust, cells, widths)) + " |"


def _cells(row: Row, samples: Samples) -> list[str]:
    ours, theirs = (_median(samples.get((row.name, side))) for side in (OURS, MONARCH))
    ratio = _advantage(ours, theirs, row.unit)
    target, holds = _verdict(row, ours, ratio)
    return [
        row.title,
        _figure(ours, row.unit),
        _figure(theirs, row.unit),
        "" if ratio is None else f"{ratio:.2f}x",
        target,
        {True: "yes", False: "NO", None: ""}[holds],
    ]


def _median(figures: list[float] | None) -> float | None:
    return statistics.median(figures) if figures else None


def _advantage(ours: float | None, theirs: float | None, unit: Unit) -> float | None:
    """How many times better our figure is."""
    if not ours or not theirs:
        return None
    return ours / theirs if unit is Unit.PER_SECOND else theirs / ours


def _verdict(row: Row, ours: float | None, ratio: float | None) -> tuple[str, bool | None]:
    if row.by is not None:
        return f"{row.by:g}x", None if ratio is None else ratio >= row.by
    if row.at_most is not None:
        target = f"at most {_figure(row.at_most, row.unit)}"
        return target, None if ours is None else ours <= row.at_most
    return "", None


def _figure(value: float | None, unit: Unit) -> str:
    if value is None:
        return ""
    match unit:
        case Unit.SECONDS if value < 1e-3:
            return f"{value * 1e6:.0f} µs"
        case Unit.SECONDS if value < 1:
            return f"{value * 1e3:.3g} ms"
        case Unit.SECONDS:
            return f"{value:.3g} s"
        case Unit.PER_SECOND:
            return f"{value:,.0f} /s"
        case Unit.BYTES:
            return f"{value / 2**20:.1f} MiB"
        case Unit.CORES:
            return f"{value:.1%}"
        case Unit.COUNT:
            return f"{value:g}"
