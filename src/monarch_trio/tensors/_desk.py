"""Where the thread that holds a rank's shards meets the other actors of its proc."""

import threading
from collections.abc import Container, Hashable
from concurrent.futures import Future
from typing import Any, TypeAlias

import trio

from ._faults import Fault

Ticket: TypeAlias = tuple[Hashable, Hashable]
"""The call or pipe that owns a value, and which of its values this is."""

_desks: dict[str, "Desk"] = {}


def _closed() -> Exception:
    return trio.ClosedResourceError("the device mesh was closed before it gave up these shards")


def find_desk(key: str) -> "Desk":
    """The desk in this process of the device mesh that has this key."""
    try:
        return _desks[key]
    except KeyError:
        raise _closed() from None


class Desk:
    """Each ticket stands for one value, which is left once and taken once, in either order."""

    def __init__(self, key: str) -> None:
        self.told: set[int] = set()
        """The serial numbers of the faults that have been raised in other actors."""
        self.is_halted = False
        """Whether the block has been left early, so that the queued ops are to be skipped."""
        self._key = key
        self._slots: dict[Hashable, dict[Hashable, Future[Any]]] = {}
        self._lock = threading.RLock()
        self._is_closed = False
        _desks[key] = self

    def _slot(self, ticket: Ticket) -> Future[Any]:
        owner, name = ticket
        with self._lock:
            if self._is_closed and name not in self._slots.get(owner, ()):
                raise _closed()
            return self._slots.setdefault(owner, {}).setdefault(name, Future())

    def leave(self, ticket: Ticket, value: object) -> None:
        self._slot(ticket).set_result(value)

    async def wait(self, ticket: Ticket) -> None:
        """Return once `take` would not block."""
        there, token = trio.Event(), trio.lowlevel.current_trio_token()
        self._slot(ticket).add_done_callback(lambda _: token.run_sync_soon(there.set))
        await there.wait()

    def take(self, ticket: Ticket) -> Any:
        """Block until the value is there."""
        owner, name = ticket
        value = self._slot(ticket).result()
        with self._lock:
            others = self._slots.get(owner, {})
            others.pop(name, None)
            if not others:
                self.discard(owner)
        return value

    def tell(self, fault: Fault) -> Fault:
        """Note that another actor is about to raise this."""
        self.told.add(fault.serial)
        return fault

    def discard(self, owner: Hashable) -> None:
        with self._lock:
            self._slots.pop(owner, None)
            if self._is_closed and not self._slots:
                _desks.pop(self._key, None)

    def close(self, survivors: Container[Hashable]) -> None:
        """No more will come. What has been left for these owners stays until they take it."""
        with self._lock:
            self._is_closed = True
            for owner, slots in list(self._slots.items()):
                awaited = [slot for slot in slots.values() if not slot.done()]
                for slot in awaited:
                    slot.set_exception(_closed())
                if awaited or owner not in survivors:
                    self.discard(owner)
            self.discard(None)


def halt(key: str) -> None:
    if desk := _desks.get(key):  # unless its rank has failed
        desk.is_halted = True
