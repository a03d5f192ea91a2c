"""Actors that fail on request, and a journal in the controller that sees and steers their lives."""

import collections
import sys
import time

import trio

from monarch_trio import (
    Actor,
    HostMesh,
    MeshFailure,
    ProcMesh,
    context,
    current_actor_name,
    current_rank,
    endpoint,
    get_or_spawn_controller,
    this_proc,
)


class Journal(Actor):
    """Whoever reports an event is held there, or made to fail, if the test has arranged that."""

    def __init__(self) -> None:
        self.events = []
        self.held = set()
        self.spoilt = collections.Counter()
        self.changed = trio.Event()

    async def _until(self, condition):
        self.changed.set()
        self.changed = trio.Event()
        while not condition():
            await self.changed.wait()

    @endpoint(concurrent=True)
    async def report(self, event: str) -> bool:
        self.events.append(event)
        await self._until(lambda: event not in self.held)
        self.spoilt[event] -= (spoilt := self.spoilt[event] > 0)
        return spoilt

    @endpoint
    async def spoil(self, event: str, times: int) -> None:
        self.spoilt[event] = times

    @endpoint
    async def hold(self, event: str) -> None:
        self.held.add(event)

    @endpoint
    async def release(self, event: str) -> None:
        self.held.remove(event)
        await self._until(lambda: True)

    @endpoint(concurrent=True)
    async def wait_for(self, event: str, times: int = 1) -> None:
        await self._until(lambda: self.events.count(event) >= times)

    @endpoint
    async def take(self) -> list[str]:
        events, self.events = self.events, []
        return events


async def open_journal():
    return await get_or_spawn_controller("journal", Journal)


async def report(event):
    if await (await open_journal()).report.call_one(event):
        raise OSError(f"{event} was spoilt")


async def bootstrap():
    await report(f"bootstrap {this_proc().region.ranks[0]}")


class Counter(Actor):
    def __init__(self, history: list[int] | None = None) -> None:
        self.history = history or [0]

    async def __setup__(self):
        await report(f"setup {current_rank().rank}")

    @endpoint
    async def add(self) -> int:
        self.history.append(self.history[-1] + 1)
        return self.history[-1]

    @endpoint
    async def work(self) -> None:
        await report("work")

    @endpoint
    async def exit(self) -> None:
        sys.exit(3)

    @endpoint
    async def stumble(self) -> None:
        raise ValueError("the first cause")


class TidyCounter(Counter):
    async def __cleanup__(self, exc):
        await report(f"cleanup {current_rank().rank} after {type(exc).__name__}")


class Announcer(Counter):
    async def __setup__(self):
        await report(f"{current_actor_name()} begins")
        await report(f"{current_actor_name()} is ready")


class ThreadedCounter(Actor):
    def __init__(self) -> None:
        self.count = 0

    @endpoint
    def add(self) -> int:
        self.count += 1
        return self.count

    @endpoint
    def hang(self) -> None:
        context().run(report, "hanging")
        while True:
            time.sleep(1)

    @endpoint
    def stumble(self) -> None:
        raise ValueError("the first cause")


class Holder(Actor):
    """Has a handle to a mesh that it does not own."""

    def __init__(self, counters: Counter) -> None:
        self.counters = counters

    async def __supervise__(self, failure):
        await report("a holder was told")

    @endpoint
    async def add(self) -> list[int] | str:
        try:
            return (await self.counters.add.call()).values()
        except MeshFailure as failure:
            return f"lost {failure.points[0].rank}"


class Parent(Actor):
    """Owns what it spawns, and has no ``__supervise__``."""

    @endpoint
    async def adopt(self, place: HostMesh | ProcMesh, name: str, cls, *args, policy=None):
        if isinstance(place, HostMesh):
            launch = place.spawn_procs({"gpus": 2}, bootstrap, f"{name}' procs", preload=[])
            place = await launch.start()
        launch = place.spawn(name, cls, *args)
        return await (launch if policy is None else launch.supervised(policy)).start()


class Supervisor(Parent):
    def __init__(self, verdict) -> None:
        self.verdict = verdict
        self.failures = []

    async def __supervise__(self, failure):
        self.failures.append(failure)
        await report("supervise")
        return self.verdict

    @endpoint
    async def heard(self) -> list[MeshFailure]:
        return self.failures


class Foreman(Actor):
    def __init__(self, procs: ProcMesh) -> None:
        self.procs = procs
        self.replacements = 0

    async def __setup__(self):
        self.child = await self.procs.spawn("child", Counter).start()
        await report("the child is ready")

    async def __supervise__(self, failure):
        self.replacements += 1
        await self.child.stop()
        await self.__setup__()
        return True

    @endpoint
    async def state(self) -> tuple[int, Counter]:
        return self.replacements, self.child


class ThreadedForeman(Foreman):
    def __supervise__(self, failure):
        return context().run(super().__supervise__, failure)

    @endpoint
    def state(self) -> tuple[int, Counter]:
        return self.replacements, self.child
