"""A node's one route to each other node, and the news of their deaths."""

import functools
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeAlias

from .._transport.link import Arrival, Blob, Link
from .._wire.messages import (
    Answer,
    Batch,
    Cause,
    Connect,
    Died,
    Lost,
    Message,
    Relay,
    Reply,
    Reprieve,
    Role,
    host_of,
    pack,
    unpack,
)
from .credit import Window
from .platform import Platform

Handler: TypeAlias = Callable[["Peer", Any, Any], object]
"""Takes the sender, the message and its bulk data."""

OnDeath: TypeAlias = Callable[[list["Peer"], Cause, Reprieve], None]


class Peer:
    """One life of another node, or a daemon. Sending is thread-safe."""

    __slots__ = ("_daemon", "_source", "address", "dead", "links", "windows")

    def __init__(self, address: str, source: str, daemon: Link) -> None:
        self.address = address
        self.links: list[Link] = []
        """The first is for sending. A peer on another host has none."""
        self.windows: dict[int, dict[int, Window]] = {}
        """By destination, then by sender."""
        self.dead = False
        self._source = source
        self._daemon = daemon

    def send(
        self, message: Message, blob: Blob | None = None, lane: int = 0, role: Role = Role.PLAIN
    ) -> None:
        if self.links:
            self.links[0].send(pack(message), blob)
        elif not self.dead:
            relay = Relay(self._source, [self.address], pack(message), lane, role)
            self._daemon.send(pack(relay), blob)

    def answer(self, answer: Answer, blob: Blob | None = None) -> None:
        self.send(answer, blob, answer.id, Role.REPLY if type(answer) is Reply else Role.LAST_WORD)


class Audience:
    """Several peers, sorted so that a frame for all of them leaves once for each other host."""

    __slots__ = ("hosts", "links")

    def __init__(self, peers: Iterable[Peer]) -> None:
        self.links: list[Link] = []
        self.hosts: dict[str, list[str]] = {}
        for peer in peers:
            if peer.links:
                self.links.append(peer.links[0])
            else:
                self.hosts.setdefault(host_of(peer.address), []).append(peer.address)


class Switchboard:
    def __init__(
        self,
        address: str,
        daemon_link: Link,
        platform: Platform,
        start_task: Callable[[Callable[[], Awaitable[object]]], None],
        handlers: dict[type, Handler],
        on_death: OnDeath,
    ) -> None:
        self.address = address
        self.host = host_of(address)
        self.daemon = Peer(self.host, address, daemon_link)
        self.daemon.links.append(daemon_link)
        self._daemon_link = daemon_link
        self._platform = platform
        self._start_task = start_task
        self._on_death = on_death
        self._peers = {self.host: self.daemon}
        self._handlers: dict[type, Handler] = {
            **handlers,
            Relay: self._on_relay,
            Batch: self._on_batch,
            Connect: self._on_connect,
            Died: self._on_died,
            Lost: self._on_lost,
        }
        daemon_link.bind(functools.partial(self._receive, self.daemon))

    def peer(self, address: str) -> Peer:
        return self._peers.get(address) or self.peers((address,))[0]

    def peers(self, addresses: Iterable[str]) -> list[Peer]:
        """Get in touch with those that are new. What is sent to them queues until they exist."""
        peers = []
        elsewhere: dict[str, list[str]] = {}
        for address in addresses:
            peer = self._peers.get(address)
            if peer is None:
                peer = Peer(address, self.address, self._daemon_link)
                if (host := host_of(address)) == self.host:
                    self._open_link(peer)
                else:
                    elsewhere.setdefault(host, []).append(address)
                self._peers[address] = peer
            peers.append(peer)
        for targets in elsewhere.values():
            self.daemon.send(Connect(self.address, targets))
        return peers

    def send_to_all(
        self,
        audience: Audience,
        message: Message,
        blob: Blob | None,
        lane: int,
        role: Role,
        request: int,
    ) -> None:
        frame = pack(message)
        for link in audience.links:
            link.send(frame, blob)
        for targets in audience.hosts.values():
            relay = Relay(self.address, targets, frame, lane, role, request)
            self._daemon_link.send(pack(relay), blob)

    def poll(self) -> None:
        """Take in everything that has already reached this process."""
        for link in self._links():
            link.poll()

    async def flush(self) -> None:
        """Wait until all that was sent would outlive this process."""
        for link in self._links():
            await link.flush()

    def close(self) -> None:
        for link in self._links():
            link.close()
        self._peers.clear()
        self._handlers.clear()

    def lose_everyone(self, cause: Cause) -> None:
        self._bury([each for each in self._peers.values() if each.address != self.address], cause)

    def _links(self) -> list[Link]:
        return [link for peer in self._peers.values() for link in peer.links]

    def _open_link(self, peer: Peer) -> None:
        ours, theirs = self._platform.link_pair()
        self._serve(peer, ours)
        if peer.address == self.address:
            self._serve(peer, theirs)
        else:
            self._daemon_link.send(pack(Connect(self.address, [peer.address])), theirs)

    def _serve(self, peer: Peer, link: Link) -> None:
        peer.links.append(link)
        link.bind(functools.partial(self._receive, peer))
        self._start_task(link.serve)

    def _receive(self, peer: Peer, frame: bytes, arrival: Arrival) -> None:
        message = unpack(frame)
        self._handlers[type(message)](peer, message, arrival)

    def _on_relay(self, daemon: Peer, relay: Relay, bulk: memoryview | None) -> None:
        self._receive(self.peer(relay.source), relay.frame, bulk)

    def _on_batch(self, daemon: Peer, batch: Batch, bulk: memoryview | None) -> None:
        for peer, frame in zip(self.peers(batch.sources), batch.frames, strict=True):
            self._receive(peer, frame, bulk)

    def _on_connect(self, daemon: Peer, connect: Connect, link: Link) -> None:
        if connect.source not in self._peers:
            self._peers[connect.source] = Peer(connect.source, self.address, self._daemon_link)
        self._serve(self._peers[connect.source], link)

    def _on_died(self, daemon: Peer, died: Died, _: None) -> None:
        if (peer := self._peers.get(died.source)) is None:
            return
        for link in peer.links:
            link.poll()
        # A link that is still open crossed this news, and the daemon keeps it for a successor.
        peer.links.sort(key=lambda link: link.closed)
        if died.reprieve and peer.links and not peer.links[0].closed:
            self._on_death([peer], died.cause, died.reprieve)
        else:
            self._bury([peer], died.cause, died.reprieve)

    def _on_lost(self, daemon: Peer, lost: Lost, _: None) -> None:
        peers = [peer for peer in self._peers.values() if host_of(peer.address) == lost.host]
        self._bury(peers, lost.cause)

    def _bury(self, peers: list[Peer], cause: Cause, reprieve: Reprieve = Reprieve.NONE) -> None:
        for peer in peers:
            peer.dead = True
            del self._peers[peer.address]
            for link in peer.links:
                link.close()
        self._on_death(peers, cause, reprieve)
