"""What the admin view knows of an actor's work. Nothing in the runtime depends on it."""

import collections
import itertools
import struct
import threading
import time
from typing import NamedTuple

# Not Trio's clock, which neither an actor's own thread nor its daemon can read.
clock = time.monotonic
ticks = time.monotonic_ns
TICK = 1e-9

_ROW = struct.Struct("qqq104s")  # since when, the thread, the mesh, the endpoint
SLATE_BYTES = 1024 * _ROW.size


class Activity(NamedTuple):
    thread: int
    mesh: int
    endpoint: str
    seconds: float


class Slate:
    """Memory in which a daemon can read what its proc is running, even if that holds the GIL."""

    def __init__(self, memory: memoryview | None = None) -> None:
        self._memory = memory or memoryview(b"")
        self._free = list(reversed(range(0, len(self._memory), _ROW.size)))
        self._taken: dict[object, list[int]] = {}

    def take_row(self, owner: object, mesh: int, endpoint: str) -> memoryview:
        """Return where to write a start. If no row is left, that is where nobody looks."""
        try:
            start = self._free.pop()
        except IndexError:
            return memoryview(bytearray(8)).cast("q")
        self._taken.setdefault(owner, []).append(start)
        _ROW.pack_into(self._memory, start, 0, threading.get_native_id(), mesh, endpoint.encode())
        return self._memory[start : start + 8].cast("q")

    def release(self, owner: object) -> None:
        for start in self._taken.pop(owner, ()):
            self._memory[start : start + 8] = bytes(8)
            self._free.append(start)


def read_slate(memory: memoryview) -> list[Activity]:
    ever_used = itertools.takewhile(lambda row: row[1], _ROW.iter_unpack(memory))
    return [
        Activity(thread, mesh, name.rstrip(b"\0").decode(errors="ignore"), (ticks() - since) * TICK)
        for since, thread, mesh, name in ever_used
        if since
    ]


class Tally:
    """The messages of one endpoint. Times are in ticks."""

    def __init__(self, since: memoryview) -> None:
        self.since = since
        """Holds the start of the oldest running message, or 0."""
        self.buckets = [0] * 64
        """How many have finished, by the bit length of the time that they took."""
        self.total = self.longest = self.errors = 0
        self.last_error: str | None = None
        self._overlapping = collections.OrderedDict[object, int]()

    def finish(self, began: int) -> None:
        elapsed = ticks() - began
        self.since[0] = 0
        self.buckets[elapsed.bit_length()] += 1
        self.total += elapsed
        if elapsed > self.longest:
            self.longest = elapsed

    def start_overlapping(self, message: object) -> None:
        self._overlapping[message] = now = ticks()
        if not self.since[0]:
            self.since[0] = now

    def finish_overlapping(self, message: object) -> None:
        self.finish(self._overlapping.pop(message))
        if self._overlapping:
            self.since[0] = next(iter(self._overlapping.values()))

    def starts(self) -> list[int]:
        """Of the messages that are running."""
        return [since for since in self._overlapping.values() or self.since if since]

    def note_error(self, description: str) -> None:
        self.errors += 1
        self.last_error = description


class Meter:
    """Written where the actor lives. Readers elsewhere copy the dict first."""

    def __init__(self, slate: Slate, mesh: int) -> None:
        self.tallies: dict[str, Tally] = {}
        self._slate, self._mesh = slate, mesh

    def add(self, endpoint: str) -> Tally:
        tally = self.tallies[endpoint] = Tally(self._slate.take_row(self, self._mesh, endpoint))
        return tally

    def close(self) -> None:
        self._slate.release(self)
