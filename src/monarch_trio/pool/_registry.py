"""The duty of ``monarch-trio system``: it knows the worlds, and leases them."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import attrs
import msgspec
import trio

from .._errors import logger
from .._host.duty import Duty
from .._network.errors import Refused, TrunkLost
from .._settings import Settings
from .._wire import messages as wire
from ._messages import Enlist, Grant, LeaseWorlds, Verdict, read_greeting, read_question
from ._worlds import ProcSnapshot, WorldSnapshot, WorldState

if TYPE_CHECKING:
    from .._host.host import Host
    from .._network.trunk import Trunk


@attrs.define(eq=False)
class _Worker:
    enlisted: Enlist
    trunk: Trunk[Any]
    occupied: bool = False
    lost: bool = False
    gone: trio.Event = attrs.Factory(trio.Event)


@attrs.define(eq=False)
class _World:
    name: str
    serial: int
    """Tells it from earlier worlds of the same name."""
    fixed_size: int | None
    workers: dict[int, _Worker] = attrs.Factory(dict)
    holder: Host | None = None
    evicted: bool = False

    @property
    def size(self) -> int:
        return self.fixed_size or max(self.workers) + 1

    @property
    def state(self) -> WorldState:
        if self.evicted:
            return WorldState.EVICTED
        if any(worker.lost for worker in self.workers.values()):
            return WorldState.UNHEALTHY
        return WorldState.LIVE if len(self.workers) == self.size else WorldState.AWAITING_CREATION

    @property
    def survivors(self) -> list[_Worker]:
        return [worker for worker in self.workers.values() if not worker.lost]

    @property
    def in_use(self) -> bool:
        leased = self.holder is not None and not self.holder.is_ending
        return leased or any(worker.occupied for worker in self.survivors)

    def check_room_for(self, newcomer: Enlist) -> None:
        if self.state is WorldState.UNHEALTHY:
            raise Refused(f"world {self.snapshot()} takes no more procs until it is evicted")
        if newcomer.rank in self.workers:
            raise Refused(f"{self.name}[{newcomer.rank}] has joined already")
        size = self.fixed_size or newcomer.world_size
        if newcomer.world_size not in (None, size):
            raise Refused(f"world {self.name} has {size} procs, not {newcomer.world_size}")
        if size is not None and (last := max(newcomer.rank, *self.workers)) >= size:
            raise Refused(f"a world of {size} procs has no place for {self.name}[{last}]")

    def suits(self, wish: LeaseWorlds) -> bool:
        free = self.state is WorldState.LIVE and not self.in_use
        fits = self.size == wish.size and self.serial not in wish.shunned
        return free and fits and self.snapshot().matches(wish.labels)

    def lease_to(self, host: Host) -> Grant:
        self.holder, self.fixed_size = host, self.size
        return Grant(self.serial, [self.workers[rank].enlisted for rank in range(self.size)])

    def snapshot(self) -> WorldSnapshot:
        procs = [
            ProcSnapshot(rank, worker.enlisted.url, worker.enlisted.labels, worker.lost)
            for rank, worker in sorted(self.workers.items())
        ]
        return WorldSnapshot(self.name, self.state, self.size, procs, self.in_use)


class Registry(Duty):
    def __init__(self, nursery: trio.Nursery, eviction_timeout: float) -> None:
        self._nursery = nursery
        self._eviction_timeout = eviction_timeout
        self._worlds: dict[str, _World] = {}
        self._serials = itertools.count()
        self._changed = trio.Event()

    def _announce(self) -> None:
        changed, self._changed = self._changed, trio.Event()
        changed.set()

    on_controllers_changed = _announce

    # Workers

    def admit_worker(self, greeting: wire.Consult, trunk: Trunk[Any]) -> None:
        enlist = read_greeting(greeting.payload)
        world = self._worlds.get(enlist.world_id)
        if world is None or world.evicted:
            world = self._worlds[enlist.world_id] = _World(
                enlist.world_id, next(self._serials), enlist.world_size
            )
        else:
            world.check_room_for(enlist)
            world.fixed_size = world.fixed_size or enlist.world_size
        worker = world.workers[enlist.rank] = _Worker(enlist, trunk)
        self._nursery.start_soon(self._follow, world, worker)
        self._announce()

    async def _follow(self, world: _World, worker: _Worker) -> None:
        def on_report(frame: bytes) -> None:
            worker.occupied = msgspec.msgpack.decode(frame, type=bool)
            self._announce()

        why = "it has exited"
        try:
            await worker.trunk.run(on_report, lambda *_: None)
        except TrunkLost as loss:
            why = str(loss)
        worker.gone.set()
        if not world.evicted:
            first = world.state is not WorldState.UNHEALTHY
            worker.lost = True
            self._announce()
            if first:
                await self._see_out(world, f"{world.name}[{worker.enlisted.rank}] was lost: {why}")

    async def _see_out(self, world: _World, why: str) -> None:
        with trio.move_on_after(self._eviction_timeout):
            while world.survivors:
                await self._changed.wait()
        while world.survivors and world.in_use:  # its holder may be making do with the rest
            await self._changed.wait()
        logger.info("evicting world %s, because %s", world.name, why)
        world.evicted = True
        for worker in world.survivors:
            worker.trunk.send(f"world {world.name} was evicted, because {why}".encode())
            worker.trunk.close()
        await trio.sleep(self._eviction_timeout)
        if self._worlds.get(world.name) is world:
            del self._worlds[world.name]

    async def wind_up(self) -> None:
        worlds, self._worlds = self._worlds.values(), {}
        workers = [worker for world in worlds for worker in world.survivors]
        for world in worlds:
            world.evicted = True
        for worker in workers:
            worker.trunk.close()
        with trio.move_on_after(Settings().terminate):
            for worker in workers:
                await worker.gone.wait()

    # Controllers

    def answer(self, host: Host, source: str, question: wire.Consult) -> None:
        async def reply() -> None:
            wish = read_question(question.payload)
            grants = await self._lease(host, wish) if isinstance(wish, LeaseWorlds) else []
            worlds = [] if grants else [world.snapshot() for world in self._worlds.values()]
            host.reply(source, question.id, wire.pack(Verdict(grants, worlds)))

        host.start_task(reply)

    async def _lease(self, host: Host, wish: LeaseWorlds) -> list[Grant]:
        with trio.move_on_after(wish.seconds):
            while not host.is_ending:
                suitable = [world for world in self._worlds.values() if world.suits(wish)]
                if len(suitable) >= wish.count:
                    return [world.lease_to(host) for world in suitable[: wish.count]]
                await self._changed.wait()
        return []
