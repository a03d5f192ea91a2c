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


def _tasks_are_ready() -> bool:
    return trio.lowlevel.current_statistics().tasks_runnable > 0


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
        while True:
            dawdles = self._rng.random() < self._dawdling and _tasks_are_ready()
            if dawdles or self._take_turn():
                await trio.lowlevel.checkpoint()
            else:
                await self._sleep()

    def _take_turn(self) -> bool:
        """Go on in strides until a task is ready. Return whether more is due soon."""
        entries, now, end = self._entries, self.now(), -math.inf
        while entries and (when := entries[0][0]) <= now + _BRIEF:
            if when > end:
                if end > -math.inf and _tasks_are_ready():
                    return True
                end = max(when, now) + self._stride
            while when > now:  # twice if the sum was rounded down
                self._clock.jump(when - now)
                now = self.now()
            heapq.heappop(entries)[2]()
        return False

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
