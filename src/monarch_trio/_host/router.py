"""Passes frames between one controller's nodes on this host and other hosts, unread."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from .._transport.link import Arrival, Blob, Link
from .._wire import messages as wire
from .._wire.messages import Cause, Relay, Reprieve, Role, host_of, pack, unpack
from .gathers import Gathers
from .lanes import Lanes, Parcel

if TYPE_CHECKING:
    from .host import Host


class Terminal:
    """The place of a node on this host, through all its lives."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.link: Link | None = None
        self.cause: Cause | None = None
        """Why its last life ended."""
        self.expected = True
        """Whether there is a life, or will be one."""
        self.held: list[tuple[bytes, Blob | Link | None]] = []
        self.watchers: dict[str, None] = {}
        """Who must hear of its death."""
        self.callers: set[str] = set()
        """The nodes of other hosts that have heard of its earlier deaths."""

    def deliver(self, data: bytes, attachment: Blob | Link | None = None) -> None:
        if self.link is not None:
            self.link.send(data, attachment)
        elif self.expected:
            self.held.append((data, attachment))

    def drop_held(self) -> None:
        while self.held:
            if close := getattr(self.held.pop()[1], "close", None):
                close()


class Router:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._id = host.id
        self.terminals: dict[str, Terminal] = {}
        self.lanes = Lanes(self._deliver)
        self._gathers = Gathers(lambda batch: host.trunks.send(host_of(batch.target), pack(batch)))
        self._corked: dict[Link, None] | None = None
        self._stopped = host.new_cause("stopped", "its proc was stopped")

    def plug_in(self, terminal: Terminal, link: Link) -> None:
        terminal.link, terminal.cause = link, None
        link.bind(functools.partial(self._from_node, terminal))
        held, terminal.held = terminal.held, []
        for data, attachment in held:
            link.send(data, attachment)

    def hang_up(self) -> None:
        """A controller that is here must learn of the host's loss, not of each death it brings."""
        controller = self.terminals.get(wire.controller_placement(self._host.home).address(0))
        if controller is not None and controller.link is not None:
            controller.link.close()

    def poll(self) -> None:
        for terminal in list(self.terminals.values()):
            if terminal.link is not None:
                terminal.link.poll()

    def send(self, address: str, message: wire.Message, role: Role = Role.PLAIN) -> None:
        """Speak as this daemon to a node anywhere, or to another daemon."""
        if (host := host_of(address)) == self._id:
            self._deliver(address, pack(message), None)
        elif host == address:
            self._host.trunks.send(host, pack(message))
        else:
            self._host.trunks.send(host, pack(Relay(self._id, [address], pack(message), 0, role)))

    def _deliver(self, address: str, data: bytes, blob: Blob | None) -> None:
        if terminal := self.terminals.get(address):
            if self._corked is not None and terminal.link and terminal.link not in self._corked:
                self._corked[terminal.link] = None
                terminal.link.cork()
            terminal.deliver(data, blob)
        elif address == self._id:
            message = unpack(data)
            if isinstance(message, Relay):
                self._host.on_message(message.source, unpack(message.frame), blob)
            else:
                self._host.procs.on_node_death(message.source)

    def _from_node(self, terminal: Terminal, data: bytes, arrival: Arrival) -> None:
        message = unpack(data)
        if type(message) is Relay:
            for target in message.targets:
                terminal.watchers[target] = None
            if not self._gathers.hold(message, arrival is not None):
                assert not arrival or isinstance(arrival, memoryview)
                self._host.trunks.relay(message, data, arrival)  # type: ignore[arg-type]
        elif type(message) is wire.Connect:
            self._connect_from_here(terminal, message, data, arrival)
        else:
            self._host.on_message(terminal.address, message, arrival)

    @contextlib.contextmanager
    def burst(self) -> Iterator[None]:
        """Many frames are coming. Each node gets its share of them in one write."""
        corked: dict[Link, None] = {}
        self._corked = corked
        try:
            yield
        finally:
            self._corked = None
            for link in corked:
                link.uncork()

    def from_host(self, host: str, data: bytes) -> None:
        message = unpack(data)
        if type(message) is Relay:
            self._relay_here(host, message, data)
        elif type(message) is wire.Batch:
            self._deliver(message.target, data, None)
        elif type(message) is wire.Connect:
            for target in message.targets:
                if terminal := self._watch(message.source, target):
                    terminal.callers.add(message.source)
        elif type(message) is wire.Died:
            self._died_elsewhere(message, data)
        else:
            self._host.on_message(host, message, None)

    def _relay_here(self, host: str, relay: Relay, data: bytes) -> None:
        source, targets = relay.source, relay.targets
        if source != host:
            targets = [each for each in targets if self._takes(each, source)]
        if len(targets) > 1:
            if relay.role is Role.GATHER:
                self._gathers.open(relay.request, source, targets)
            relay.targets = []  # or each would have to read the whole list
            data = pack(relay)
        if relay.bulk or self.lanes:
            transfer = self.lanes.expect(host, relay.bulk, targets) if relay.bulk else None
            barrier = relay.role is Role.BARRIER
            parcel = Parcel(source, data, relay.lane, relay.request, transfer, barrier)
            for target in targets:
                self.lanes.submit(target, parcel)
        else:
            for target in targets:
                self._deliver(target, data, None)

    def _takes(self, target: str, source: str) -> bool:
        terminal = self.terminals.get(target)
        return target == self._id if terminal is None else source in terminal.callers

    # Who knows whom

    def _connect_from_here(
        self, terminal: Terminal, connect: wire.Connect, data: bytes, link: Any
    ) -> None:
        host = host_of(connect.targets[0])
        if host != self._id:
            if (cause := self._host.trunks.open(host)) is None:
                self._host.trunks.send(host, data)
            else:
                terminal.deliver(pack(wire.Lost(host, cause)))
        elif (target := self.terminals.get(connect.targets[0])) and target.expected:
            target.watchers[terminal.address] = terminal.watchers[target.address] = None
            target.deliver(data, link)
        else:
            link.close()
            self._watch(terminal.address, connect.targets[0])

    def _watch(self, watcher: str, address: str) -> Terminal | None:
        terminal = self.terminals.get(address)
        if terminal is not None and terminal.expected:
            terminal.watchers[watcher] = None
            return terminal
        if address != self._id:
            cause = (terminal and terminal.cause) or self._stopped
            self._announce(address, [watcher], cause, Reprieve.NONE)
        return None

    def bury(self, terminal: Terminal, cause: Cause, reprieve: Reprieve) -> None:
        if (link := terminal.link) is not None:
            link.poll()
            link.close()
        terminal.link, terminal.cause, terminal.expected = None, cause, bool(reprieve)
        terminal.drop_held()
        self.lanes.forget_target(terminal.address)
        self._gathers.on_death(terminal.address)
        watchers, terminal.watchers = terminal.watchers, {}
        terminal.callers.clear()
        self._forget(terminal.address, watchers)
        self._announce(terminal.address, watchers, cause, reprieve)

    def _announce(
        self, address: str, watchers: Iterable[str], cause: Cause, reprieve: Reprieve
    ) -> None:
        for host, targets in wire.by_host(watchers).items():
            if host == self._id:
                data = pack(wire.Died(address, [], cause, reprieve))
                for target in targets:
                    self._deliver(target, data, None)
            else:
                self._host.trunks.send(host, pack(wire.Died(address, targets, cause, reprieve)))

    def _died_elsewhere(self, died: wire.Died, data: bytes) -> None:
        self._forget(died.source, died.targets)
        for target in died.targets:
            self.lanes.submit(target, Parcel(died.source, data, barrier=True, last=True))

    def _forget(self, address: str, acquaintances: Iterable[str]) -> None:
        for each in acquaintances:
            if terminal := self.terminals.get(each):
                terminal.watchers.pop(address, None)
                terminal.callers.discard(address)

    def on_host_lost(self, host: str, cause: Cause) -> None:
        self.lanes.forget_host(host)
        data = pack(wire.Lost(host, cause))
        for terminal in self.terminals.values():
            for address in [each for each in terminal.watchers if host_of(each) == host]:
                self._forget(address, [terminal.address])
            terminal.deliver(data)
