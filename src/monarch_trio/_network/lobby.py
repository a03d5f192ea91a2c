"""Bounds the peers that have connected but not yet proved the key."""

import trio

CAPACITY = 256

# Evicting at once would let a crowd of real diallers push each other out.
_SAFE_SHARE_OF_STAY = 1 / 5


class Lobby:
    """When full, the oldest stranger makes way, so that idle ones cannot lock anybody out."""

    def __init__(self, longest_stay: float) -> None:
        self._longest_stay = longest_stay
        self._entered_at: dict[trio.CancelScope, float] = {}
        self._doorman = trio.lowlevel.ParkingLot()

    async def make_room(self) -> None:
        while len(self._entered_at) >= CAPACITY:
            oldest, entered_at = next(iter(self._entered_at.items()))
            oldest.deadline = entered_at + self._longest_stay * _SAFE_SHARE_OF_STAY
            await self._doorman.park()

    def enter(self) -> trio.CancelScope:
        """Return the scope that ends a new stranger's stay."""
        now = trio.current_time()
        stay = trio.CancelScope(deadline=now + self._longest_stay)
        self._entered_at[stay] = now
        return stay

    def leave(self, stay: trio.CancelScope) -> None:
        del self._entered_at[stay]
        self._doorman.unpark()
