"""Starting, stopping and restarting a proc mesh."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from .._shape import Extent
from .._supervision import Policy
from .._transport.link import Blob
from .._wire import messages as wire
from .context import current_node
from .node import Node
from .ownership import Owned, Phase
from .requests import Request


async def run_bootstrap(bootstrap: Callable[[], Any] | None) -> None:
    """Runs in each new proc. Its actors wait for this."""
    if bootstrap is not None and hasattr(result := bootstrap(), "__await__"):
        await result
    current_node().mailboxes.bootstrapped.set()


class OwnedProcs(Owned):
    kind = "proc"

    def __init__(
        self,
        node: Node,
        extent: Extent,
        orders: Mapping[str, wire.SpawnProcs],
        bootstrap: tuple[bytes, Blob | None],
        base: Owned | None,
        policy: Policy | None,
    ) -> None:
        """``orders`` has the message for each host, less its request id."""
        order = next(iter(orders.values()))
        self._placement = order.placement
        addresses = map(self._placement.address, range(extent.nelements))
        super().__init__(node, self._placement.id, order.name, extent, addresses, base, policy)
        self._orders = orders
        self._bootstrap = bootstrap

    async def _start(self) -> None:
        launching, bootstrap = self._launch(list(self.ranks))
        await self.require(bootstrap, "the bootstrap")
        await launching.wait_for_all()

    def _launch(self, addresses: Sequence[str]) -> tuple[Request, Request]:
        hosts = wire.by_host(addresses)
        launching = self.node.ask_each(
            {host: functools.partial(self._order, host, procs) for host, procs in hosts.items()}
        )
        # The daemons keep this for the procs. One that cannot start is reported as dead.
        payload, blob = self._bootstrap
        invoke = functools.partial(wire.Invoke, payload=payload)
        return launching, self.node.ask(addresses, invoke, blob)

    def _order(self, host: str, addresses: Sequence[str], request_id: int) -> wire.SpawnProcs:
        order, ranks = self._orders[host], {self.ranks[address] for address in addresses}
        procs = [spec for spec in order.procs if spec.rank in ranks]
        return msgspec.structs.replace(order, id=request_id, procs=procs)

    async def _stop(self) -> None:
        # No proc answers this but by dying.
        request = self.node.ask(
            self.living(), lambda _: wire.StopProc(abandon=False), role=wire.Role.BARRIER
        )
        await self.wait_for(request, "stop its actors and exit")
        await self._abandon()

    async def _abandon(self, *, hold: bool = False) -> None:
        reap = functools.partial(wire.ReapProcs, mesh=self.id, hold=hold)
        await self.node.ask(self._orders, reap, role=wire.Role.BARRIER).wait_for_all()

    def kill(self) -> None:
        if self.phase is not Phase.ENDED:
            self.cancel()
            self.node.ask(self._orders, functools.partial(wire.ReapProcs, mesh=self.id, kill=True))

    def wants_restart(self, reprieve: wire.Reprieve | None) -> bool:
        if self.budget is None:
            return reprieve is wire.Reprieve.TENANT
        return bool(reprieve) and self.budget.spend()

    async def _revive(self, addresses: Sequence[str]) -> None:
        if self.restarts_all_ranks:
            await self._abandon(hold=True)
            # A death travels behind the dead rank's last replies, so it may trail that answer.
            await self.node.ask(self.living(), wire.Flush).wait_for_all()
        self.condemned.difference_update(addresses)
        for address in addresses:
            self.dead.pop(address, None)
        self.node.switchboard.peers(addresses)  # first, so that we hear of the earliest death too
        launching, bootstrap = self._launch(addresses)
        await self.follow_restart(bootstrap, "bootstrap", self._condemn)
        await launching.wait_for_all()

    def _condemn(self, address: str, cause: wire.Cause) -> None:
        # As a death, the error reaches the policies, the supervisors and all who wait for the proc.
        self.node.tell([wire.host_of(address)], wire.Condemn(address, cause))

    def give_up(self, addresses: Sequence[str], cause: wire.Cause) -> None:
        for host, procs in wire.by_host(filter(self.dead.get, addresses)).items():
            self.node.tell([host], wire.Retire(procs))
