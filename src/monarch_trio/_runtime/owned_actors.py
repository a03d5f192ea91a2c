"""Starting, stopping and restarting an actor mesh."""

import functools
import itertools
import pickle
from collections.abc import Awaitable, Callable, Sequence

import trio

from .._errors import describe_error, describe_ranks, logger
from .._shape import Region
from .._supervision import Budget, Policy
from .._transport.link import Blob
from .._wire import messages as wire
from .calls import MeshRef
from .outcomes import report_user_error
from .ownership import Owned
from .requests import Request


class OwnedActors(Owned):
    kind = "actor"

    def __init__(
        self,
        mesh: MeshRef,
        region: Region,
        recipe: tuple[bytes, Blob | None],
        base: Owned | None,
        policy: Policy | None,
        *,
        procs_restart: bool,
    ) -> None:
        addresses = map(mesh.placement.address, region.ranks)
        super().__init__(mesh.node, mesh.id, mesh.name, region.extent, addresses, base, policy)
        self._mesh = mesh
        self._region = wire.pack_region(region)
        self._recipe: tuple[bytes, Blob | None] | None = recipe
        self._lineage = mesh.node.context()._sender.lineage
        self._procs_restart = procs_restart
        self.after_restart: Callable[[], Awaitable[object]] | None = None
        """Completes a restart, before the younger actors of the same procs come back."""

    async def _start(self) -> None:
        await self._protect(wanted=bool(self.budget and not self.budget.is_spent)).wait_for_all()
        request = self._spawn(list(self.ranks))
        if self.budget is None and not self._procs_restart:
            self._recipe = None
        await self.require(request, "the constructor")

    def _spawn(self, addresses: Sequence[str]) -> Request:
        assert self._recipe is not None
        payload, blob = self._recipe
        spawn = functools.partial(
            wire.Spawn,
            mesh=self.id,
            name=self.name,
            payload=payload,
            region=self._region,
            threaded=self._mesh.interface.threaded,
            lineage=self._lineage,
            restartable=self.budget is not None,
        )
        return self.node.ask(addresses, spawn, blob)

    def _protect(self, *, wanted: bool) -> Request:
        ranks = (each for each in self.ranks if not (wanted and each in self.written_off))
        hosts = wire.by_host(ranks) if self.budget is not None else {}
        protect = functools.partial(wire.Protect, tenant=self.id, wanted=wanted)
        return self.node.ask_each(
            {host: functools.partial(protect, procs=procs) for host, procs in hosts.items()}
        )

    def _ask_to_stop(self, addresses: Sequence[str], *, abandon: bool, hold: bool) -> Request:
        stop = functools.partial(wire.Stop, mesh=self.id, abandon=abandon, hold=hold)
        if not hold:
            # A successor of a dead proc may be keeping messages for this mesh.
            self.node.tell((each for each, reprieve in self.dead.items() if reprieve), stop(0))
        return self.node.ask(addresses, stop, role=wire.Role.BARRIER)

    async def _stop(self) -> None:
        # Closed at once, or a call of ours could get past some ranks' doors and not others'.
        self._mesh.closed = True
        if self._mesh.shared:
            await self._drain()
        request = self._ask_to_stop(self.living(), abandon=False, hold=False)
        await self.wait_for(request, "finish its messages and clean up")

    async def _drain(self) -> None:
        """Ranks may send each other work, so go round until a round has brought none."""
        previous = None
        while True:
            drain = functools.partial(wire.Drain, mesh=self.id)
            request = self.node.ask(self.living(), drain, role=wire.Role.BARRIER)
            await self.wait_for(request, "finish its messages")
            tallies = {
                address: getattr(each, "payload", b"") for address, each, _ in request.answers
            }
            if tallies == previous:
                return
            previous = tallies

    async def _abandon(self) -> None:
        self._mesh.closed = True
        await self._take_down(self.living(), hold=False)

    async def _take_down(self, addresses: Sequence[str], *, hold: bool) -> None:
        settings = self.node.settings
        request = self._ask_to_stop(addresses, abandon=True, hold=hold)
        with trio.move_on_after(settings.grace):
            await request.wait_for_all()
        if self.node.address in request.waiting:
            await self.wait_for(request, "return, since no thread of this process can be killed")
        elif request.waiting and await self._kill_stragglers(list(request.waiting)):
            with trio.move_on_after(settings.cleanup + settings.grace + 2 * settings.terminate):
                await request.wait_for_all()
        if request.waiting:
            late = describe_ranks(self.points(request.waiting))
            logger.warning("%s will end on %s when other work there lets it", self, late)

    async def _kill_stragglers(self, addresses: Sequence[str]) -> bool:
        """Return whether any is worth waiting for, being killed or cleaning up."""
        grace = self.node.settings.grace
        what = f"an actor of {self.name!r} went on for {grace:g} s after it was abandoned"
        expire = functools.partial(wire.Expire, token=self.id, seconds=0, what=what)
        requests = [
            self.node.ask([wire.host_of(address)], functools.partial(expire, proc=address))
            for address in addresses
            if address != self.node.controller
        ]
        for request in requests:
            await request.wait_for_all()
        answers = (answer for request in requests for _, answer, _ in request.answers)
        return any(isinstance(each, wire.Reply) and pickle.loads(each.payload) for each in answers)

    def wants_restart(self, reprieve: wire.Reprieve | None) -> bool:
        if reprieve is wire.Reprieve.MESH:
            return True
        return reprieve is not wire.Reprieve.NONE and bool(self.budget and self.budget.spend())

    async def _protect_again(self, budget: Budget) -> None:
        with trio.move_on_at(budget.next_at):
            await self.ended.wait()
        if not self.ended.is_set() and not budget.is_spent:
            self._protect(wanted=True)

    async def _revive(self, addresses: Sequence[str]) -> None:
        if self.base is not None and self.base.restarts_all_ranks:
            await self.base.wait_for_restarts(addresses)
        await self._take_down([each for each in addresses if each not in self.dead], hold=True)
        self.condemned.difference_update(addresses)
        for address in addresses:
            self.dead.pop(address, None)
        if self.budget is not None and self.budget.is_spent:
            self._protect(wanted=False)  # no proc is to be started again for this mesh's sake
            self.node.start_task(self._protect_again, self.budget)
        await self._spawn_again(addresses)

    async def _spawn_again(self, addresses: Sequence[str]) -> None:
        # In their first order, since an actor may rely on what an older one did to its proc.
        neighbours = self.base.tenants if self.base else ()
        for older in list(itertools.takewhile(lambda each: each is not self, neighbours)):
            await older.wait_for_restarts(addresses)
        addresses = [each for each in addresses if each not in self.written_off]
        await self.follow_restart(self._spawn(addresses), "constructor", self._report)
        if addresses and self.after_restart is not None:
            self._on_repairs(busy=False)  # so that it can call the actors
            try:
                await self.after_restart()
            except Exception as error:
                report = report_user_error(error)
                summary = f"its restart raised {describe_error(report)}"
                self._report(addresses[0], self.node.new_cause("raised", summary, error=report))

    def _report(self, address: str, cause: wire.Cause) -> None:
        self.node.registry.report({self: [address]}, cause, None)

    def give_up(self, addresses: Sequence[str], cause: wire.Cause) -> None:
        self._mesh.gone.update(dict.fromkeys(addresses, cause))
        if self.budget is not None or any(map(self.dead.get, addresses)):
            self.node.tell(addresses, wire.Stop(0, self.id, abandon=True))

    def _on_repairs(self, *, busy: bool) -> None:
        # A call must not reach the old life of one rank and the new life of another.
        mesh = self._mesh
        if busy and (self.restarts_all_ranks or (self.base and self.base.restarts_all_ranks)):
            if mesh.restarting is None:
                mesh.restarting = trio.Event()
        elif not busy and mesh.restarting is not None:
            mesh.restarting.set()
            mesh.restarting = None

    def _on_end(self) -> None:
        self._mesh.closed = True
        self._recipe = None
        self._protect(wanted=False)
