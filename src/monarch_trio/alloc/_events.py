"""The story of an alloc's procs, as the owner of their mesh hears it."""

from collections.abc import AsyncIterator, Iterable, Sequence
from typing import Any, Literal, TypeAlias

import attrs
import trio

from .._errors import ActorError
from .._runtime.owned_procs import OwnedProcs
from .._runtime.requests import Request
from .._shape import Point
from .._wire.messages import Cause

_Kind: TypeAlias = Literal["created", "running", "stopped", "failed"]


@attrs.frozen
class ProcEvent:
    """A change in the life of one proc."""

    kind: _Kind
    """``failed`` means that it could not be started. One that ran is ``stopped``, even by force."""

    point: Point
    """Its place in the proc mesh."""

    host: str
    """The name of its machine."""

    reason: str | None = None
    """Why it stopped or failed."""

    exit_code: int | None = None
    """Its status, if it exited unasked."""

    signal: int | None = None
    """The number of the signal that killed it, if one did."""


class Journal:
    def __init__(self) -> None:
        self._events: list[ProcEvent] = []
        self._is_closed = False
        self._readers = trio.lowlevel.ParkingLot()

    def add(self, event: ProcEvent) -> None:
        self._events.append(event)
        self._readers.unpark_all()

    def close(self) -> None:
        self._is_closed = True
        self._readers.unpark_all()

    async def wait_for(self, index: int) -> ProcEvent:
        await trio.lowlevel.checkpoint()
        while index >= len(self._events):
            if self._is_closed:
                raise StopAsyncIteration
            await self._readers.park()
        return self._events[index]


@attrs.define
class Reader(AsyncIterator[ProcEvent]):
    """Unlike a generator, this needs no closing, and outlives a cancelled wait."""

    _journal: Journal
    _told: int = 0

    async def __anext__(self) -> ProcEvent:
        event = await self._journal.wait_for(self._told)
        self._told += 1
        return event


class JournalledProcs(OwnedProcs):
    def __init__(self, journal: Journal, host_names: Sequence[str], *facts: Any) -> None:
        super().__init__(*facts)
        self._journal = journal
        self._host_names = host_names
        self._living: dict[int, _Kind] = {}

    def _record(self, kind: _Kind, ranks: Iterable[int], **details: Any) -> None:
        for rank in ranks:
            host = self._host_names[rank // self._placement.per_host]
            self._journal.add(ProcEvent(kind, self.extent.point(rank), host, **details))
            if kind in ("created", "running"):
                self._living[rank] = kind
            else:
                del self._living[rank]

    def _alive(self, addresses: Iterable[str]) -> list[int]:
        return [rank for rank in map(self.ranks.__getitem__, addresses) if rank in self._living]

    def _launch(self, addresses: Sequence[str]) -> tuple[Request, Request]:
        self._record("created", map(self.ranks.__getitem__, addresses))
        return super()._launch(addresses)

    async def _start(self) -> None:
        try:
            await super()._start()
        except ActorError as error:
            self._record("failed", {error.point.rank} & self._living.keys(), reason=error.headline)
            raise
        self._note_running(self.ranks)

    async def _revive(self, addresses: Sequence[str]) -> None:
        await super()._revive(addresses)
        self._note_running(addresses)

    def _note_running(self, addresses: Iterable[str]) -> None:
        new = [rank for rank in self._alive(addresses) if self._living[rank] == "created"]
        self._record("running", new)

    def _condemn(self, address: str, cause: Cause) -> None:
        self.on_death([address], cause)
        super()._condemn(address, cause)

    def on_death(self, addresses: Sequence[str], cause: Cause) -> None:
        details = {"reason": cause.summary, "exit_code": cause.exit_code, "signal": cause.signal}
        for rank in self._alive(addresses):
            failed = self._living[rank] == "created" and cause.kind != "stopped"
            self._record("failed" if failed else "stopped", [rank], **details)

    def _on_end(self) -> None:
        super()._on_end()
        # The news of the last deaths may trail the daemons' word that all are reaped.
        self._record("stopped", list(self._living), reason="its proc was stopped")
        self._journal.close()
