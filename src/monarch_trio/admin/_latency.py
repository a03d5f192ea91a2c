"""Turns an endpoint's buckets, each twice as wide as the last, into figures."""

import bisect
import itertools
import math

from .._runtime.meter import TICK, Tally
from ._model import EndpointStatistics

# Each is a series in Prometheus for every rank, so only these: from 66 us to 18 min, by fours.
_PUBLISHED_BUCKETS = range(16, 41, 2)


def summarize(name: str, tally: Tally) -> EndpointStatistics:
    up_to = list(itertools.accumulate(tally.buckets))
    return EndpointStatistics(
        name,
        calls=up_to[-1],
        errors=tally.errors,
        total_seconds=tally.total * TICK,
        median_seconds=_quantile(0.5, up_to, tally.longest) * TICK,
        p99_seconds=_quantile(0.99, up_to, tally.longest) * TICK,
        longest_seconds=tally.longest * TICK,
        histogram=[(round(2**bits * TICK, 9), up_to[bits]) for bits in _PUBLISHED_BUCKETS],
        last_error=tally.last_error,
    )


def _quantile(fraction: float, up_to: list[int], longest: int) -> float:
    """Estimate it as if the calls in a bucket were evenly spread."""
    place = math.ceil(fraction * up_to[-1])
    if not (bits := bisect.bisect_left(up_to, place)):
        return 0
    low, high = 1 << (bits - 1), min(1 << bits, longest)
    return low + (high - low) * (place - up_to[bits - 1]) / (up_to[bits] - up_to[bits - 1])
