"""The runtime of one process, controller or proc. Its parts find each other here."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import attrs
import trio

from .._nurseries import is_unwinding
from .._settings import Settings
from .._shape import Point
from .._transport.link import Blob, Link
from .._wire import messages as wire
from .._wire.payload import Codec, decode
from .._wire.signature import Form
from .context import ActorInstance, Context, Sender, current
from .credit import Window
from .inbox import Inboxes
from .mailboxes import Mailboxes
from .outcomes import report_user_error
from .platform import Platform
from .registry import Registry
from .requests import Request
from .switchboard import Audience, Handler, Peer, Switchboard

if TYPE_CHECKING:
    from .calls import MeshRef

T = TypeVar("T")

_ANY_RESULT = Form(Any, "the result")


@attrs.frozen
class Identity:
    """Which node this is, and what the procs that it spawns inherit."""

    placement: wire.Placement
    name: str
    point: Point
    host: wire.HostInfo
    home: str
    python: str | None = None
    logs: wire.Logs = "stream"
    restartable: bool = False
    restarted: bool = False
    origin: wire.Origin | None = None


class Node:
    def __init__(
        self,
        identity: Identity,
        settings: Settings,
        platform: Platform,
        daemon_link: Link,
        nursery: trio.Nursery,
        handlers: Mapping[type, Handler],
    ) -> None:
        self.identity = identity
        self.rank = identity.point.rank
        self.address = identity.placement.address(self.rank)
        self.controller = wire.controller_placement(identity.home).address(0)
        self.settings = settings
        self.platform = platform
        self.closed = False
        self.codec = Codec(platform.blobs.allocate, settings.max_message)
        self.new_id: Callable[[], int] = itertools.count(platform.random_id() + 2).__next__
        self.requests: dict[int, Request] = {}
        self.meshes: weakref.WeakValueDictionary[int, MeshRef] = weakref.WeakValueDictionary()
        self.root = Context(Sender(self, ActorInstance(identity.name, identity.point)))
        self.mailboxes = Mailboxes(self)
        self.inboxes = Inboxes(self)
        self.registry = Registry(self)
        self.extensions: dict[object, Any] = {}
        """State that higher layers keep for each node, under keys of their own."""
        self._nursery = nursery
        self._thread = threading.get_ident()
        self._token = trio.lowlevel.current_trio_token()
        all_handlers: dict[type, Handler] = {
            **dict.fromkeys(wire.Answer.__args__, self._on_answer),
            wire.Receipt: self._on_receipt,
            wire.Gone: self._on_gone,
            wire.Flush: self._on_flush,
            wire.Invoke: functools.partial(self.start_task, self._on_invoke),
            **self.mailboxes.handlers(),
            **self.inboxes.handlers(),
            **self.registry.handlers(),
            **handlers,
        }
        self.switchboard = Switchboard(
            self.address, daemon_link, platform, self.start_task, all_handlers, self._on_death
        )
        self.start_task(platform.blobs.run)

    def close(self) -> None:
        self.closed = True
        self.inboxes.close_all()
        self.root._sender.belongings.clear()
        self.switchboard.close()

    def origin(self) -> wire.Origin:
        """What the procs that this node spawns inherit from the controller."""
        assert self.identity.origin is not None
        return self.identity.origin

    def new_cause(
        self, kind: Literal["stopped", "raised", "lost"], summary: str, **details: Any
    ) -> wire.Cause:
        return wire.Cause(self.new_id(), kind, summary, **details)

    # Tasks and threads

    def start_task(self, async_fn: Callable[..., Awaitable[object]], *args: object) -> None:
        self._nursery.start_soon(_protected, async_fn, args, name=async_fn)

    def on_loop_thread(self) -> bool:
        return threading.get_ident() == self._thread

    def on_loop(self, function: Callable[..., T], *args: object) -> T:
        """Call a function on the Trio thread, from whichever thread this is."""
        if threading.get_ident() == self._thread:
            return function(*args)
        cell = self.context()._sender.cell
        if cell is not None and cell.engine.owns_this_thread():
            return cell.engine.call_on_loop(function, args)
        return trio.from_thread.run_sync(function, *args, trio_token=self._token)

    def soon(self, function: Callable[[], object]) -> None:
        """Call a function on the loop later. This is safe in a finalizer."""
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(lambda: self.closed or function())

    def context(self) -> Context:
        """The context in which the calling code uses a handle that belongs to this node."""
        found = current.get(self.root)
        return found if found._sender.node is self else self.root

    def check_usable(self) -> None:
        if self.closed:
            raise trio.ClosedResourceError("the HostMesh block that this belongs to has ended")
        if threading.get_ident() != self._thread:
            raise RuntimeError(
                "this belongs to the Trio loop of another thread; "
                "from an actor's own thread, use context().run"
            )

    def decode(self, payload: bytes, bulk: memoryview | None) -> Any:
        """Rebuild a value, binding the handles in it to this node."""
        found = current.get(None)
        token = None if found and found._sender.node is self else current.set(self.root)
        try:
            return decode(payload, bulk)
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"{error} on host {self.identity.host.name}: install it there, "
                "or copy it with hosts.sync_workspace()",
                name=error.name,
            ) from None
        finally:
            if token is not None:
                current.reset(token)

    # Requests

    def expect(self, request_id: int, windows: Mapping[str, Window | None]) -> Request:
        request = Request(request_id, windows)
        if windows:
            self.requests[request_id] = request
        return request

    def ask(
        self,
        addresses: Iterable[str],
        make: Callable[[int], wire.Message],
        blob: Blob | None = None,
        *,
        role: wire.Role = wire.Role.PLAIN,
    ) -> Request:
        """Send ``make(request id)`` to each address. This needs no credit."""
        request = self.expect(self.new_id(), dict.fromkeys(addresses))
        self._tell(request.waiting, make(request.id), blob, role, request.id)
        self._refuse_if_orphaned(request)
        return request

    def ask_each(self, makers: Mapping[str, Callable[[int], wire.Message]]) -> Request:
        """Like `ask`, with a message of its own for each address."""
        request = self.expect(self.new_id(), dict.fromkeys(makers))
        for address, make in makers.items():
            self._tell((address,), make(request.id), None, wire.Role.PLAIN, request.id)
        self._refuse_if_orphaned(request)
        return request

    def tell(self, addresses: Iterable[str], message: wire.Message, lane: int = 0) -> None:
        self._tell(addresses, message, None, wire.Role.PLAIN, lane)

    def _tell(
        self,
        addresses: Iterable[str],
        message: wire.Message,
        blob: Blob | None,
        role: wire.Role,
        lane: int,
    ) -> None:
        if self.switchboard.daemon.dead:
            addresses = [address for address in addresses if address == self.address]
        audience = Audience(self.switchboard.peers(addresses))
        self.switchboard.send_to_all(audience, message, blob, lane, role, lane)

    def _refuse_if_orphaned(self, request: Request) -> None:
        if self.switchboard.daemon.dead:
            refusal = wire.Refused(request.id, self.new_cause("lost", "the local daemon is gone"))
            for address in [each for each in request.waiting if each != self.address]:
                self._settle(request, address, refusal, None)

    def _on_answer(self, peer: Peer, answer: wire.Answer, bulk: memoryview | None) -> None:
        request = self.requests.get(answer.id)
        if request is not None and peer.address in request.waiting:
            self._settle(request, peer.address, answer, bulk)

    def _settle(
        self, request: Request, address: str, answer: wire.Answer, bulk: memoryview | None
    ) -> None:
        request.take(address, answer, bulk)
        if not request.waiting:
            del self.requests[request.id]

    # Other messages

    def _on_receipt(self, peer: Peer, receipt: wire.Receipt, _: None) -> None:
        if window := peer.windows.get(receipt.destination, {}).get(receipt.sender):
            window.on_receipt()

    def _on_gone(self, peer: Peer, gone: wire.Gone, _: None) -> None:
        for window in peer.windows.pop(gone.destination, {}).values():
            window.close(gone.cause)

    def _on_flush(self, peer: Peer, flush: wire.Flush, _: None) -> None:
        peer.send(wire.Reply(flush.id), role=wire.Role.BARRIER)

    async def _on_invoke(self, peer: Peer, invoke: wire.Invoke, bulk: memoryview | None) -> None:
        current.set(self.root)
        try:
            function, args = self.decode(invoke.payload, bulk)
            result = function(*args)
            if inspect.isawaitable(result):
                result = await result
            payload, blob = self.codec.encode_value(_ANY_RESULT, result)
        except BaseException as error:
            if is_unwinding(error):
                raise
            if isinstance(error, SystemExit):
                self.platform.exit(error)
            peer.answer(wire.Raised(invoke.id, report_user_error(error)))
        else:
            peer.answer(wire.Reply(invoke.id, payload), blob)

    def _on_death(self, peers: list[Peer], cause: wire.Cause, reprieve: wire.Reprieve) -> None:
        addresses = dict.fromkeys(peer.address for peer in peers)
        # Owners come first, so that callers inside a failed block see Cancelled.
        self.registry.on_death(addresses, cause, reprieve)
        for request in list(self.requests.values()):
            for address in sorted(addresses.keys() & request.waiting.keys()):
                self._settle(request, address, wire.Refused(request.id, cause), None)
        for peer in peers:
            while peer.windows:
                for window in peer.windows.popitem()[1].values():
                    window.close(None if reprieve else cause)
        self.inboxes.on_death(addresses, cause)
        self.mailboxes.on_death(addresses)


@trio.lowlevel.enable_ki_protection
async def _protected(async_fn: Callable[..., Awaitable[object]], args: tuple[object, ...]) -> None:
    # Ctrl-C goes to the user's main task instead, which unwinds its blocks in good order.
    await async_fn(*args)
