"""Keeps frames from other hosts in order while the bulk data of some is still on its way."""

from collections.abc import Callable, Hashable, Iterable

import attrs

from .._transport.link import Blob
from .._wire.messages import Batch, host_of, pack, unpack


@attrs.define
class Transfer:
    blob: Blob | None = None
    targets: Iterable[str] = ()


@attrs.define
class Parcel:
    source: str
    data: bytes
    lane: int = 0
    request: int = 0
    transfer: Transfer | None = None
    barrier: bool = False
    """It waits for all that came before it from its source. Without a source: from anyone."""
    last: bool = False
    """All that comes after it from its source waits for it."""


def _with_cancellation(call: Parcel, cancellation: Parcel) -> Parcel:
    """Delivered one after the other, the call would start before its cancellation was read."""
    frames = [unpack(each.data).frame for each in (call, cancellation)]
    return attrs.evolve(call, data=pack(Batch("", [call.source] * 2, frames)), request=0)


class _Queue:
    def __init__(self) -> None:
        self.parcels: list[Parcel] = []
        self._blocked: set[Hashable] = set()
        self._calls: dict[int, int] = {}
        """Where each call is. Only its cancellation has its id for a lane."""

    def blocks(self, parcel: Parcel) -> bool:
        if parcel.barrier:
            return not parcel.source or parcel.source in self._blocked
        return not self._blocked.isdisjoint([(parcel.source, parcel.lane), (parcel.source, None)])

    def add(self, parcel: Parcel) -> None:
        if parcel.request and parcel.request != parcel.lane:
            self._calls[parcel.request] = len(self.parcels)
        elif (index := self._calls.pop(parcel.lane, None)) is not None:
            self.parcels[index] = _with_cancellation(self.parcels[index], parcel)
            return
        self.parcels.append(parcel)
        self._blocked.add(parcel.source)
        self._blocked.add((parcel.source, None if parcel.last else parcel.lane or -1))
        if parcel.request:
            self._blocked.add((parcel.source, parcel.request))


class Lanes:
    def __init__(self, deliver: Callable[[str, bytes, Blob | None], None]) -> None:
        self._deliver = deliver
        self._queues: dict[str, _Queue] = {}
        self._transfers: dict[tuple[str, int], Transfer] = {}

    def __bool__(self) -> bool:
        return bool(self._queues)

    def expect(self, host: str, bulk_id: int, targets: Iterable[str]) -> Transfer:
        if arrived := self._transfers.pop((host, bulk_id), None):
            return arrived
        transfer = self._transfers[host, bulk_id] = Transfer(None, targets)
        return transfer

    def on_bulk(self, host: str, bulk_id: int, blob: Blob) -> None:
        if (transfer := self._transfers.pop((host, bulk_id), None)) is None:
            self._transfers[host, bulk_id] = Transfer(blob)
            return
        transfer.blob = blob
        for target in transfer.targets:
            self._retry(target, lambda _: True)

    def submit(self, target: str, parcel: Parcel) -> None:
        queue, transfer = self._queues.get(target), parcel.transfer
        if (transfer and transfer.blob is None) or (queue and queue.blocks(parcel)):
            self._queues.setdefault(target, _Queue()).add(parcel)
        else:
            self._deliver(target, parcel.data, transfer.blob if transfer else None)

    def forget_target(self, target: str) -> None:
        self._queues.pop(target, None)

    def forget_host(self, host: str) -> None:
        self._transfers = {key: each for key, each in self._transfers.items() if key[0] != host}
        for target in list(self._queues):
            self._retry(target, lambda parcel: host_of(parcel.source) != host)

    def _retry(self, target: str, keep: Callable[[Parcel], bool]) -> None:
        if queue := self._queues.pop(target, None):
            for parcel in filter(keep, queue.parcels):
                self.submit(target, parcel)
