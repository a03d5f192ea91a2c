"""The caller's side of messages to actors."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import attrs
import trio
from trio.lowlevel import cancel_shielded_checkpoint, checkpoint_if_cancelled, enable_ki_protection

from .._errors import MeshFailure
from .._shape import Extent, Point, Region
from .._wire.messages import Call, Cancel, Cause, Kinship, Placement, Role, pack_region
from .._wire.payload import Resident
from .._wire.signature import Form
from .context import Context, Sender
from .interface import Interface, Method
from .meter import clock
from .outcomes import Subject
from .requests import Request
from .switchboard import Audience

if TYPE_CHECKING:
    from .node import Node

_NO_CHAIN: list[tuple[int, str]] = []
_PLAIN, _GATHER, _STRANGER = Role.PLAIN, Role.GATHER, Kinship.STRANGER


@attrs.define(eq=False)
class MeshRef:
    """What all of one node's handles to one actor mesh share."""

    node: Node
    id: int
    name: str
    owner: str
    placement: Placement
    interface: Interface
    shared: bool = False
    """Whether a handle has travelled, so that other nodes may be sending too."""
    closed: bool = False
    """Only the owner's node knows this."""
    restarting: trio.Event | None = None
    """In the owner's node, set when all ranks are back."""
    gone: dict[str, Cause] = attrs.Factory(dict)
    """The ranks that are known to be lost for good."""
    packed_interface: bytes | None = None
    turn: int = 0


class _Route:
    """How one sender reaches the ranks of a target, until one of them dies or ends."""

    __slots__ = ("account", "audience", "epoch", "sender", "windows")

    def __init__(self, target: Target, sender: Sender) -> None:
        mesh = target.mesh
        self.sender = sender
        self.account = account = sender.account(mesh.id)
        self.epoch = account.epoch
        account.gone = mesh.gone
        if not mesh.gone.keys().isdisjoint(target.ranks):
            raise target.failure()
        peers = mesh.node.switchboard.peers(target.ranks)
        self.windows = {peer.address: sender.window(account, mesh.id, peer) for peer in peers}
        self.audience = Audience(peers)


