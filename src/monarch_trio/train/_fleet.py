"""The hosts of a run. One that is lost is sought again, and left out if it stays away."""

import contextlib
import functools
import math
from collections.abc import AsyncIterator, Callable

import trio

from .. import HostMesh, MeshFailure
from .._errors import logger
from .._nurseries import open_hidden_nursery
from .._runtime.blocks import own_in_block
from .._runtime.ownership import Owned
from .._runtime.registry import bases_of
from .._shape import Extent, Region
from ..pool import PoolDeviceMeshProvider

RETRY_SECONDS = 1.0


class _Cover(Owned):
    """A tenant of a host mesh that answers for lost hosts, so that the mesh's block goes on.

    A handler on the run's procs would not do, since a host may be lost between two attempts.
    The other tenants of a lost host, those procs among them, still fail.
    """

    kind = "host"

    def __init__(self, hosts: HostMesh) -> None:
        node = hosts._node
        super().__init__(node, node.new_id(), "training", hosts.extent, (), hosts._base())
        self.policy = self._deal_with

    async def _deal_with(self, failure: MeshFailure) -> bool:
        """Every host is reached through the controller's own daemon, which cannot be replaced."""
        return not any(self.node.identity.home in base.dead for base in bases_of(self))

    async def _start(self) -> None:
        pass

    _stop = _abandon = _start


class Fleet:
    def __init__(self, hosts: HostMesh, patience: float, cover: _Cover) -> None:
        self._given = hosts
        self._patience = patience
        self._cover = cover
        self._in_use = list(range(len(hosts)))

    def _host(self, rank: int) -> HostMesh:
        return self._given.flatten("hosts").slice(hosts=rank)

    def _id(self, rank: int) -> str:
        return self._host(rank)._only_host().id

    def _lost(self) -> list[int]:
        whole = self._cover.base
        return [rank for rank in self._in_use if whole and self._id(rank) in whole.dead]

    async def muster(self) -> HostMesh:
        """Return the hosts for the next attempt."""
        with trio.move_on_after(self._patience):
            async with open_hidden_nursery() as nursery:
                for rank in self._lost():
                    nursery.start_soon(self._seek, rank)
        if lost := self._lost():
            self._leave_out(lost)
        self._cover_hosts()
        given = self._given
        if len(self._in_use) == len(given):
            return given
        labels = given.extent.labels if len(given.extent) == 1 else ["hosts"]
        ranks = tuple(given.region.ranks[rank] for rank in self._in_use)
        return given._with_region(Region(Extent(labels, [len(ranks)]), ranks))

    def _cover_hosts(self) -> None:
        self._cover.ranks = {self._id(rank): rank for rank in self._in_use}

    @trio.lowlevel.enable_ki_protection
    async def _seek(self, rank: int) -> None:
        while True:
            with contextlib.suppress(ConnectionError):
                await self._host(rank).reattach()
            if rank not in self._lost():
                self._cover_hosts()  # it has a new id
                return
            await trio.sleep(RETRY_SECONDS)

    def _leave_out(self, lost: list[int]) -> None:
        extent = self._given.extent
        names = "; ".join(f"{self._host(rank).name} ({extent.point(rank)})" for rank in lost)
        problem = f"{names} did not come back within the host_patience of {self._patience:g} s"
        if lost == self._in_use:
            raise ConnectionError(f"no host is left: {problem}")
        logger.warning("%s, so the run goes on with fewer ranks", problem)
        self._in_use = [rank for rank in self._in_use if rank not in lost]


@contextlib.asynccontextmanager
async def open_host_source(
    hosts: HostMesh | PoolDeviceMeshProvider, patience: float | None
) -> AsyncIterator[Callable[[], contextlib.AbstractAsyncContextManager[HostMesh]]]:
    """Give a function that opens the hosts of one attempt."""
    if isinstance(hosts, PoolDeviceMeshProvider):
        async with hosts.system._join_controller():  # once, and not for each attempt
            yield functools.partial(hosts.new_hosts, patience)
        return

    @contextlib.asynccontextmanager
    async def open_hosts() -> AsyncIterator[HostMesh]:
        yield await fleet.muster()

    cover = _Cover(hosts)
    async with own_in_block(cover):
        fleet = Fleet(hosts, math.inf if patience is None else patience, cover)
        yield open_hosts
