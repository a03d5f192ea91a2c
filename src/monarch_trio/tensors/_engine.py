"""The controller's side of one `open_device_mesh` block, which all slices of the mesh share."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from .._errors import ActorError
from .._shape import Region
from ._collectives import Members
from ._desk import halt
from ._faults import Fault, Origin, trace_origin
from ._outbox import Outbox, view
from ._replay import Draws

if TYPE_CHECKING:
    from .. import ProcMesh

T = TypeVar("T")


class Engine:
    def __init__(self, key: str, procs: ProcMesh, workers: Any, device: torch.device) -> None:
        self.key = key
        self.procs = procs
        self.device = device
        self.outbox = Outbox(workers)
        self.numbers = itertools.count()
        """Ids for shards, serial numbers for instructions and tickets for the desks."""
        self.draws = Draws()
        self._workers = workers
        self._everyone = range(len(procs))
        self._groups: set[Members] = set()

    def origin(self, what: str) -> Origin:
        return trace_origin(next(self.numbers), what)

    def require_groups(self, groups: Iterable[Members]) -> None:
        wanted = dict.fromkeys(tuple(sorted(members)) for members in groups)
        if missing := [members for members in wanted if members not in self._groups]:
            self.outbox.put((self._everyone, "create_groups", missing))
            self._groups.update(missing)

    async def reach(self, region: Region) -> Any:
        """Return some workers. A call to them now comes after every instruction so far."""
        await self.outbox.drain()
        return view(self._workers, region)

    async def halt(self) -> None:
        """Have the ranks skip what is queued, and wait until none is left in a collective."""
        self.outbox.close()
        await self.procs._invoke("halting a device mesh", halt, self.key)
        await self._workers.device_type.call()

    def tell(self, serials: Iterable[int]) -> None:
        """Note that the user has heard of these faults, on whichever ranks they happened."""
        self.outbox.put_later((self._everyone, "mark_told", list(serials)))

    def unwrap(self, reply: T | Fault) -> T:
        self.outbox.check_open()  # a halted rank answers nothing
        if isinstance(reply, Fault):
            self.tell([reply.serial])
            raise reply.as_error()
        return reply

    async def untold_errors(self, region: Region) -> list[ActorError]:
        """Wait for some ranks. Give one error for each line that has failed unnoticed there."""
        workers = await self.reach(region)
        replies = (await workers.untold_faults.call()).values()
        faults: list[Fault] = [fault for untold, _ in replies for fault in untold]
        told = {serial for _, serials in replies for serial in serials}
        if faults or told:
            self.tell(told.union(fault.serial for fault in faults))
        firsts: dict[object, Fault] = {}
        for fault in sorted(faults, key=lambda fault: fault.serial):
            if fault.serial not in told:
                firsts.setdefault(fault.origin[1:], fault)
        return [fault.as_error() for fault in firsts.values()]
