"""Attaching to hosts, and letting them go."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import trio

from .._nurseries import open_hidden_nursery
from .._shape import Extent
from .._wire import messages as wire
from .node import Node
from .ownership import Owned
from .platform import DaemonProcess

if TYPE_CHECKING:
    from .._network.keys import Key
    from .controller import Controller


class Ticket(NamedTuple):
    """How to reach a daemon."""

    url: str
    key: bytes
    ca: str | None = None
    direct: bool = False


class Home(Owned):
    """A claim on the controller's own daemon, which needs no attaching."""

    kind = "host"

    def __init__(self, node: Node, base: Owned | None) -> None:
        home = [node.identity.home]
        super().__init__(node, node.new_id(), "local", Extent((), ()), home, base)
        self.hosts = (node.identity.host,)

    async def _start(self) -> None:
        pass

    async def _stop(self) -> None:
        await self._abandon()

    async def _abandon(self) -> None:
        await self.node.ask(self.living(), wire.Flush).wait_for_all()  # for the last output


class AttachedHosts(Owned):
    """Hosts that are reached over the network. A rank is given by its ticket.

    With only a key in place of a ticket, a daemon is started on this machine.
    """

    kind = "host"
    node: Controller

    def __init__(self, node: Controller, name: str, sources: Sequence[Ticket | Key]) -> None:
        ids = [f"{node.new_id():x}" for _ in sources]
        extent = Extent(("hosts",), (len(sources),))
        super().__init__(node, node.new_id(), name, extent, ids, node.outermost)
        self.hosts = tuple(wire.HostInfo(host, "", "") for host in ids)
        self.shut_down = False
        self._sources = sources
        self._daemons: dict[int, DaemonProcess] = {}
        self._reattaching = trio.Lock()

    async def _start(self) -> None:
        self.dead = dict.fromkeys(self.ranks, wire.Reprieve.NONE)
        await self.attach_missing()

    async def attach_missing(self) -> None:
        """Attach to each host that is not, or raise `ConnectionError` at the first miss."""
        try:
            async with self._reattaching, open_hidden_nursery() as nursery:
                for host in self.dead:
                    nursery.start_soon(self._attach, self.ranks[host])
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _attach(self, rank: int) -> None:
        node, source = self.node, self._sources[rank]
        ticket = source if isinstance(source, Ticket) else await self._launch_daemon(rank, source)
        host = f"{node.new_id():x}"  # a new one each time, so that old handles stay dead
        attach = functools.partial(wire.Attach, host=host, **ticket._asdict())
        request = node.ask([node.identity.home], attach)
        try:
            await request.wait_for_all()
            await self._check_still_wanted()
        except BaseException:
            cause = node.new_cause("stopped", "attaching was called off")
            node.switchboard.daemon.send(wire.Lost(host, cause))
            raise
        answer = request.answers[0][1]
        if isinstance(answer, wire.Refused):
            raise ConnectionError(answer.cause.summary)
        assert isinstance(answer, wire.Reply)
        old = self.hosts[rank].id
        del self.ranks[old], self.dead[old]
        self.ranks[host] = rank
        local = ticket is not source and ticket.direct  # started by us, on this machine
        info = msgspec.structs.replace(pickle.loads(answer.payload), local=local)
        self.hosts = (*self.hosts[:rank], info, *self.hosts[rank + 1 :])
        node.switchboard.peer(host)  # so that we hear of its loss

    async def _check_still_wanted(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()  # a start that was called off is no error
        self.check_running()

    async def _launch_daemon(self, rank: int, key: Key) -> Ticket:
        """The daemon lasts as long as its link to us."""
        if rank in self._daemons:
            await self._daemons[rank].aclose()
        await self._check_still_wanted()
        daemon = self._daemons[rank] = self.node.platform.start_daemon()
        urls, answered = list[str](), trio.Event()

        def on_url(url: bytes, _: object) -> None:
            urls.append(url.decode())
            answered.set()

        async def serve() -> None:
            await daemon.link.serve()
            answered.set()

        daemon.link.bind(on_url)
        daemon.link.send(wire.pack(wire.Listen(key.to_bytes())))
        self.node.start_task(serve)
        await answered.wait()
        if not urls:
            raise ConnectionError("a local host daemon exited as it started; see its stderr")
        return Ticket(urls[0], key.to_bytes(), direct=True)

    async def shared_hosts(self) -> list[wire.HostInfo]:
        """Those to which another controller is attached too."""
        request = self.node.ask(self.living(), wire.CountControllers)
        await request.wait_for_all()
        return [
            self.hosts[self.ranks[host]]
            for host, answer, _ in request.answers
            if isinstance(answer, wire.Reply) and pickle.loads(answer.payload) > 1
        ]

    async def _stop(self) -> None:
        await self._abandon()

    async def _abandon(self) -> None:
        self.written_off.update(self.ranks)  # each will hang up
        release = functools.partial(wire.Release, shutdown=self.shut_down)
        await self.node.ask(self.living(), release, role=wire.Role.BARRIER).wait_for_all()
        for daemon in self._daemons.values():
            daemon.link.close()
        for daemon in list(self._daemons.values()):
            await daemon.aclose()
