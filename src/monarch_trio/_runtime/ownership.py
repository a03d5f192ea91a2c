"""The life of a mesh as its owner has it: one task that starts it, mends it and ends it."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar

import trio

from .._errors import MeshFailure, describe_error, describe_ranks, logger
from .._shape import Extent, Point
from .._supervision import Budget, Policy, Restart
from .._wire.messages import Cause, Raised, Reprieve
from .outcomes import Subject, is_death
from .requests import Request

if TYPE_CHECKING:
    from .cell import Cell
    from .node import Node
    from .registry import Inquest


class Phase(enum.IntEnum):
    STARTING = enum.auto()
    RUNNING = enum.auto()
    STOPPING = enum.auto()
    ABANDONED = enum.auto()
    ENDED = enum.auto()


class Owned:
    """A subclass says how its ranks start, stop, are abandoned and come back."""

    kind: ClassVar[str]

    def __init__(
        self,
        node: Node,
        mesh_id: int,
        name: str,
        extent: Extent,
        addresses: Iterable[str],
        base: Owned | None,
        policy: Policy | None = None,
    ) -> None:
        self.node = node
        self.id = mesh_id
        self.name = name
        self.extent = extent
        self.ranks = {address: rank for rank, address in enumerate(addresses)}
        self.base = base
        """The mesh on which this one runs, if this node owns it too. Tenants end first."""
        self.tenants: dict[Owned, None] = {}
        self.phase = Phase.STARTING
        self.policy = policy
        self.budget = Budget(policy) if isinstance(policy, Restart) else None
        self.supervisor: Cell | None = None
        self.variables = contextvars.copy_context()
        self.inquests: dict[Inquest, None] = {}

        self.dead: dict[str, Reprieve] = {}
        """Ranks whose process is gone."""
        self.written_off: set[str] = set()
        """Ranks whose loss has been reported, and which stay lost."""
        self.condemned: set[str] = set()
        """Ranks that are being taken down in order to restart them."""
        self.restarts = collections.Counter[str]()

        self.failure: MeshFailure | None = None
        self.error: BaseException | None = None
        """A start-up error, or a supervisor's own."""
        self.on_failure: Callable[[], object] | None = None
        self.started = trio.Event()
        self.ended = trio.Event()
        self._stop_requested = trio.Event()
        self._patience = trio.CancelScope()
        self._repairs: trio.Nursery | None = None
        self._repair_scopes: dict[trio.CancelScope, frozenset[str]] = {}
        self._repaired = trio.lowlevel.ParkingLot()

    def __str__(self) -> str:
        return f"{self.kind} mesh {self.name!r}"

    # For subclasses

    async def _start(self) -> None:
        raise NotImplementedError

    async def _stop(self) -> None:
        """End the ranks without a deadline. `_abandon` follows if this is cancelled."""
        raise NotImplementedError

    async def _abandon(self) -> None:
        """End the ranks in bounded time."""
        raise NotImplementedError

    async def _revive(self, addresses: Sequence[str]) -> None:
        raise NotImplementedError

    def wants_restart(self, reprieve: Reprieve | None) -> bool:
        """Spend a restart if one is due. ``reprieve`` is None unless a process died."""
        return False

    def give_up(self, addresses: Sequence[str], cause: Cause) -> None:
        """Release the callers who wait for these ranks to come back."""

    def on_death(self, addresses: Sequence[str], cause: Cause) -> None:
        """Called when the processes of ranks have ended, for whatever cause."""

    def _on_repairs(self, *, busy: bool) -> None:
        """Called when restarts begin, and when the last is over."""

    def _on_end(self) -> None:
        pass

    def subject(self, what: str) -> Subject:
        return Subject(f"{what} of {self}", self.kind, self.name, self.extent, self.ranks)

    def living(self) -> list[str]:
        return [address for address in self.ranks if address not in self.dead]

    @contextlib.contextmanager
    def reporting(self, request: Request, doing: str) -> Iterator[None]:
        """While the block waits for a request, log now and then which ranks keep it waiting."""
        scope = trio.CancelScope()
        self.node.start_task(self._report_progress, scope, request, doing)
        try:
            yield
        finally:
            scope.cancel()

    async def _report_progress(self, scope: trio.CancelScope, request: Request, doing: str) -> None:
        with scope:
            while True:
                await trio.sleep(self.node.settings.patience)
                late = [each for each in request.waiting if each in self.ranks]
                who = describe_ranks(self.points(late)) if late else "its hosts"
                logger.warning("%s is still waiting for %s to %s", self, who, doing)

    async def wait_for(self, request: Request, doing: str) -> None:
        """Wait for every answer, whatever it is: failures come by another way."""
        with self.reporting(request, doing):
            await request.wait_for_all()

    async def require(self, request: Request, what: str) -> None:
        """Wait for every rank to succeed, or raise the first cause."""
        with self.reporting(request, f"finish {what}"):
            await self.subject(what).settle(self.node, request)

    async def follow_restart(
        self, request: Request, what: str, on_error: Callable[[str, Cause], None]
    ) -> None:
        """Wait for every answer, and pass on each error as it comes. Deaths come by another way."""
        with self.reporting(request, f"finish its {what}"):
            while request.waiting or request.answers:
                if not request.answers:
                    await request.wait(eager=True)
                address, answer, _ = request.answers.popleft()
                if isinstance(answer, Raised):
                    summary = f"its {what} raised {describe_error(answer.error)}"
                    on_error(address, self.node.new_cause("raised", summary, error=answer.error))

    # The task

    def begin(self) -> None:
        if self.base is not None:
            self.base.check_running()
            self.base.tenants[self] = None
        self.node.registry.owned[self.id] = self
        self.node.start_task(self._live)

    def check_running(self) -> None:
        if self.phase > Phase.STOPPING:
            raise trio.ClosedResourceError(f"{self} has been stopped, or its block has ended")

    async def _live(self) -> None:
        try:
            with self._patience:
                if await self._run():
                    return
            self.cancel()
            await self._end_tenants()
            await self._abandon()
        finally:
            self.phase = Phase.ENDED
            del self.node.registry.owned[self.id]
            if self.base is not None:
                del self.base.tenants[self]
            if self.supervisor is not None:
                del self.supervisor.children[self]
            self._on_repairs(busy=False)
            self._on_end()
            self.started.set()
            self.ended.set()

    async def _run(self) -> bool:
        """Return whether the mesh has come to a normal end."""
        try:
            await self._start()
        except MeshFailure as failure:
            self.fail(failure.with_traceback(None))
            return False
        except Exception as error:
            self.error = error
            return False
        await trio.lowlevel.checkpoint_if_cancelled()
        self.phase = Phase.RUNNING
        self.started.set()
        async with trio.open_nursery() as self._repairs:
            await self._stop_requested.wait()
            await self._end_tenants()
            while self._repair_scopes:
                await self._repaired.park()
            self._repairs = None
        self.phase = max(self.phase, Phase.STOPPING)
        await self._end_tenants()
        await self._stop()
        return True

    async def _end_tenants(self) -> None:
        while self.tenants:
            await next(reversed(self.tenants)).end(abandon=False)

    async def end(self, *, abandon: bool) -> None:
        if abandon:
            self.cancel()
        self._stop_requested.set()
        await self.ended.wait()

    def cancel(self) -> None:
        if self.phase < Phase.ABANDONED:
            self.phase = Phase.ABANDONED
            self._patience.cancel()
            for tenant in self.tenants:
                tenant.cancel()

    # Failure

    def points(self, addresses: Iterable[str]) -> list[Point]:
        return [Point(self.ranks[address], self.extent) for address in addresses]

    def failure_of(self, addresses: Iterable[str], cause: Cause) -> MeshFailure:
        return MeshFailure(self.kind, self.name, self.points(addresses), cause)

    def fail(self, failure: MeshFailure) -> None:
        """Nobody has dealt with a failure: abandon the mesh, and tell its owner."""
        earlier = self.failure
        if earlier is None:
            self.failure = failure
        elif earlier._cause.id != failure._cause.id:
            if is_death(failure) and earlier._cause.kind == "raised":
                self.failure, failure = failure, earlier
            assert self.failure is not None
            self.failure._absorb(failure)
        self.cancel()
        if earlier is None and self.on_failure is not None:
            self.on_failure()

    def adopt(self, mesh: Owned) -> None:
        """Fail when a tenant does."""
        mesh.on_failure = lambda: None if mesh.failure is None else self.fail(mesh.failure)

    @property
    def restarts_all_ranks(self) -> bool:
        return self.budget is not None and self.budget.policy.all_ranks

    def can_restart(self) -> bool:
        return self.phase is Phase.RUNNING and self._repairs is not None

    def restart(self, addresses: Sequence[str]) -> None:
        assert self._repairs is not None
        base = self.base
        if self.restarts_all_ranks or (base and base.restarts_all_ranks and base._repair_scopes):
            addresses = [each for each in self.ranks if each not in self.written_off]
        self.condemned.update(addresses)  # until the repair has taken them down
        for earlier, ranks in self._repair_scopes.items():
            if not ranks.isdisjoint(addresses) and ranks <= self.written_off.union(addresses):
                earlier.cancel()
        scope = trio.CancelScope()
        self._repair_scopes[scope] = frozenset(addresses)
        self._on_repairs(busy=True)
        self.restarts.update(addresses)
        self._repairs.start_soon(self._repair, scope, addresses)

    async def wait_for_restarts(self, addresses: Sequence[str]) -> None:
        while not all(ranks.isdisjoint(addresses) for ranks in self._repair_scopes.values()):
            await self._repaired.park()

    async def _repair(self, scope: trio.CancelScope, addresses: Sequence[str]) -> None:
        try:
            with scope:
                await trio.lowlevel.checkpoint_if_cancelled()
                await self._revive(addresses)
        finally:  # also if this mesh is abandoned, since younger ones may be waiting for it
            del self._repair_scopes[scope]
            self._repaired.unpark_all()
        self._on_repairs(busy=bool(self._repair_scopes))