class Target:
    """Some ranks of an actor mesh."""

    __slots__ = ("_packed_region", "_route", "_together", "mesh", "ranks", "region")

    def __init__(self, mesh: MeshRef, region: Region, only: int | None = None) -> None:
        self.mesh = mesh
        self.region = region
        chosen = range(len(region.ranks)) if only is None else (only,)
        self.ranks = {mesh.placement.address(region.ranks[index]): index for index in chosen}
        self._together = len(self.ranks) > 1
        self._packed_region = pack_region(region)
        self._route: _Route | None = None

    @property
    def extent(self) -> Extent:
        return self.region.extent

    def subject(self, method: Method) -> Subject:
        what = f"{method.signature.label}() of actor mesh {self.mesh.name!r}"
        return Subject(what, "actor", self.mesh.name, self.extent, self.ranks)

    def failure(self) -> MeshFailure:
        gone = self.mesh.gone
        dead = [address for address in self.ranks if address in gone]
        points = [Point(self.ranks[address], self.extent) for address in dead]
        return MeshFailure("actor", self.mesh.name, points, gone[dead[0]])

    def least_busy(self) -> Target:
        """The live rank with the fewest of this sender's calls outstanding. Equals take turns."""
        mesh = self.mesh
        mesh.node.check_usable()
        account = mesh.node.context()._sender.account(mesh.id)

        def load(address: str) -> tuple[bool, bool, int, int]:
            calls = account.windows[address].calls if address in account.windows else 0
            distance = (self.ranks[address] - mesh.turn) % len(self.ranks)
            return address in mesh.gone, address in account.full, calls, distance

        index = self.ranks[min(self.ranks, key=load)]
        mesh.turn = index + 1
        return Target(mesh, self.region, index)

    def _route_for(self, sender: Sender) -> _Route:
        mesh, route = self.mesh, self._route
        if mesh.closed and mesh.id not in sender.lineage:  # its own family may work while it drains
            raise trio.ClosedResourceError(
                f"actor mesh {mesh.name!r} has been stopped, or its block has ended"
            )
        mesh.node.check_usable()
        if route is None or route.sender is not sender or route.epoch != route.account.epoch:
            route = self._route = _Route(self, sender)
        return route

    async def _wait_for_route(self, sender: Sender) -> _Route:
        while self.mesh.restarting is not None:
            await self.mesh.restarting.wait()
        route = self._route_for(sender)
        if sender.lineage[:1] == (self.mesh.id,):
            # It would be waiting for itself to take a message from its queue.
            self._require_room(route, self.ranks.keys() & {self.mesh.node.address})
        await route.account.wait_for_room(self.ranks)
        return self._route_for(sender)

    def _require_room(self, route: _Route, addresses: Iterable[str]) -> None:
        if not route.account.full.isdisjoint(addresses):
            raise trio.WouldBlock(
                f"the queue of actor mesh {self.mesh.name!r} is full: it has not yet started on "
                f"{route.account.limit:,} bytes of this sender's messages"
            )

    def _send(
        self,
        route: _Route,
        context: Context,
        method: Method,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        request_id: int,
        chain: list[tuple[int, str]],
        role: Role,
    ) -> None:
        mesh, sender = self.mesh, route.sender
        try:
            payload, blob = mesh.node.codec.encode_call(method.signature, args, kwargs)
        except Resident as resident:
            label = f"{method.signature.label}()"
            stand_in = resident.value._escort_(self, label, args, kwargs)
            payload, blob = mesh.node.codec.encode_value(Form(Any, label), stand_in)
        wants_receipt = route.account.charge(route.windows.values(), payload, blob)
        call = Call(
            request_id,
            mesh.id,
            mesh.owner,
            method.name,
            payload,
            self._packed_region,
            sender.id if wants_receipt else 0,
            self._together,
            _kinship(context, mesh.id) if mesh.id in sender.lineage else _STRANGER,
            chain,
        )
        lane = sender.id ^ mesh.id
        mesh.node.switchboard.send_to_all(route.audience, call, blob, lane, role, request_id)

    def post(self, method: Method, *args: object) -> None:
        """Cast without waiting for room, on behalf of a message that has been given some."""
        context = self.mesh.node.context()
        route = self._route_for(context._sender)
        self._send(route, context, method, args, {}, 0, _NO_CHAIN, _PLAIN)

    @enable_ki_protection
    def broadcast(self, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        context = self.mesh.node.context()
        route = self._route_for(context._sender)
        self._require_room(route, self.ranks)
        self._send(route, context, method, args, kwargs, 0, _NO_CHAIN, _PLAIN)

    @enable_ki_protection
    async def cast(self, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        await checkpoint_if_cancelled()
        context = self.mesh.node.context()
        route = self._route_for(context._sender)
        if route.account.full or route.account.waiters or self.mesh.restarting is not None:
            route = await self._wait_for_route(context._sender)
        self._send(route, context, method, args, kwargs, 0, _NO_CHAIN, _PLAIN)
        await cancel_shielded_checkpoint()

    @enable_ki_protection
    async def start(
        self,
        method: Method,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        role: Role = _PLAIN,
        *,
        blocking: bool = True,
    ) -> Request:
        """Send a call. The caller must see the request through, or `abandon` it."""
        await checkpoint_if_cancelled()
        node = self.mesh.node
        context = node.context()
        route = self._route_for(context._sender)
        if route.account.full or route.account.waiters or self.mesh.restarting is not None:
            route = await self._wait_for_route(context._sender)
        request_id, chain = node.new_id(), _NO_CHAIN
        if blocking and context._region is not None and _waits_without_deadline(context):
            chain = [*context._chain, (request_id, route.sender.label)]
        self._send(route, context, method, args, kwargs, request_id, chain, role)
        for window in route.windows.values():
            window.calls += 1
        request = node.expect(request_id, route.windows)
        request.purpose = context, self.mesh.id, method.name, clock()
        if chain:
            request.blocker = context
        return request

    @enable_ki_protection
    async def call(
        self, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> list[Any]:
        """Return the results, in rank order."""
        request = await self.start(method, args, kwargs, _GATHER if self._together else _PLAIN)
        node = self.mesh.node
        try:
            await request.wait()
        except BaseException:
            self.abandon(method, request)
            raise
        if request.trouble:
            await self.raise_first_cause(method, request)
        answers: Any = request.answers
        if not self._together:
            _, reply, bulk = answers.pop()
            return [node.decode(reply.payload, bulk)]
        return self.subject(method).values(node, request)

    async def raise_first_cause(self, method: Method, request: Request) -> None:
        # The rest are cancelled, since they may be waiting for the failed rank in a collective.
        self._cancel(request)
        await self.subject(method).settle(self.mesh.node, request)

    def abandon(self, method: Method, request: Request) -> None:
        if request.on_late is None:
            self._cancel(request)
            request.leave(self.subject(method).log_late)

    def _cancel(self, request: Request) -> None:
        if not self.mesh.node.closed:
            self.mesh.node.tell(request.waiting, Cancel(request.id, self.mesh.id), request.id)


def _waits_without_deadline(context: Context) -> bool:
    return context._own() is context and trio.current_effective_deadline() == math.inf


def _kinship(context: Context, mesh_id: int) -> Kinship:
    from_sibling = context._sender.lineage[0] == mesh_id and context._own()._region is not None
    return Kinship.TALLIED if from_sibling else Kinship.FAMILY
