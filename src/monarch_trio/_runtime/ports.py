"""Ports: Trio channels whose sending end can travel in messages."""

from __future__ import annotations

import weakref
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast, overload

import trio
from trio.lowlevel import enable_ki_protection

from .._shape import Point
from .._wire.signature import Form
from .context import context
from .handles import adopting_node
from .inbox import Inbox, Response
from .outlet import Outlet

if TYPE_CHECKING:
    from .cell import Cell
    from .interface import Method
    from .mailbox import Letter
    from .node import Node

T = TypeVar("T")


class Port(trio.abc.SendChannel[T]):
    """The sending end of a channel. Get one from `open_port`, or in a message.

    Each actor that has the port is a sender of its own, and closes it for itself alone.
    """

    def __init__(self, node: Node, address: str, port_id: int, form: Form, once: bool) -> None:
        self._node = node
        self._address = address
        self._id = port_id
        self._form = form
        self._once = once
        self._last_outlet: Outlet | None = None
        self._spent = False

    async def send(self, value: T) -> None:
        """Wait for room, then send a snapshot of the value. If cancelled, nothing was sent.

        Raises:
            trio.BrokenResourceError: The receiver is known to be closed or dead.
            trio.ClosedResourceError: This sender has closed the port.
        """
        await self._send(self._node.context()._own().message_rank, value)

    @enable_ki_protection
    async def _send(self, point: Point, value: object) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        if not self._respond(value, False):
            outlet = self._open_outlet()
            if outlet.full or outlet.waiters:
                await outlet.wait_for_room((self._address,))
            self._deliver(self._open_outlet(), point, value, False)
        await trio.lowlevel.cancel_shielded_checkpoint()

    def send_nowait(self, value: T) -> None:
        """Like `send`, but raise `trio.WouldBlock` instead of waiting. Any thread may call it."""
        self._node.on_loop(self._send_nowait, self._node.context()._own().message_rank, value)

    @enable_ki_protection
    def _send_nowait(self, point: Point, value: T) -> None:
        if not self._respond(value, False):
            outlet = self._open_outlet()
            if outlet.full:
                raise trio.WouldBlock(f"the port's receiver is {outlet.limit:,} bytes behind")
            self._deliver(outlet, point, value, False)

    def _reserve(self) -> Outlet:
        """Become a known sender, who will `_relay` results."""
        self._check_usable()
        outlet = self._open_outlet()
        outlet.hold()
        return outlet

    def _relay(self, outlet: Outlet, point: Point, value: object, *, error: bool) -> None:
        """Pass on a result without waiting for room: it takes up memory wherever it waits."""
        if not self._respond(value, error):
            outlet.check_receiver()
            self._deliver(outlet, point, value, error)

    def close(self) -> None:
        """Tell the receiver that this sender is done. Any thread may call it."""
        if not self._node.closed and not self._spent:
            self._node.on_loop(lambda: self._outlet().close())

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()

    def _check_usable(self) -> None:
        self._node.check_usable()
        if self._spent:
            raise trio.ClosedResourceError("this port takes one value, and has been sent one")

    def _respond(self, value: object, error: bool) -> bool:
        """Answer a call of this very node without the detour of a message."""
        self._check_usable()
        inbox = self._node.inboxes.by_id.get(self._id)
        if inbox is None and self._address == self._node.address:
            if self._last_outlet is not None and self._last_outlet.closed:
                self._outlet().check_open()
            raise trio.BrokenResourceError("the port's receiver is gone: it was closed")
        if not isinstance(inbox, Response):
            return False
        if error:  # in a message, it could be overtaken by the dropping of this port
            inbox.fail(cast(BaseException, value))
        else:
            inbox.respond(*self._node.codec.encode_value(self._form, value))
        self._spent = True
        return True

    def _outlet(self) -> Outlet:
        sender, outlet = self._node.context()._sender, self._last_outlet
        if outlet is None or outlet.sender is not sender:
            outlet = self._last_outlet = Outlet.of(sender, self._id, self._address)
        return outlet

    def _open_outlet(self) -> Outlet:
        outlet = self._outlet()
        outlet.check_open()
        return outlet

    def _deliver(self, outlet: Outlet, point: Point, value: object, error: bool) -> None:
        form = _AN_ERROR if error else self._form
        outlet.deliver(point, *self._node.codec.encode_value(form, value), error=error)
        self._spent = self._once

    @classmethod
    def _accepts_(cls, value: object) -> bool:
        return isinstance(value, Port)

    def __reduce__(self) -> tuple[Any, ...]:
        if outlet := self._node.context()._sender.outlets.get(self._id):
            outlet.forwarded = True
        if isinstance(inbox := self._node.inboxes.by_id.get(self._id), Response):
            inbox.forwarded = True
        home = self._node.identity.home
        return _load_port, (home, self._address, self._id, self._form, self._once)

    def __repr__(self) -> str:
        return f"<Port of {getattr(self._form.annotation, '__name__', self._form.annotation)}>"


