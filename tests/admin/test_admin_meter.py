import time

import pytest

from monarch_trio._runtime.meter import SLATE_BYTES, Meter, Slate, read_slate
from monarch_trio.admin._latency import summarize


def test_percentiles_are_within_a_factor_of_two():
    tally = Meter(Slate(), 1).add("step")
    assert summarize("step", tally).p99_seconds == 0
    for seconds in [10] * 90 + [300] * 9 + [5000]:
        tally.finish(time.monotonic_ns() - seconds * 10**9)
    figures = summarize("step", tally)
    assert figures.calls == 100
    assert 5 < figures.median_seconds < 20
    assert 150 < figures.p99_seconds < 600
    assert figures.longest_seconds == pytest.approx(5000, abs=5)
    assert [calls for _, calls in figures.histogram[-5:]] == [0, 90, 90, 90, 99]


def test_overlapping_messages_show_the_oldest_that_is_left():
    memory = memoryview(bytearray(SLATE_BYTES))
    tally = Meter(Slate(memory), 7).add("é" * 100)
    for message in "abc":
        tally.start_overlapping(message)
    first, _, third = tally.starts()
    tally.finish_overlapping("b")
    assert tally.since[0] == first
    tally.finish_overlapping("a")
    assert tally.since[0] == third
    assert [(each.mesh, each.endpoint) for each in read_slate(memory)] == [(7, "é" * 52)]
    tally.finish_overlapping("c")
    assert read_slate(memory) == tally.starts() == []


def test_a_full_slate_still_counts_and_rows_are_used_again():
    memory = memoryview(bytearray(SLATE_BYTES))
    slate = Slate(memory)
    crowd = Meter(slate, 1)
    for number in range(1100):
        crowd.add(f"endpoint_{number}").start_overlapping(number)
    assert len(read_slate(memory)) == 1024
    assert all(tally.starts() for tally in crowd.tallies.values())
    crowd.close()
    Meter(slate, 2).add("step").start_overlapping(0)
    assert [each.endpoint for each in read_slate(memory)] == ["step"]
