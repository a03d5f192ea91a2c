"""What is to happen when, on the virtual clock."""

import heapq
import itertools
import math
import random
from collections.abc import Callable

import trio
import trio.testing

_BRIEF = 0.002
"""A wait this short passes whether or not tasks are busy, as it would on a real machine."""

_TURNS_AT_A_STANDSTILL, _SECONDS_FOR_THOSE = 1000, 0.1


class Agenda:
    """Calls functions at their times, between the turns of Trio's loop.

    Each seed has a temper: in some the tasks outrun the messages, and in others they lag.
    """

    def __init__(self, clock: trio.testing.MockClock, rng: random.Random) -> None:
        self.now = clock.current_time
        self._clock = clock
        self._rng = rng
        self._stride = rng.choice((0, _BRIEF / 10, _BRIEF / 2, _BRIEF))
        self._dawdling = rng.choice((0, 0, 0, 0.7))
        self._entries: list[tuple[float, int, Callable[[], object]]] = []
        self._next_number = itertools.count().__next__
        self._sleeper = trio.lowlevel.ParkingLot()
        self._wakes_at = -math.inf

    def at(self, when: float, callback: Callable[[], object]) -> None:
        """Callbacks for one time come in order. The thread that has the baton may call this."""
        heapq.heappush(self._entries, (when, self._next_number(), callback))
        if when < self._wakes_at:
            self._wakes_at = -math.inf
            self._sleeper.unpark()

    async def run(self) -> None:
        entries = self._entries
        while True:
            if not self._has_work():
                await self._sleep()
            elif self._rng.random() >= self._dawdling:
                self._run_until(max(entries[0][0], self.now()) + self._stride)
            if self._has_work():
                await trio.lowlevel.checkpoint()

    def _has_work(self) -> bool:
        return bool(self._entries) and self._entries[0][0] <= self.now() + _BRIEF

    def _run_until(self, end: float) -> None:
        entries, clock = self._entries, self._clock
        while entries and entries[0][0] <= end:
            when, _, callback = heapq.heappop(entries)
            while (gap := when - clock.current_time()) > 0:  # twice if a sum was rounded down
                clock.jump(gap)
            callback()

    async def _sleep(self) -> None:
        self._wakes_at = self._entries[0][0] if self._entries else math.inf
        if self._entries:
            with trio.move_on_at(self._wakes_at):
                await self._sleeper.park()
        else:
            await self._sleeper.park()
        self._wakes_at = -math.inf


class Creep(trio.abc.Instrument):
    """Moves a clock that a spinning task would hold still, since it jumps only when all wait."""

    def __init__(self, clock: trio.testing.MockClock) -> None:
        self._clock = clock
        self._turns = 0
        self._last_time = -math.inf

    def before_io_wait(self, timeout: float) -> None:
        self._turns += 1
        if self._turns % _TURNS_AT_A_STANDSTILL == 0:
            if self._clock.current_time() == self._last_time:
                self._clock.jump(_SECONDS_FOR_THOSE)
            self._last_time = self._clock.current_time()
