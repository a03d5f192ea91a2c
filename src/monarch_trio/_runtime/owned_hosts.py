"""Attaching to hosts, and letting them go."""

from __future__ import annotations

import functools
import pickle
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import trio

from .._nurseries import open_hidden_nursery
from .._shape import Extent
from .._wire import messages as wire
from .node import Node
from .ownership import Owned
from .platform import ControllerPlatform, DaemonProcess
from .requests import Request

if TYPE_CHECKING:
    from .._network.keys import Key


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
    kind = "host"

    def __init__(
        self,
        node: Node,
        name: str,
        count: int,
        find: Callable[[AttachedHosts], Awaitable[Sequence[Ticket]]],
        base: Owned,
    ) -> None:
        ids = [f"{node.new_id():x}" for _ in range(count)]
        super().__init__(node, node.new_id(), name, Extent(("hosts",), (count,)), ids, base)
        self.hosts: tuple[wire.HostInfo, ...] = ()
        self.shut_down = False
        self._find = find
        self._attaching: list[Request] = []
        self._daemons: list[DaemonProcess] = []

    async def launch_daemons(self, platform: ControllerPlatform, key: Key) -> list[Ticket]:
        """Start a daemon on this machine for each rank. Each lasts as long as its link to us."""
        urls = [""] * len(self.ranks)

        async def serve(index: int, task_status: trio.TaskStatus[None]) -> None:
            ready = trio.Event()

            def on_url(url: bytes, _: object) -> None:
                urls[index] = url.decode()
                ready.set()

            self._daemons.append(daemon := platform.start_daemon())
            daemon.link.bind(on_url)
            daemon.link.send(wire.pack(wire.Listen(key.to_bytes())))
            self.node.start_task(_serve_then, daemon.link.serve, ready.set)
            task_status.started()
            await ready.wait()
            if not urls[index]:
                raise RuntimeError("a local host daemon exited as it started; see its stderr")

        async with open_hidden_nursery() as nursery:
            for index in range(len(urls)):
                await nursery.start(serve, index)
        return [Ticket(url, key.to_bytes(), direct=True) for url in urls]

    async def _start(self) -> None:
        tickets = await self._find(self)
        hosts: dict[str, wire.HostInfo] = {}
        problems: list[str] = []

        async def hear(host: str, request: Request) -> None:
            await request.wait_for_all()
            answer = request.answers[0][1]
            if isinstance(answer, wire.Reply):
                hosts[host] = pickle.loads(answer.payload)
            else:
                assert isinstance(answer, wire.Refused)
                problems.append(answer.cause.summary)
                nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            for host, ticket in zip(self.ranks, tickets, strict=True):
                attach = functools.partial(wire.Attach, host=host, **ticket._asdict())
                self._attaching.append(self.node.ask([self.node.identity.home], attach))
                nursery.start_soon(hear, host, self._attaching[-1])
        if problems:
            raise ConnectionError(problems[0])
        self.hosts = tuple(hosts[host] for host in self.ranks)
        self.node.switchboard.peers(self.ranks)  # so that we hear of their loss

    async def count_controllers(self) -> dict[str, int]:
        request = self.node.ask(self.living(), wire.CountControllers)
        await request.wait_for_all()
        return {
            self.hosts[self.ranks[host]].name: pickle.loads(answer.payload)
            for host, answer, _ in request.answers
            if isinstance(answer, wire.Reply)
        }

    async def _stop(self) -> None:
        await self._abandon()

    async def _abandon(self) -> None:
        self.written_off.update(self.ranks)  # each will hang up
        for host, request in zip(self.ranks, self._attaching, strict=False):
            if request.waiting:
                cause = self.node.new_cause("stopped", "attaching was called off")
                self.node.switchboard.daemon.send(wire.Lost(host, cause))
        if self._attaching:
            release = functools.partial(wire.Release, shutdown=self.shut_down)
            await self.node.ask(self.living(), release, role=wire.Role.BARRIER).wait_for_all()
        for daemon in self._daemons:
            daemon.link.close()
        while self._daemons:
            await self._daemons[-1].aclose()
            self._daemons.pop()


async def _serve_then(serve: Callable[[], Awaitable[None]], then: Callable[[], None]) -> None:
    await serve()
    then()
