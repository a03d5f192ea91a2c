"""What a daemon is to one controller. It does no I/O but through its seams."""

from __future__ import annotations

import functools
import itertools
import pickle
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal

import attrs
import trio

from .._settings import Settings
from .._wire import messages as wire
from .census import dump_stacks, take_census
from .lanes import Parcel
from .procs import Procs
from .router import Router
from .trunks import Trunks
from .workspace import HostWorkspace

if TYPE_CHECKING:
    from .._network.trunk import Trunk
    from .daemon import Daemon


class Host:
    def __init__(self, daemon: Daemon, hello: wire.Hello, info: wire.HostInfo) -> None:
        self.daemon = daemon
        self.id = info.id
        self.info = info
        self.home = hello.home
        self.is_home = self.id == self.home
        self.settings = Settings(**hello.settings)
        self.ended = trio.Event()
        self._new_id = itertools.count(daemon.random_id() + 1).__next__
        self._nursery: trio.Nursery | None = None
        self._early_tasks: list[Callable[[], Awaitable[object]]] = []
        self._ending = trio.Event()
        self._graceful = False
        self._flushes: dict[int, tuple[str, trio.Event]] = {}
        self.router = Router(self)
        self.trunks = Trunks(self)
        self.procs = Procs(self)
        self.workspace = HostWorkspace(self)
        self._handlers: dict[type, Callable[[str, Any], object]] = {
            wire.SpawnProcs: self.procs.spawn,
            wire.Protect: self.procs.protect,
            wire.Condemn: self.procs.condemn,
            wire.Retire: self.procs.retire,
            wire.ReapProcs: functools.partial(self.start_task, self.procs.reap),
            wire.Expire: functools.partial(self.start_task, self.procs.expire),
            wire.Attach: self.trunks.attach,
            wire.Locate: self.trunks.locate,
            wire.Located: self.trunks.located,
            wire.Lost: self.trunks.on_lost,
            wire.Flush: functools.partial(self.start_task, self._on_flush),
            wire.Reply: self._on_reply,
            wire.Census: functools.partial(take_census, self),
            wire.DumpStacks: functools.partial(self.start_task, dump_stacks, self),
            wire.CountControllers: self._count_controllers,
            wire.Consult: lambda source, question: daemon.duty.answer(self, source, question),
            wire.OpenWorkspace: self.workspace.open,
            wire.UseWorkspace: self.workspace.use,
            wire.Release: functools.partial(self.start_task, self._release),
        }

    def new_cause(
        self, kind: Literal["stopped", "exited", "overdue", "lost"], summary: str, **details: Any
    ) -> wire.Cause:
        return wire.Cause(self._new_id(), kind, summary, **details)

    def start_task(self, async_fn: Callable[..., Awaitable[object]], *args: object) -> None:
        if self._nursery is None:
            self._early_tasks.append(functools.partial(async_fn, *args))
        else:
            self._nursery.start_soon(async_fn, *args)

    async def run(self) -> None:
        try:
            async with trio.open_nursery() as self._nursery:
                while self._early_tasks:
                    self.start_task(self._early_tasks.pop(0))
                await self._ending.wait()
                self.trunks.hang_up()
                self.router.hang_up()
                await self.procs.reap_all(None if self._graceful else "its controller is gone")
                with trio.move_on_after(self.settings.terminate):
                    await self.trunks.wait_until_closed()
                await self.procs.reap_all("its controller is gone")
                await self.workspace.remove()
                self._nursery.cancel_scope.cancel()
        finally:
            self._nursery = None
            self.ended.set()

    def end(self, *, graceful: bool = False) -> None:
        """Hang up and reap the procs. If ``graceful``, they get the time to clean up."""
        if not self._ending.is_set():
            self._graceful = graceful
            self._ending.set()
            self.daemon.duty.on_controllers_changed()

    @property
    def is_ending(self) -> bool:
        return self._ending.is_set()

    def on_message(self, source: str, message: wire.Message, bulk: object) -> None:
        self._handlers[type(message)](source, message)

    def reply(self, address: str, request_id: int, value: object = None) -> None:
        self.router.send(address, wire.Reply(request_id, pickle.dumps(value)), wire.Role.BARRIER)

    async def dial(self, where: wire.Located, key: bytes | None) -> tuple[Trunk[Any], bytes]:
        assert where.url is not None
        hello = wire.Hello(self.home, self.id, where.host, attrs.asdict(self.settings), where.url)
        # Attaching may fail at once, but a peer is first dialled in the middle of a run.
        persist = not self.is_home
        return await self.daemon.dial(where, wire.pack(hello), key, self.settings, persist=persist)

    def on_host_lost(self, host: str, cause: wire.Cause) -> None:
        if host == self.home:
            self.end()
        self.router.on_host_lost(host, cause)
        if not self._graceful:  # or our own goodbye would cut the procs' cleanup short
            self.procs.on_host_lost(host)
        for address, answered in self._flushes.values():
            if wire.host_of(address) == host:
                answered.set()

    async def flush(self, addresses: Iterable[str]) -> None:
        """Wait until each has answered behind all that it had sent, or is lost."""
        flushes = {self._new_id(): (address, trio.Event()) for address in addresses}
        self._flushes.update(flushes)
        try:
            for request_id, (address, _) in flushes.items():
                self.router.send(address, wire.Flush(request_id))
            for _, answered in flushes.values():
                await answered.wait()
        finally:
            for request_id in flushes:
                del self._flushes[request_id]

    def _on_reply(self, _: str, reply: wire.Reply) -> None:
        if flush := self._flushes.get(reply.id):
            flush[1].set()

    async def _on_flush(self, source: str, flush: wire.Flush) -> None:
        self.router.poll()
        if source in self.router.terminals:
            await self.flush(self.trunks.lines)
            reply = wire.pack(wire.Reply(flush.id))
            self.router.lanes.submit(source, Parcel("", reply, barrier=True))
        else:
            self.reply(source, flush.id)

    def _count_controllers(self, source: str, count: wire.CountControllers) -> None:
        self.reply(source, count.id, len(self.daemon.controllers()))

    async def _release(self, source: str, release: wire.Release) -> None:
        await self.procs.reap_all()
        await self.workspace.remove()
        self.reply(source, release.id)
        self.end()
        if release.shutdown and not self.daemon.controllers():
            self.daemon.stop()
