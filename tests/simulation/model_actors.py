"""The actors of the model test. Simulated procs share an interpreter, and so one journal."""

import collections
import contextlib
import itertools
import time

import trio

from monarch_trio import (
    Actor,
    DeadlockError,
    Restart,
    context,
    current_actor_name,
    current_rank,
    endpoint,
    get_or_spawn_controller,
    this_host,
)


class Journal:
    current = None

    def __init__(self):
        self.started = collections.defaultdict(list)
        """By mesh and rank: the sender and number of each message."""
        self.lives = []
        self.overlaps = []
        self.numbers = itertools.count()
        Journal.current = self


class Recorder(Actor):
    def __init__(self, slowness=0):
        self.slowness = slowness
        self.journal = Journal.current
        self.place = current_actor_name(), current_rank().rank
        self.name = f"life {len(self.journal.lives)}"
        self.journal.lives.append(self)
        self.busy = False
        self.cleanups = 0
        self.children = []

    @contextlib.contextmanager
    def handling(self, sender, number):
        if self.busy:
            self.journal.overlaps.append(self.place)
        self.busy = True
        self.journal.started[self.place].append((sender, number))
        try:
            yield self.place[1], current_rank().rank, number
        finally:
            self.busy = False

    async def __setup__(self):
        if self.slowness:
            await trio.sleep(self.slowness * (1 + self.place[1]))

    async def __cleanup__(self, error):
        self.cleanups += 1
        await self.__setup__()

    async def __supervise__(self, failure):
        return len(self.children) % 2 == 0

    async def _ask(self, other):
        number = next(self.journal.numbers)
        return [each[2] == number for each in (await other.note.call(self.name, number)).values()]

    async def _report(self):
        return await self._ask(await get_or_spawn_controller("named", OnLoop))

    def _gossip(self, siblings, hops):
        with contextlib.suppress(trio.WouldBlock):
            siblings.gossip.broadcast(siblings, hops - 1) if hops else None

    async def _produce(self, port, count):
        async with port:
            for number in range(count):
                await port.send(number)

    async def _adopt(self, where, supervised):
        procs = await (where or this_host()).spawn_procs(name="nested").start()
        launch = procs.spawn(f"nested {next(self.journal.numbers)}", OnLoop)
        self.children.append(
            await (launch.supervised(Restart(2)) if supervised else launch).start()
        )
        return await self._ask(self.children[-1])


class OnLoop(Recorder):
    @endpoint
    async def note(self, sender, number, seconds=0, ballast=b""):
        with self.handling(sender, number) as answer:
            if seconds:
                await trio.sleep(seconds)
        return answer

    @endpoint
    async def fail(self, rank):
        if current_rank().rank == rank:
            raise ValueError("as asked")

    @endpoint
    async def ask(self, other):
        return await self._ask(other)

    @endpoint
    async def reenter(self, siblings):
        with contextlib.suppress(DeadlockError, trio.WouldBlock):
            await siblings.note.call(self.name, next(self.journal.numbers))
            raise AssertionError("a busy actor has answered itself")

    @endpoint
    async def report(self):
        return await self._report()

    @endpoint(explicit_response_port=True)
    async def defer(self, port, value):
        async def answer():
            await trio.sleep(0.002)
            await port.send(value)

        context().nursery.start_soon(answer)

    @endpoint
    async def gossip(self, siblings, hops):
        self._gossip(siblings, hops)

    @endpoint(concurrent=True)
    async def produce(self, port, count):
        await self._produce(port, count)

    @endpoint
    async def adopt(self, where, supervised):
        return await self._adopt(where, supervised)


class OnThread(Recorder):
    @endpoint
    def note(self, sender, number, seconds=0, ballast=b""):
        with self.handling(sender, number) as answer:
            if seconds:
                time.sleep(seconds)
        return answer

    @endpoint
    def fail(self, rank):
        if current_rank().rank == rank:
            raise ValueError("as asked")

    @endpoint
    def ask(self, other):
        return context().run(self._ask, other)

    @endpoint
    def reenter(self, siblings):
        context().run(OnLoop.reenter, self, siblings)

    @endpoint
    def report(self):
        return context().run(self._report)

    @endpoint(explicit_response_port=True)
    def defer(self, port, value):
        port.send_nowait(value)

    @endpoint
    def gossip(self, siblings, hops):
        self._gossip(siblings, hops)

    @endpoint
    def produce(self, port, count):
        context().run(self._produce, port, count)

    @endpoint
    def adopt(self, where, supervised):
        return context().run(self._adopt, where, supervised)
