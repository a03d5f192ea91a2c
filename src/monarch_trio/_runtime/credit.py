"""Flow control: how much one sender may have queued at one actor or port.

The sender does all the counting. Now and then it marks a message, and the receiver returns a
receipt when it takes that one from its queue, which pays for all up to there.
"""

import collections
from collections.abc import Collection

import trio

from .._transport.link import Blob
from .._wire.messages import Cause

_COST_OF_A_MESSAGE = 256  # about what its objects take up in the receiver's queue
_RECEIPTS_PER_WINDOW = 4


class Window:
    """One sender's credit with one rank."""

    __slots__ = ("_account", "_marked", "address", "calls", "unmarked")

    def __init__(self, account: "Account", address: str) -> None:
        self.address = address
        self.calls = 0
        """How many calls await their answers."""
        self.unmarked = 0
        self._marked: collections.deque[int] = collections.deque()
        self._account = account

    def mark(self) -> None:
        self._marked.append(self.unmarked)
        self.unmarked = 0
        if sum(self._marked) >= self._account.limit:
            self._account.full.add(self.address)

    def on_receipt(self) -> None:
        if self._marked:  # a receipt can be for a window that a restart has replaced
            self._marked.popleft()
        if sum(self._marked) < self._account.limit:
            self._account.make_room(self.address)

    def close(self, cause: Cause | None) -> None:
        """Without a cause, the rank may come back, and then gets a new window."""
        self._account.forget(self.address, cause)


class Account:
    """One sender's windows at the ranks of one destination, and its tasks that wait for room."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.windows: dict[str, Window] = {}
        self.gone: dict[str, Cause] = {}
        self.full: set[str] = set()
        self.epoch = 0
        """Changes whenever a window closes."""
        self.waiters: dict[trio.lowlevel.ParkingLot, Collection[str]] = {}
        self._woken: trio.lowlevel.ParkingLot | None = None

    def charge(self, windows: Collection[Window], payload: bytes, blob: Blob | None) -> bool:
        """Count a message, and return whether it must ask for a receipt."""
        cost = len(payload) + _COST_OF_A_MESSAGE
        if blob is not None:
            cost += blob.size
        threshold = self.limit // _RECEIPTS_PER_WINDOW
        due = False
        for window in windows:
            window.unmarked += cost
            if window.unmarked >= threshold:
                due = True
        if due:
            for window in windows:
                window.mark()
        return due

    def has_room(self, addresses: Collection[str]) -> bool:
        return not self.full or self.full.isdisjoint(addresses)

    async def wait_for_room(self, addresses: Collection[str]) -> None:
        """Tasks that wait for the same ranks go on in the order in which they came."""
        if self._woken is None and self.has_room(addresses):
            return
        lot = trio.lowlevel.ParkingLot()
        self.waiters[lot] = addresses
        try:
            await lot.park()
            while not self.has_room(addresses):
                self._pass_turn(lot)
                await lot.park()
        finally:
            del self.waiters[lot]
            self._pass_turn(lot)

    def forget(self, address: str, cause: Cause | None) -> None:
        if cause is not None:
            self.gone.setdefault(address, cause)
        del self.windows[address]
        self.epoch += 1
        self.make_room(address)

    def make_room(self, address: str) -> None:
        self.full.discard(address)
        self._pass_turn(None)

    def _pass_turn(self, holder: trio.lowlevel.ParkingLot | None) -> None:
        if self._woken is holder:
            ready = (lot for lot, addresses in self.waiters.items() if self.has_room(addresses))
            self._woken = next(ready, None)
            if self._woken is not None:
                self._woken.unpark()
