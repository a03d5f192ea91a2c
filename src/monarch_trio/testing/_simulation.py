"""One run of a program on a simulated cluster."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import attrs
import outcome
import trio
import trio.testing

from .._errors import logger
from .._inprocess import open_world
from .._inprocess.process import TaskProcess
from .._inprocess.seams import TaskControllerPlatform
from .._mesh.host_mesh import HostMesh
from .._nurseries import open_hidden_nursery, reraise
from .._runtime.system import controller_platform
from .._settings import Settings
from .._shape import Extent
from . import _checks, _determinism
from ._agenda import Creep
from ._errors import CheckFailed
from ._faults import Fault, LastingFault, check_fits, machine_name
from ._history import History
from ._threads import virtual_sleep
from ._timeline import abridged, timeline
from ._waiting import watch
from ._world import SimulatedWorld

T = TypeVar("T")

_HOSTS, _TIME_LIMIT = 2, 3600.0
_LINES_IN_A_REPORT = 60
_running = trio.lowlevel.RunVar["Simulation | None"]("simulation", None)


@attrs.frozen
class Statistics:
    """What a simulation has done so far."""

    seconds: float
    """On the virtual clock."""
    steps: int
    """The messages that procs and the controller have sent or received since the hosts opened."""
    controller_sent: int
    controller_received: int
    faults: int
    """How many have struck."""


class Simulation:
    """A cluster in this process, on a virtual clock. Equal arguments give the same run.

    Args:
        hosts: How many hosts the program gets. With None it gets the controller's own machine, as
            from ``HostMesh.local()``.
        seed: Decides every delay, the order of tasks, and what the `random` module returns.
        faults: Their steps count from the moment at which the program gets its hosts.
        settings: Deadlines and limits. Virtual time costs little, so the defaults usually do.
        time_limit: In virtual seconds.
    """

    def __init__(
        self,
        hosts: int | None = _HOSTS,
        *,
        seed: int = 0,
        faults: Iterable[Fault] = (),
        settings: Settings | None = None,
        time_limit: float = _TIME_LIMIT,
    ) -> None:
        self._hosts = hosts if hosts is None else Extent(("hosts",), (hosts,)).nelements
        if not isinstance(seed, int):
            raise TypeError(f"a seed is an int, not {seed!r}")
        if not time_limit > 0:
            raise ValueError(f"time_limit must be more than 0 seconds, not {time_limit!r}")
        self._seed = seed
        self._faults = list(faults)
        for fault in self._faults:
            check_fits(fault, hosts)
        self._settings = settings
        self._time_limit = time_limit
        self._world: SimulatedWorld | None = None

    def __repr__(self) -> str:
        arguments = [f"hosts={self._hosts}", f"seed={self._seed}"]
        if self._faults:
            arguments.append(f"faults={self._faults!r}")
        if self._settings is not None:
            changed = attrs.asdict(self._settings, filter=lambda f, value: value != f.default)
            options = ", ".join(f"{name}={_literal(value)}" for name, value in changed.items())
            arguments.append(f"settings=Settings({options})")
        if self._time_limit != _TIME_LIMIT:
            arguments.append(f"time_limit={_literal(self._time_limit)}")
        return f"Simulation({', '.join(arguments)})"

    def run(self, program: Callable[..., Awaitable[T]], *args: object) -> T:
        """Run ``await program(hosts, *args)`` in a `trio.run` of its own, and return its result.

        Whatever is raised has notes with the timeline and the line that replays it.

        Raises:
            Stuck: The program deadlocked, or ran past the time limit.
            CheckFailed: A call was not settled exactly once, order did not hold, or something was
                left running.
        """

        async def main() -> T:
            async with self._open_hosts() as hosts:
                return await program(hosts, *args)

        def replay() -> str:
            names = (getattr(each, "__name__", None) or repr(each) for each in (program, *args))
            return f"{self!r}.run({', '.join(names)})"

        return self._execute(main, replay)

    def inject(self, *faults: Fault) -> None:
        """From the running program: strike now, or so many steps from now as ``at`` says."""
        for fault in faults:
            check_fits(fault, self._hosts)
        for fault in faults:
            self._running_world().plan(fault)

    def undo(self, fault: Fault) -> None:
        """From the running program: restart the host, or repair, release or restore the link."""
        check_fits(fault, self._hosts)
        if not isinstance(fault, LastingFault):
            raise TypeError(f"{fault!r} does not last, and so cannot be undone")
        self._running_world().undo(fault)

    def attach(
        self, settings: Settings | None = None
    ) -> contextlib.AbstractAsyncContextManager[HostMesh]:
        """From the running program: attach to the hosts once more, as `HostMesh.attach` would."""
        urls = [f"ws://{machine_name(rank)}" for rank in range(self._hosts or 0)]
        return HostMesh.attach(urls, key=self._running_world().key, settings=settings)

    def timeline(self) -> str:
        """Return the calls, answers, deaths, faults and log records of the latest run."""
        return "\n".join(timeline(self._latest_world().history))

    def statistics(self) -> Statistics:
        """Return counts for the latest run, which may still be going on."""
        world = self._latest_world()
        history = world.history
        arrivals = [
            arrived
            for _, _, process, _, arrived, _ in history.frames
            if process is world.controller
        ]
        received, steps = sum(arrivals), history.steps - history.first_step
        sent = len(arrivals) - received
        return Statistics(world.agenda.now(), steps, sent, received, len(world.struck))

    def _latest_world(self) -> SimulatedWorld:
        if self._world is None:
            raise RuntimeError("this simulation has not run yet")
        return self._world

    def _running_world(self) -> SimulatedWorld:
        if not trio.lowlevel.in_trio_run() or _running.get() is not self:
            raise RuntimeError("this works only from a task of the running simulation")
        return self._latest_world()

    @contextlib.asynccontextmanager
    async def _open_hosts(self) -> AsyncIterator[HostMesh]:
        history, settings = self._running_world().history, self._settings
        opening = self.attach(settings) if self._hosts else HostMesh.local(settings=settings)
        async with opening as hosts:
            history.first_step = history.steps
            self.inject(*self._faults)
            yield hosts

    def _execute(
        self,
        main: Callable[[], Awaitable[T]],
        replay: Callable[[], str],
        instruments: Sequence[trio.abc.Instrument] = (),
    ) -> T:
        clock, history = trio.testing.MockClock(autojump_threshold=0), History()
        with (
            _determinism.seeded_scheduler(self._seed),
            _determinism.seeded(cast(Any, random), self._seed),
            _determinism.without_automatic_collection(),
            _determinism.without_free_threads(),
            virtual_sleep(),
            _logging_to(history, clock),
        ):
            result = trio.run(
                functools.partial(self._main, main, clock, history),
                clock=clock,
                instruments=[Creep(clock), *instruments],
                # Or Ctrl-C could land in a proc, and count as one more fault.
                restrict_keyboard_interrupt_to_checkpoints=True,
            )
        if isinstance(result, outcome.Error):
            result.error.add_note("\n".join(["", *abridged(timeline(history), _LINES_IN_A_REPORT)]))
            result.error.add_note(f"\nReplay with: {replay()}")
            reraise(result.error)
        return cast(T, result.unwrap())

    async def _main(
        self, main: Callable[[], Awaitable[T]], clock: trio.testing.MockClock, history: History
    ) -> outcome.Outcome[Any]:
        _running.set(self)
        settings = self._settings or Settings()
        make = functools.partial(SimulatedWorld, clock=clock, seed=self._seed, history=history)
        async with open_world(make) as world:
            self._world = world
            trio.lowlevel.spawn_system_task(world.agenda.run)
            controller_platform.set(lambda: TaskControllerPlatform(_calling_process(world)))
            result = await self._run_controller(world, main, settings)
            broken = [] if world.stuck else await _checks.leftovers(world, settings)
            history.close()
        if world.stuck is not None and not any(each.error for each in history.processes):
            return outcome.Error(world.stuck)
        if broken := [*_checks.broken_guarantees(history), *broken]:
            failure = CheckFailed("\n".join(broken))
            failure.__context__ = world.stuck or getattr(result, "error", None)
            return outcome.Error(failure)
        return result

    async def _run_controller(
        self, world: SimulatedWorld, main: Callable[[], Awaitable[T]], settings: Settings
    ) -> outcome.Outcome[Any]:
        result: outcome.Outcome[Any] = outcome.Value(None)

        async def run() -> None:
            nonlocal result
            captured = await outcome.acapture(main)
            if world.controller.alive:
                result = captured

        world.internet.machine("controller")
        for listening in [world.boot(machine_name(rank)) for rank in range(self._hosts or 0)]:
            await listening.wait()
        world.controller = TaskProcess(world, "controller", "controller", None)
        world.controller.start(run)
        async with open_hidden_nursery() as nursery:
            nursery.start_soon(watch, world, _checks.time_to_notice(settings), self._time_limit)
            await world.controller.exited.wait()
            nursery.cancel_scope.cancel()
        return result


def _literal(value: object) -> str:
    return "float('inf')" if value == math.inf else repr(value)


def _calling_process(world: SimulatedWorld) -> TaskProcess:
    task = trio.lowlevel.current_task()
    while task.parent_nursery not in (None, world.nursery):
        assert task.parent_nursery is not None
        task = task.parent_nursery.parent_task
    return next(each for each in world.processes if each.task is task)


@contextlib.contextmanager
def _logging_to(history: History, clock: trio.abc.Clock) -> Iterator[None]:
    class Recorder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            history.note(clock.current_time(), f"{record.levelname}: {record.getMessage()}")

    logger.addHandler(recorder := Recorder(logging.WARNING))
    try:
        yield
    finally:
        logger.removeHandler(recorder)


def current_simulation() -> Simulation:
    """Return the simulation in which the calling task runs."""
    if not trio.lowlevel.in_trio_run() or (simulation := _running.get()) is None:
        raise RuntimeError("this works only from a task of a running simulation")
    return simulation
