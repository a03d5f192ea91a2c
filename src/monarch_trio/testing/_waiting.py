"""Notices a program that cannot go on, and says what each of its tasks waits for."""

from __future__ import annotations

import linecache
import math
import os
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import TYPE_CHECKING

import trio
from trio.lowlevel import Task

from .._inprocess.tasks import scopes_around, tree_of
from ._checks import unsettled_calls
from ._faults import Slow
from ._timeline import describe_call

if TYPE_CHECKING:
    from ._world import SimulatedWorld

_PLUMBING = {"trio", "contextlib", "threading", "outcome", "pytest_trio"}
_FOR_EVER_TICKING = ("monarch_trio._network.", "._report_progress")
_PLACES_SHOWN, _NAMES_SHOWN = 3, 4
_SECOND_LOOK = 0.0317
"""The first may catch a task between two deadlines. No program keeps so odd a beat."""


async def watch(world: SimulatedWorld, quiet: float, time_limit: float) -> None:
    """Trio never finds all tasks waiting without a deadline, since heartbeats go on."""
    with trio.move_on_at(time_limit):
        while True:
            steps = world.history.steps
            await trio.sleep(quiet)
            if _stands_still(world, steps):
                await trio.sleep(_SECOND_LOOK)
            if _stands_still(world, steps):
                world.give_up("deadlock: no message is on its way, and no task has a deadline")
                return
    world.give_up(f"the program has not ended within {time_limit:g} virtual seconds")


def _stands_still(world: SimulatedWorld, steps: int) -> bool:
    return world.history.steps == steps and not _has_prospects(world)


def _has_prospects(world: SimulatedWorld) -> bool:
    if any(isinstance(fault, Slow) for fault in world.lasting.values()):
        return True  # one transfer can take any time
    return any(thread.sleeping for thread in world.threads) or any(
        scope.deadline < math.inf
        for process in world.processes
        if process.task is not None
        for task in tree_of(process.task)
        if not any(part in task.name for part in _FOR_EVER_TICKING)
        for scope in scopes_around(task)
    )


def describe_waiting(world: SimulatedWorld) -> str:
    waiters: dict[str, dict[str, None]] = {}
    for who, what in _waits(world):
        waiters.setdefault(what, {})[who] = None
    return "\n".join(f"{_list(names)}: {what}" for what, names in waiters.items())


def _list(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return "; ".join(names[:_NAMES_SHOWN]) + more


def _waits(world: SimulatedWorld) -> Iterator[tuple[str, str]]:
    history = world.history
    for sent in sorted(unsettled_calls(history.transits()), key=lambda each: each.step):
        if sent.process.alive:
            yield (
                history.name_of(sent.target),
                f"no answer yet to {describe_call(sent.message)} from {sent.process}",
            )
    for process in world.processes:
        if process.role != "daemon" and process.alive and process.task is not None:
            for what in sorted(filter(None, map(_describe_task, tree_of(process.task)))):
                yield str(process), f"a task waits {what}"
    for thread in world.threads:
        if users := [each for each in thread.stack() if _is_the_users(each[0])]:
            yield thread.name, f"its thread waits at{_places(users)}"


def _describe_task(task: Task) -> str | None:
    frames = list(task.iter_await_frames())
    if users := [each for each in frames if _is_the_users(each[0])]:
        return f"at{_places(users)}"
    # Of the runtime's own tasks, only those that await another process are of interest.
    names = [frame.f_code.co_qualname for frame, _ in frames]
    if "Owned._live" in names and "Event.wait" not in names:
        return "in " + " > ".join(name for name in names if name.startswith("Owned"))
    return None


def _is_the_users(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package != "monarch_trio" and package not in _PLUMBING


def _places(frames: list[tuple[FrameType, int]]) -> str:
    return "".join(
        f"\n    {os.path.basename(code.co_filename)}:{line} in {code.co_qualname}: "
        + linecache.getline(code.co_filename, line).strip()
        for code, line in ((frame.f_code, line) for frame, line in frames[-_PLACES_SHOWN:])
    )
