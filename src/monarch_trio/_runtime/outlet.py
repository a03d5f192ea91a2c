"""The sending end of a port, as one sender has it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import trio

from .._shape import Point
from .._transport.link import Blob
from .._wire.messages import Cause, Deliver, Hold, Leave, pack_point
from .credit import Account

if TYPE_CHECKING:
    from .context import Sender


class Outlet(Account):
    def __init__(self, sender: Sender, port: int, address: str) -> None:
        super().__init__(sender.node.settings.window)
        self.sender = sender
        self.closed = False
        self.forwarded = False
        self.owed = 0
        """How many results of `send` are still to come. A close waits behind them."""
        self._has_sent = False
        self._port = port
        self._peer = sender.node.switchboard.peer(address)
        self._lane = sender.id ^ port
        sender.accounts[port] = sender.outlets[port] = self
        sender.window(self, port, self._peer)

    @classmethod
    def of(cls, sender: Sender, port: int, address: str) -> Outlet:
        outlet = sender.accounts.get(port)
        return outlet if isinstance(outlet, Outlet) else cls(sender, port, address)

    def forget(self, address: str, cause: Cause | None) -> None:
        del self.sender.outlets[self._port]
        super().forget(address, cause)

    def check_open(self) -> None:
        if self.closed:
            raise trio.ClosedResourceError("this sender has closed the port")
        self.check_receiver()

    def check_receiver(self) -> None:
        if not self.windows:
            cause = self.gone.get(self._peer.address)
            why = "it has died" if cause is None else cause.summary
            raise trio.BrokenResourceError(f"the port's receiver is gone: {why}")

    def hold(self) -> None:
        self._peer.send(Hold(self._port, self.sender.id), lane=self._lane)

    def deliver(self, point: Point, payload: bytes, blob: Blob | None, *, error: bool) -> None:
        self._has_sent = True
        sender = self.sender.id
        receipt = sender if self.charge(self.windows.values(), payload, blob) else 0
        message = Deliver(self._port, sender, pack_point(point), receipt, payload, error)
        self._peer.send(message, blob, self._lane)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._announce_close()

    def pay(self) -> None:
        self.owed -= 1
        if self.windows:
            self._announce_close()

    def _announce_close(self) -> None:
        if self.closed and not self.owed:
            self._peer.send(Leave(self._port, self.sender.id, closed=True), lane=self._lane)

    def leave(self, cause: Cause) -> None:
        """The sender has ended. That is no fault if it only passed the port on."""
        if self.owed or not self.closed:
            fault = None if self.forwarded and not (self._has_sent or self.owed) else cause
            self._peer.send(Leave(self._port, self.sender.id, False, fault), lane=self._lane)
