"""The receiving ends of a node's ports."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Container
from typing import TYPE_CHECKING, Any

import trio

from .._shape import Point
from .._transport.link import Blob
from .._wire import messages as wire
from .._wire.reports import report_error

if TYPE_CHECKING:
    from .context import Sender
    from .mailbox import Letter, Mailbox
    from .node import Node
    from .switchboard import Handler, Peer


def _broken(cause: wire.Cause) -> trio.BrokenResourceError:
    return trio.BrokenResourceError(f"a sender ended without closing the port: {cause.summary}")


class Inbox:
    def __init__(self, owner: Sender, *, once: bool, senders: int) -> None:
        self.node = owner.node
        self.id = self.node.new_id()
        self.closed = False
        self.finalizer: weakref.finalize[Any, Any] | None = None
        self._owner = owner
        self._once = once
        self._senders = senders
        self._queue: collections.deque[tuple[Peer, wire.Deliver, memoryview | None] | wire.Cause]
        self._queue = collections.deque()
        self._holders: dict[int, str] = {}
        self._finished: set[int] = set()
        self._correspondents: dict[str, Peer] = {}
        self._last_fault: wire.Cause | None = None
        self._accepting = True
        self._receivers = trio.lowlevel.ParkingLot()
        self.node.inboxes.by_id[self.id] = owner.inboxes[self.id] = self

    def on_hold(self, peer: Peer, sender: int) -> None:
        self._correspondents[peer.address] = peer
        if sender not in self._finished:
            self._holders[sender] = peer.address

    def on_deliver(self, peer: Peer, deliver: wire.Deliver, bulk: memoryview | None) -> None:
        self.on_hold(peer, deliver.sender)
        self._queue.append((peer, deliver, bulk))
        self._receivers.unpark()
        if self._once:
            self._shut()

    def on_leave(self, peer: Peer, leave: wire.Leave) -> None:
        self._correspondents[peer.address] = peer
        self._holders.pop(leave.sender, None)
        if leave.closed:
            self._finished.add(leave.sender)
            if len(self._finished) >= self._senders:
                self._shut()
        elif leave.cause is not None:
            self.on_fault(leave.cause)
        self._receivers.unpark_all()

    def on_death(self, addresses: Container[str], cause: wire.Cause) -> None:
        for address in [each for each in self._correspondents if each in addresses]:
            del self._correspondents[address]
        dead = [sender for sender, address in self._holders.items() if address in addresses]
        for sender in dead:
            del self._holders[sender]
        if dead:
            self.on_fault(cause)

    def on_fault(self, cause: wire.Cause) -> None:
        self._last_fault = cause
        self._queue.append(cause)
        self._receivers.unpark_all()

    def _shut(self) -> None:
        if self._accepting:
            self._accepting = False
            del self.node.inboxes.by_id[self.id]
            while self._correspondents:
                self.node.inboxes.turn_away(self._correspondents.popitem()[1], self.id)
        self._receivers.unpark_all()

    def close(self) -> None:
        self.closed = True
        self._shut()
        self._queue.clear()
        self._owner.inboxes.pop(self.id, None)
        if self.finalizer is not None:
            self.finalizer.detach()

    def receive_nowait(self) -> tuple[Point, Any]:
        if self.closed:
            raise trio.ClosedResourceError("the port's receiver is closed, or its owner has ended")
        if not self._queue:
            if not self._accepting:
                raise trio.EndOfChannel
            if self._last_fault is not None and not self._holders:
                raise _broken(self._last_fault)
            raise trio.WouldBlock
        entry = self._queue.popleft()
        if isinstance(entry, wire.Cause):
            raise _broken(entry)
        peer, deliver, bulk = entry
        if deliver.receipt:
            peer.send(wire.Receipt(self.id, deliver.receipt))
        value = self.node.decode(deliver.payload, bulk)
        if deliver.error:
            raise value
        return wire.unpack_point(deliver.point), value

    async def receive(self) -> tuple[Point, Any]:
        await trio.lowlevel.checkpoint()
        self.node.check_usable()
        while True:
            try:
                return self.receive_nowait()
            except trio.WouldBlock:
                pass
            await self._receivers.park()


class Response(Inbox):
    """Behind the port through which an endpoint answers one call, whenever it likes."""

    def __init__(self, owner: Sender, mailbox: Mailbox, letter: Letter, label: str) -> None:
        super().__init__(owner, once=True, senders=1)
        self.forwarded = False
        self._mailbox = mailbox
        self._letter = letter
        self._label = label
        self.node.inboxes.responses[letter] = self

    def respond(self, payload: bytes, blob: Blob | None) -> None:
        self._answer(wire.Reply(self._letter.call.id, payload), blob)

    def cancel(self) -> None:
        """The port stays open, since its holder has done nothing wrong."""
        self._mailbox.answer(self._letter, wire.Dropped(self._letter.call.id))

    def on_deliver(self, peer: Peer, deliver: wire.Deliver, bulk: memoryview | None) -> None:
        self.on_hold(peer, deliver.sender)
        if deliver.error:
            self.fail(self.node.decode(deliver.payload, bulk))
        else:
            blobs = self.node.platform.blobs
            blob = None if bulk is None else blobs.allocate(len(bulk), [(0, bulk)])
            self.respond(deliver.payload, blob)

    def on_leave(self, peer: Peer, leave: wire.Leave) -> None:
        super().on_leave(peer, leave)
        if leave.closed:
            self._give_up("its response port was closed")

    def on_fault(self, cause: wire.Cause) -> None:
        self._give_up(f"a holder of its response port ended ({cause.summary})")

    def on_port_dropped(self) -> None:
        if not self.forwarded:
            self._give_up("it dropped its response port")

    def _give_up(self, why: str) -> None:
        self.fail(trio.BrokenResourceError(f"{self._label}() will never answer: {why}"))

    def fail(self, error: BaseException) -> None:
        self._answer(wire.Raised(self._letter.call.id, report_error(error)), None)

    def _answer(self, answer: wire.Answer, blob: Blob | None) -> None:
        self._mailbox.answer(self._letter, answer, blob)
        self._letter.call.chain.clear()  # its callers no longer wait for what the endpoint does
        self.close()

    def close(self) -> None:
        self.node.inboxes.responses.pop(self._letter, None)
        super().close()


class Inboxes:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.by_id: dict[int, Inbox] = {}
        self.responses: dict[Letter, Response] = {}
        self._closed = node.new_cause("stopped", "it was closed")

    def handlers(self) -> dict[type, Handler]:
        return dict.fromkeys((wire.Hold, wire.Deliver, wire.Leave), self._on_message)

    def _on_message(
        self, peer: Peer, message: wire.Hold | wire.Deliver | wire.Leave, bulk: memoryview | None
    ) -> None:
        if (inbox := self.by_id.get(message.port)) is None:
            self.turn_away(peer, message.port)
        elif isinstance(message, wire.Deliver):
            inbox.on_deliver(peer, message, bulk)
        elif isinstance(message, wire.Hold):
            inbox.on_hold(peer, message.sender)
        else:
            inbox.on_leave(peer, message)

    def turn_away(self, peer: Peer, port: int) -> None:
        peer.send(wire.Gone(port, self._closed))

    def cancel_response(self, letter: Letter) -> None:
        if (response := self.responses.get(letter)) is not None:
            response.cancel()

    def on_sender_ended(self, sender: Sender, cause: wire.Cause) -> None:
        for outlet in sender.outlets.values():
            outlet.leave(cause)
        for inbox in list(sender.inboxes.values()):
            inbox.close()

    def on_death(self, addresses: Container[str], cause: wire.Cause) -> None:
        for inbox in list(self.by_id.values()):
            inbox.on_death(addresses, cause)

    def close_all(self) -> None:
        for inbox in list(self._node.root._sender.inboxes.values()):
            inbox.close()