_AN_ERROR = Form(Any, "an error for a port")


def _load_port(home: str, address: str, port_id: int, form: Form, once: bool) -> Port[Any]:
    node = adopting_node(home, "port")
    port: Port[Any] = Port(node, address, port_id, form, once)
    node.on_loop(lambda: port._outlet().hold())
    return port


class PortReceiver(trio.abc.ReceiveChannel[T]):
    """The receiving end of a port. It stays where it was opened."""

    def __init__(self, inbox: Inbox) -> None:
        self._inbox = inbox
        inbox.finalizer = weakref.finalize(self, inbox.node.soon, inbox.close)

    async def receive(self) -> T:
        """Return the next value. If cancelled, none is lost.

        Raises:
            trio.EndOfChannel: As many senders as were expected have closed the port.
            trio.BrokenResourceError: A sender ended without closing it.
        """
        value: T = (await self._inbox.receive())[1]
        return value

    def receive_nowait(self) -> T:
        """Like `receive`, but raise `trio.WouldBlock` instead of waiting."""
        value: T = self._inbox.node.on_loop(self._inbox.receive_nowait)[1]
        return value

    def ranked(self) -> AsyncIterator[tuple[Point, T]]:
        """Iterate over the values, each with the `current_rank` of its sender."""
        return _Ranked(self)

    def close(self) -> None:
        if not self._inbox.closed:
            self._inbox.node.on_loop(self._inbox.close)

    async def aclose(self) -> None:
        self.close()
        await trio.lowlevel.checkpoint()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError("a PortReceiver stays where it was opened; send its Port instead")


class _Ranked(AsyncIterator[tuple[Point, T]], Generic[T]):
    def __init__(self, receiver: PortReceiver[T]) -> None:
        self._receiver = receiver

    async def __anext__(self) -> tuple[Point, T]:
        try:
            return await self._receiver._inbox.receive()
        except trio.EndOfChannel:
            raise StopAsyncIteration from None


@overload
def open_port(
    value_type: type[T], /, *, once: bool = ..., senders: int = ...
) -> tuple[Port[T], PortReceiver[T]]: ...
@overload
def open_port(
    value_type: Any = ..., /, *, once: bool = ..., senders: int = ...
) -> tuple[Port[Any], PortReceiver[Any]]: ...
def open_port(
    value_type: Any = Any, /, *, once: bool = False, senders: int = 1
) -> tuple[Port[Any], PortReceiver[Any]]:
    """Open a channel for values of one type, which senders check.

    The channel ends after one value if ``once``, and otherwise when ``senders`` different senders
    have closed the port. The receiver ends, at the latest, with the actor or the `HostMesh` block
    that opened it.
    """
    if not isinstance(senders, int) or senders < 1:
        raise ValueError(f"a port needs at least one sender, not {senders!r}")
    owner = context()._sender
    node = owner.node
    inbox = node.on_loop(lambda: Inbox(owner, once=once, senders=senders))
    form = Form(value_type, "a value for a port")
    return Port(node, node.address, inbox.id, form, once), PortReceiver(inbox)


def open_response_port(cell: Cell, letter: Letter, method: Method) -> Port[Any]:
    node, signature = cell.node, method.signature
    response = Response(cell.sender, cell.mailbox, letter, signature.label)
    port: Port[Any] = Port(node, node.address, response.id, signature.result, once=True)
    response.finalizer = weakref.finalize(port, node.soon, response.on_port_dropped)
    return port
