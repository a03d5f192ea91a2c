"""One controller's trunks from this host to its other hosts.

The controller's own daemon, the *home*, has a trunk to each. The others ask it where their peers
are when they first need them.
"""

from __future__ import annotations

import functools
import itertools
from typing import TYPE_CHECKING, Any

import msgspec
import trio

from .._errors import logger
from .._network.errors import DialError, TrunkLost
from .._wire import messages as wire
from .._wire.messages import Cause, Relay, host_of, pack

if TYPE_CHECKING:
    from .._network.trunk import Trunk
    from .host import Host


class _Line:
    """The way to one host. If both ends dial at once, each sends on the trunk that it had first."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.trunks: list[Trunk[Any]] = []
        self.backlog: list[tuple[bytes, int, memoryview | None]] = []
        self.opening = trio.CancelScope()
        self.dialling = False
        self.directions: wire.Located | None = None
        self.introduced: dict[str, None] = {}


class Trunks:
    def __init__(self, host: Host) -> None:
        self._host = host
        self.lines: dict[str, _Line] = {}
        self._lost: dict[str, Cause] = {}
        self._bulk_ids = itertools.count(1)
        self._running = 0
        self._changed = trio.lowlevel.ParkingLot()

    def send(
        self, host: str, data: bytes, bulk_id: int = 0, bulk: memoryview | None = None
    ) -> None:
        if (line := self.lines.get(host)) is None:
            return  # whoever cares has been told of its loss
        if not line.trunks:
            line.backlog.append((data, bulk_id, bulk))
            return
        if bulk is not None:
            line.trunks[0].send_bulk(bulk_id, bulk)
        line.trunks[0].send(data)

    def relay(self, relay: Relay, data: bytes, bulk: memoryview | None) -> None:
        if bulk is not None:
            relay.bulk = next(self._bulk_ids)
            data = pack(relay)
        self.send(host_of(relay.targets[0]), data, relay.bulk, bulk)

    def open(self, host: str) -> Cause | None:
        """See to it that frames can be sent to a host, or say why they cannot."""
        if host in self.lines:
            return None
        if self._host.is_home:
            return self._why_gone(host)
        self.lines[host] = _Line(host)
        self._host.router.send(self._host.home, wire.Locate(host))
        return None

    def _why_gone(self, host: str) -> Cause:
        return self._lost.get(host) or self._host.new_cause("stopped", "its host was released")

    def add(self, host: str, name: str, trunk: Trunk[Any]) -> None:
        line = self.lines.setdefault(host, _Line(name))
        line.trunks.append(trunk)
        if not line.dialling:
            line.opening.cancel()
        backlog, line.backlog = line.backlog, []
        for entry in backlog:
            self.send(host, *entry)
        self._start(host, line, trunk)

    def _start(self, host: str, line: _Line, trunk: Trunk[Any]) -> None:
        self._running += 1
        self._host.start_task(self._run, host, line, trunk)

    def _count_out(self) -> None:
        self._running -= 1
        self._changed.unpark_all()

    async def _dial(
        self, where: wire.Located, key: bytes | None, line: _Line
    ) -> tuple[Trunk[Any], bytes]:
        """Call this inside ``line.opening``. A trunk that comes too late gets a goodbye."""
        self._running += 1
        try:
            trunk, answer = await self._host.dial(where, key)
            if line.opening.cancel_called:
                trunk.close()
                self._start(where.host, line, trunk)
                await trio.lowlevel.checkpoint()
            return trunk, answer
        finally:
            self._count_out()

    async def _run(self, host: str, line: _Line, trunk: Trunk[Any]) -> None:
        router = self._host.router
        try:
            await trunk.run(
                functools.partial(router.from_host, host),
                functools.partial(router.lanes.on_bulk, host),
                router.burst,
            )
            why = "it has shut down"
        except TrunkLost as loss:
            why = str(loss)
        except Exception as error:
            # One controller's trouble, such as a transfer too large for memory, is not the others'.
            logger.exception("dropping the trunk to host %s", line.name)
            why = repr(error)
        finally:
            self._count_out()
        witness = "" if self._host.is_home else f" to host {self._host.info.name}"
        self._lose_line(host, line, f"host {line.name} was lost{witness}: {why}")

    def _lose_line(self, host: str, line: _Line, summary: str) -> None:
        if self.lines.get(host) is not line:
            return
        cause = self._host.new_cause("lost", summary, host=line.name)
        if not (self._host.is_home or self._host.is_ending or host == self._host.home):
            # Casts may have been lost with the line, which only the controller can hear of.
            self._host.router.send(self._host.home, wire.Lost(host, cause))
        self._lose(host, cause, goodbye=False)

    def on_lost(self, source: str, lost: wire.Lost) -> None:
        from_peer = self._host.is_home and host_of(source) != self._host.id
        if not from_peer or source in self.lines:  # a host that was given up has no say
            self._lose(lost.host, lost.cause, goodbye=from_peer or lost.cause.kind == "stopped")

    def _lose(self, host: str, cause: Cause, *, goodbye: bool) -> None:
        if (line := self.lines.pop(host, None)) is None:
            return
        line.opening.cancel()
        for trunk in line.trunks:
            if goodbye:
                trunk.close()  # which frees that daemon at once
            else:
                trunk.abort("its host was lost")
        if self._host.is_home:
            self._lost[host] = cause
        for peer in line.introduced:
            self._host.router.send(peer, wire.Lost(host, cause))
        self._host.on_host_lost(host, cause)

    def hang_up(self) -> None:
        for line in self.lines.values():
            line.opening.cancel()
            for trunk in line.trunks:
                trunk.close()

    async def wait_until_closed(self) -> None:
        while self._running:
            await self._changed.park()

    # At home

    def attach(self, source: str, attach: wire.Attach) -> None:
        line = self.lines[attach.host] = _Line(attach.url)
        line.dialling = True
        self._host.start_task(self._attach, source, attach, line)

    async def _attach(self, source: str, attach: wire.Attach, line: _Line) -> None:
        host, where = (
            attach.host,
            wire.Located(attach.host, "", attach.url, attach.ca, attach.direct),
        )
        try:
            with line.opening:
                trunk, answer = await self._dial(where, attach.key, line)
                info = msgspec.msgpack.decode(answer, type=wire.HostInfo)
                line.name = f"{info.name} ({attach.url})"
                ca = None if info.pinned and info.url != attach.url else attach.ca
                line.directions = wire.Located(host, line.name, info.url, ca, attach.direct)
                self.add(host, line.name, trunk)
                self._host.reply(source, attach.id, info)
                return
        except DialError as error:
            self._lose_line(host, line, str(error))
        self._host.router.send(source, wire.Refused(attach.id, self._why_gone(host)))

    def locate(self, asker: str, locate: wire.Locate) -> None:
        line, own = self.lines.get(locate.host), self.lines.get(asker)
        if own is None or line is None or line.directions is None:
            self._host.router.send(asker, wire.Lost(locate.host, self._why_gone(locate.host)))
            return
        line.introduced[asker] = own.introduced[locate.host] = None
        self._host.router.send(asker, line.directions)
        self._host.router.send(locate.host, wire.Located(asker, own.name, None))

    # Elsewhere

    def located(self, _: str, where: wire.Located) -> None:
        line = self.lines.get(where.host)
        if where.url is None and line is None:
            line = self.lines[where.host] = _Line(where.name)
            self._host.start_task(self._await_dialler, where.host, line)
        elif where.url is not None and line is not None and not line.trunks and not line.dialling:
            line.name, line.dialling = where.name, True
            self._host.start_task(self._dial_peer, where, line)

    async def _await_dialler(self, host: str, line: _Line) -> None:
        settings = self._host.settings  # the directions may take a lease, and so may the dialling
        await trio.sleep(2 * settings.liveness + settings.handshake)
        if not line.trunks:
            self._lose_line(host, line, self._unreachable(line, "it did not manage to dial us"))

    async def _dial_peer(self, where: wire.Located, line: _Line) -> None:
        try:
            with line.opening:
                self.add(where.host, line.name, (await self._dial(where, None, line))[0])
        except DialError as error:
            if not line.trunks:
                self._lose_line(where.host, line, self._unreachable(line, str(error)))

    def _unreachable(self, line: _Line, why: str) -> str:
        return (
            f"host {self._host.info.name} has no way to host {line.name}: {why}; start the "
            "daemons with --advertise URL, giving addresses at which they reach each other"
        )
