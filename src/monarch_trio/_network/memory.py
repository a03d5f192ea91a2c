"""A simulated network of named machines, with faults. One seed gives one behaviour.

An address's host is the name of a machine. There is no TLS, so certificates are not looked at.
"""

import errno
import itertools
import math
import random
from collections import deque

import attrs
import trio

from .address import Address
from .errors import Broken, NobodyListens
from .keys import Key
from .memory_wire import CallAt, MemoryConnection, Pipe, Route, call_from_a_task
from .seam import Connection, Listener

_FIRST_FREE_PORT = 49152


class MemoryInternet:
    """The machines and what lies between them. Each fragment is delayed by up to ``jitter``."""

    def __init__(
        self, rng: random.Random, *, jitter: float = 0.001, call_at: CallAt = call_from_a_task
    ) -> None:
        self._rng = rng
        self._jitter = jitter
        self._call_at = call_at
        self._machines: dict[str, Machine] = {}
        self._routes: dict[tuple[str, str], Route] = {}
        self._partitions: dict[frozenset[str], trio.Event] = {}

    def machine(self, name: str) -> "Machine":
        """Return the `Network` of a machine, which starts (afresh, after a crash) if need be."""
        if name not in self._machines or self._machines[name].crashed:
            self._machines[name] = Machine(self, name)
        return self._machines[name]

    def open_connections(self) -> int:
        """Count the ends that running machines have not closed."""
        return sum(len(each.peers) for each in self._machines.values() if not each.crashed)

    def drop(self, a: str, b: str, *, silently: bool = False) -> None:
        """Cut the connections that exist between two machines. New ones can be made."""
        for here, there in ((a, b), (b, a)):
            for connection, peer in self._machines[here].peers.items():
                if peer == there:
                    connection.cut(silently=silently)

    def partition(self, a: str, b: str) -> None:
        """Silence the connections between two machines for good. New ones wait for `repair`."""
        self._partitions.setdefault(frozenset((a, b)), trio.Event())
        self.drop(a, b, silently=True)

    def repair(self, a: str, b: str) -> None:
        if (pair := frozenset((a, b))) in self._partitions:
            self._partitions.pop(pair).set()

    def hold(self, source: str, target: str) -> None:
        """Keep back all that goes in one direction, losing nothing, until `release`."""
        self._route(source, target).held = True

    def release(self, source: str, target: str) -> None:
        self._route(source, target).release()

    def slow(self, a: str, b: str, *, latency: float = 0.0, bandwidth: float = math.inf) -> None:
        """Set the one-way delay, and each connection's bytes a second. The defaults undo it."""
        for route in (self._route(a, b), self._route(b, a)):
            route.latency, route.bandwidth = latency, bandwidth

    def crash(self, name: str, *, silently: bool = True) -> None:
        """Cut a machine off for good: silently as by a power cut, or with resets as by a kill."""
        machine = self._machines[name]
        machine.crashed = True
        machine.answers = not silently
        for connection in machine.peers:
            connection.cut(silently=silently)

    def _route(self, source: str, target: str) -> Route:
        if (source, target) not in self._routes:
            self._routes[source, target] = Route(self._rng, self._jitter, self._call_at)
        return self._routes[source, target]

    async def _connect(self, source: "Machine", address: Address) -> Connection:
        if address.host == "127.0.0.1":
            address = attrs.evolve(address, host=source.name)
        if address.host not in self._machines:
            raise Broken(f"the name {address.host!r} does not resolve")
        there, back = self._route(source.name, address.host), self._route(address.host, source.name)
        await trio.sleep(there.delay() + back.delay())
        for route in (there, back):
            while route.held:
                await route.wait_for_release(trio.lowlevel.ParkingLot())
        while (pair := frozenset((source.name, address.host))) in self._partitions:
            await self._partitions[pair].wait()
        target = self._machines[address.host]
        if source.crashed or not target.answers:
            await trio.sleep_forever()
        if target.crashed or address.port not in target.listeners:
            raise NobodyListens
        up, down = Pipe(there), Pipe(back)
        target.listeners[address.port].offer(target.plug_in(down, up, source.name))
        return source.plug_in(up, down, target.name)


class Machine:
    """The network as one machine sees it, from its start until it crashes."""

    def __init__(self, internet: MemoryInternet, name: str) -> None:
        self._internet = internet
        self.name = name
        self.crashed = False
        self.answers = True
        self.listeners: dict[int, _Listener] = {}
        self.peers: dict[MemoryConnection, str] = {}

    async def connect(self, address: Address, key: Key, ca: str | None) -> Connection:
        return await self._internet._connect(self, address)

    async def listen(self, address: Address, key: Key) -> Listener:
        await trio.lowlevel.checkpoint()
        free = (port for port in itertools.count(_FIRST_FREE_PORT) if port not in self.listeners)
        port = address.port or next(free)
        if port in self.listeners:
            raise OSError(errno.EADDRINUSE, f"cannot listen on {address}: Address already in use")
        self.listeners[port] = _Listener(self, attrs.evolve(address, port=port))
        return self.listeners[port]

    def random_bytes(self, size: int) -> bytes:
        return self._internet._rng.randbytes(size)

    def plug_in(self, outgoing: Pipe, incoming: Pipe, peer: str) -> MemoryConnection:
        connection = MemoryConnection(outgoing, incoming, lambda end: self.peers.pop(end, None))
        self.peers[connection] = peer
        return connection


class _Listener:
    def __init__(self, machine: Machine, address: Address) -> None:
        self.address = address
        self._machine = machine
        self._waiting: deque[MemoryConnection] = deque()
        self._offers = trio.Semaphore(0)

    def offer(self, connection: MemoryConnection) -> None:
        self._waiting.append(connection)
        self._offers.release()

    async def accept(self) -> Connection:
        await self._offers.acquire()
        return self._waiting.popleft()

    def close(self) -> None:
        if self._machine.listeners.get(self.address.port) is self:
            del self._machine.listeners[self.address.port]
        while self._waiting:
            self._waiting.popleft().close()
