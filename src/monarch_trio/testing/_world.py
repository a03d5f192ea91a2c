"""The machines of a simulation: their delays, the count of steps, and the striking of faults."""

import functools
import gc
import heapq
import itertools
import math
import random
import threading
from collections.abc import Callable

import trio
import trio.testing

from .._host.daemon import Daemon
from .._inprocess import World
from .._inprocess.links import MemoryLink
from .._inprocess.process import TaskProcess
from .._network.address import Address
from .._network.keys import Key
from .._network.memory import MemoryInternet
from ._agenda import Agenda
from ._errors import Stuck
from ._faults import Fault, LastingFault
from ._history import History
from ._threads import BatonThread
from ._waiting import describe_waiting

_LOCAL_DELAY = 0.0002
_HICCUP = 0.02
"""Now and then a process is not scheduled for up to so long."""
_LAUNCH_DELAY = 0.005
_STEPS_BETWEEN_COLLECTIONS = 4096


class SimulatedWorld(World):
    controller: TaskProcess

    def __init__(
        self, nursery: trio.Nursery, clock: trio.testing.MockClock, seed: int, history: History
    ) -> None:
        rng = random.Random(seed)
        self.agenda = Agenda(clock, rng)
        super().__init__(nursery, rng, MemoryInternet(rng, call_at=self.agenda.at))
        self.history = history
        self.key = Key(rng.randbytes(32))
        self.daemons: dict[TaskProcess, Daemon] = {}
        """Those that listen for controllers, once they do."""
        self.threads: list[BatonThread] = []
        self.struck: list[Fault] = []
        self.lasting: dict[int, LastingFault] = {}
        """Those that have struck and not ended, oldest first."""
        self.stuck: Stuck | None = None
        self._booted: dict[str, tuple[TaskProcess, trio.Event]] = {}
        self._mesh_ages: dict[str, int] = {}
        self._namesakes: dict[str, dict[int, int]] = {}
        self._plan: list[tuple[int, int, Fault]] = []
        self._next_number = itertools.count().__next__
        self._share_of_hiccups = rng.choice((0, 0, 0.002, 0.03))

    # Machines

    def boot(self, machine: str) -> trio.Event:
        """Start a host's daemon unless it is running. The event is set once it listens."""
        if machine not in self._booted or not self._booted[machine][0].alive:
            listening = trio.Event()

            async def listen(daemon: Daemon) -> None:
                await daemon.listen(Address(machine, secure=False), self.key)
                self.daemons[process] = daemon
                listening.set()

            process = self.start_daemon(machine, listen, None)
            self._booted[machine] = process, listening
        return self._booted[machine][1]

    def crash(self, machine: str, *, silently: bool) -> None:
        self.internet.crash(machine, silently=silently)
        self._booted[machine][0].kill()

    def living_procs(self) -> list[TaskProcess]:
        procs = (each for each in self.processes if each.role == "proc" and each.alive)
        return sorted(procs, key=self._place)

    def _place(self, proc: TaskProcess) -> tuple[int, int]:
        mesh, rank = proc.address.partition("/")[2].split(".")
        return self._mesh_ages.setdefault(mesh, len(self._mesh_ages)), int(rank)

    def note(self, text: str) -> None:
        self.history.note(self.agenda.now(), text)

    def give_up(self, why: str) -> None:
        if self.stuck is None:
            self.stuck = Stuck(f"{why}\n\n{describe_waiting(self)}")
            self.note(why)
            self.history.close()
            self.close()

    # Faults

    def plan(self, fault: Fault) -> None:
        if fault.at:
            heapq.heappush(self._plan, (self.history.steps + fault.at, self._next_number(), fault))
        else:
            self._strike(fault)

    def _strike(self, fault: Fault) -> None:
        self.struck.append(fault)
        self.note(f"FAULT {fault!r}")
        fault._strike(self)
        if isinstance(fault, LastingFault):
            self.lasting[number := self._next_number()] = fault
            if fault.seconds < math.inf:
                ends = self.agenda.now() + fault.seconds
                self.agenda.at(ends, functools.partial(self._end, number))

    def undo(self, fault: LastingFault) -> None:
        for number in self._overlapping(fault):
            self._end(number)

    def _overlapping(self, fault: LastingFault) -> list[int]:
        return [number for number, each in self.lasting.items() if each._site == fault._site]

    def _end(self, number: int) -> None:
        if self.history.closed or (fault := self.lasting.pop(number, None)) is None:
            return
        self.note(f"end of {fault!r}")
        if others := self._overlapping(fault):
            self.lasting[others[-1]]._strike(self)
        else:
            fault._undo(self)

    def _step(self, link: MemoryLink, frame: bytes, arrived: bool, handed: object) -> None:
        history = self.history
        while self._plan and self._plan[0][0] <= history.steps:
            self.on_loop(functools.partial(self._strike, heapq.heappop(self._plan)[2]))
        if not link.closed:
            history.record(self.agenda.now(), link, frame, arrived, handed)
            if history.steps % _STEPS_BETWEEN_COLLECTIONS == 0:
                self.agenda.at(self.agenda.now(), functools.partial(gc.collect, 0))

    # The hooks

    def on_send(self, link: MemoryLink, frame: bytes, attachment: object) -> None:
        if link.owner.role != "daemon":
            self._step(link, frame, False, attachment if type(attachment) is MemoryLink else None)

    def on_delivery(self, link: MemoryLink, frame: bytes) -> None:
        if link.owner.role != "daemon":
            self._step(link, frame, True, None)

    def on_start(self, process: TaskProcess) -> None:
        if process.role == "proc":
            age, _ = self._place(process)
            namesakes = self._namesakes.setdefault(process.name, {})
            if earlier := namesakes.setdefault(age, len(namesakes)):
                process.suffix = f"#{earlier + 1}"
        self.history.on_start(self.agenda.now(), process)

    def on_exit(self, process: TaskProcess) -> None:
        self.history.on_exit(self.agenda.now(), process)

    def start_thread(self, process: TaskProcess, name: str) -> BatonThread:
        self.threads = [each for each in self.threads if each.is_alive()]
        self.threads.append(BatonThread(self, process, name))
        return self.threads[-1]

    def soon(self, callback: Callable[[], object]) -> None:
        draw, share = self.rng.random(), self._share_of_hiccups
        delay = draw / share * _HICCUP if draw < share else draw * _LOCAL_DELAY
        self.agenda.at(self.agenda.now() + delay, callback)

    def on_loop(self, function: Callable[[], object]) -> None:
        if isinstance(thread := threading.current_thread(), BatonThread):
            thread.run_errand(function)
        else:
            super().on_loop(function)

    async def pause(self) -> None:
        await trio.sleep(self.rng.random() * _LAUNCH_DELAY)

    def frames_to_read(self, arrived: int) -> int:
        return arrived if arrived == 1 else min(arrived, 1 + int(2 * arrived * self.rng.random()))
