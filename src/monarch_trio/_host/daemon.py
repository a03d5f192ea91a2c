"""A host daemon: it serves its own controller, or any that prove the key."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import attrs
import msgspec
import trio

from .._errors import logger
from .._network.address import Address
from .._network.errors import Refused
from .._settings import Settings
from .._transport.link import BlobStore, Link
from .._wire import messages as wire
from .duty import Duty
from .host import Host
from .router import Terminal
from .seam import Launcher

if TYPE_CHECKING:
    from .._network.keys import Key
    from .._network.seam import Network
    from .._network.station import Station
    from .._network.trunk import Trunk


class Daemon:
    def __init__(
        self,
        name: str,
        launcher: Launcher,
        blobs: BlobStore,
        make_network: Callable[[], Network],
        random_id: Callable[[], int],
        nursery: trio.Nursery,
    ) -> None:
        self.name = name
        self.launcher = launcher
        self.random_id = random_id
        self.hosts: dict[tuple[str, str], Host] = {}
        self.duty = Duty()
        self.scratch: str | None = None
        """The name for a folder that does not outlive this daemon."""
        self._blobs = blobs
        self._make_network = make_network
        self._nursery = nursery
        self._station: Station[Any] | None = None
        self._labels: dict[str, str] = {}
        self._advertised: Address | None = None
        self._pinned = False
        self._stopping = trio.Event()
        self._visited = trio.Event()
        nursery.start_soon(blobs.run)

    def stop(self, *, graceful: bool = False) -> None:
        self._stopping.set()
        for host in self.hosts.values():
            host.end(graceful=graceful)

    async def wait_until_stopped(self) -> None:
        """After this, every proc is gone, and the daemon's nursery may be cancelled."""
        await self._stopping.wait()
        for host in list(self.hosts.values()):
            await host.ended.wait()
        await self.duty.wind_up()

    async def stop_after_one_controller(self, *, due_within: float) -> None:
        with trio.move_on_after(due_within):
            await self._visited.wait()
        for host in list(self.hosts.values()):
            await host.ended.wait()
        self.stop()

    def controllers(self) -> set[str]:
        return {host.home for host in self.hosts.values() if not host.is_ending}

    def _open_host(self, hello: wire.Hello, info: wire.HostInfo) -> Host:
        host = self.hosts[hello.home, hello.target] = Host(self, hello, info)
        self._nursery.start_soon(self._run_host, host)
        self.duty.on_controllers_changed()
        self._visited.set()
        return host

    async def _run_host(self, host: Host) -> None:
        try:
            await host.run()
        finally:
            del self.hosts[host.home, host.id]
            self.duty.on_controllers_changed()

    # For the controller that started this daemon

    async def serve_parent(self, link: Link) -> None:
        """Do as the first message on the link says, and stop when the link closes."""

        def on_first_message(data: bytes, _: object) -> None:
            message = wire.unpack(data)
            if isinstance(message, wire.Listen):
                self._nursery.start_soon(self._listen_for_parent, link, message.key)
                return
            host = self._open_host(message, wire.HostInfo(message.home, self.name, "127.0.0.1"))
            terminal = Terminal(wire.controller_placement(message.home).address(0))
            host.router.terminals[terminal.address] = terminal
            host.router.plug_in(terminal, link)

        link.bind(on_first_message)
        await link.serve()
        self.stop()

    async def _listen_for_parent(self, link: Link, key: bytes) -> None:
        from .._network.keys import Key

        address = await self.listen(Address("127.0.0.1", 0, secure=False), Key.from_bytes(key))
        link.send(str(address).encode())

    # Over the network. Its code is imported late, which lets a local mesh start sooner.

    def _station_with(self, key: Key) -> Station[Any]:
        from .._network.station import Station

        self._station = self._station or Station(
            self._make_network(), key, Settings(), self._nursery, self._blobs.allocate
        )
        return self._station

    async def listen(
        self,
        address: Address,
        key: Key,
        advertise: Address | None = None,
        labels: Mapping[str, str] = {},
    ) -> Address:
        """Start to admit controllers and peers, and return the address that was bound."""
        self._advertised, self._labels = advertise, dict(labels)
        self._pinned = address.secure and advertise is not None
        listen = self._station_with(key).listen
        bound: Address = await self._nursery.start(listen, address, self._admit)
        if advertise is not None and not advertise.port:
            self._advertised = attrs.evolve(advertise, port=bound.port)
        return bound

    async def dial(
        self,
        where: wire.Located,
        greeting: bytes,
        key: bytes | None,
        settings: Settings,
        *,
        persist: bool = False,
    ) -> tuple[Trunk[Any], bytes]:
        from .._network.keys import Key

        given = None if key is None else Key.from_bytes(key)
        station = self._station if given is None else self._station_with(given)
        assert station is not None
        address = Address.parse(where.url or "")
        return await station.dial(
            address,
            greeting,
            ca=where.ca,
            key=given,
            settings=settings,
            direct=where.direct,
            persist=persist,
        )

    def _admit(self, greeting: bytes, trunk: Trunk[Any]) -> bytes:
        hello = wire.unpack(greeting)
        if self._stopping.is_set():
            raise Refused("the daemon is shutting down")
        if isinstance(hello, wire.Consult):
            self.duty.admit_worker(hello, trunk)
            return b""
        if hello.source != hello.home:
            if (host := self.hosts.get((hello.home, hello.target))) is None:
                raise Refused(f"the daemon there, on {self.name}, is not the one that was meant")
            host.trunks.add(hello.source, hello.source, trunk)
            return b""
        self.duty.admit_controller()
        address = self._advertised or Address.parse(hello.url)
        info = wire.HostInfo(
            hello.target, self.name, address.host, str(address), self._labels, pinned=self._pinned
        )
        self._open_host(hello, info).trunks.add(hello.home, "of the controller", trunk)
        logger.info("a controller has attached")
        return msgspec.msgpack.encode(info)
