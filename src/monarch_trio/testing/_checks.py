"""What must hold after every run, whatever the program and the faults."""

from __future__ import annotations

import collections
import traceback
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import trio

from .._inprocess.process import TaskProcess
from .._settings import Settings
from .._wire import messages as wire
from ._faults import KillProc
from ._history import History, Transit
from ._timeline import describe_call

if TYPE_CHECKING:
    from ._world import SimulatedWorld

_ANSWERS = frozenset(wire.Answer.__args__)
_FIRST_LOOK = 0.004


def time_to_notice(settings: Settings) -> float:
    """The longest that any fault of the network can go unnoticed."""
    return 5 * settings.liveness + 2 * settings.handshake + settings.terminate


def broken_guarantees(history: History) -> Iterator[str]:
    for process in history.processes:
        if process.error is not None:
            yield f"{process} crashed:\n{''.join(traceback.format_exception(process.error))}"
    transits = list(history.transits())
    yield from _disorder(history, transits)
    yield from _second_answers(history, transits)
    for sent in unsettled_calls(transits):
        # A proc may stop while a call that it has given up on is still running.
        if sent.process.role == "controller" and sent.process.status == 0:
            call, target = describe_call(sent.message), history.name_of(sent.target)
            yield f"the controller's call {call} to {target} was never settled"


def unsettled_calls(transits: Iterable[Transit]) -> Iterator[Transit]:
    """The calls with no answer, unless the caller heard of a death before the actor stopped."""
    stops: dict[int, Transit] = {}
    waiting: dict[TaskProcess, dict[str, dict[int, Transit]]]
    waiting = collections.defaultdict(lambda: collections.defaultdict(dict))
    for transit in transits:
        message, callees = transit.message, waiting[transit.process]
        kind = type(message)
        if not transit.arrived:
            if kind is wire.Call and message.id:
                callees[transit.target][message.id] = transit
            elif kind is wire.Stop and message.id and not message.hold:
                stops.setdefault(message.id, transit)
        elif kind in _ANSWERS:
            callees[transit.source].pop(message.id, None)
            if kind is wire.Reply and (stop := stops.get(message.id)):
                yield from _take_calls_before(stop, callees[transit.source])
        elif kind is wire.Died:
            callees.pop(message.source, None)
        elif kind is wire.Lost:
            for address in [each for each in callees if wire.host_of(each) == message.host]:
                del callees[address]
    for callees in waiting.values():
        for calls in callees.values():
            yield from calls.values()


def _take_calls_before(stop: Transit, calls: dict[int, Transit]) -> Iterator[Transit]:
    for sent in list(calls.values()):
        if sent.message.mesh == stop.message.mesh and sent.step < stop.step:
            yield calls.pop(sent.message.id)


def _second_answers(history: History, transits: Iterable[Transit]) -> Iterator[str]:
    answers = collections.Counter(
        (each.source, each.message.id)
        for each in transits
        if each.arrived and each.source and type(each.message) in _ANSWERS
    )
    for (source, _), count in answers.items():
        if count > 1:
            yield f"{history.name_of(source)} answered one request {count} times"


def _disorder(history: History, transits: Iterable[Transit]) -> Iterator[str]:
    """Each life of a receiver gets an unbroken stretch of a sender's messages, after the last's."""
    sent: dict[tuple[str, str, int], list[bytes]] = collections.defaultdict(list)
    arrived: dict[tuple[str, str, int], dict[TaskProcess, list[bytes]]] = {}
    lanes: dict[tuple[str, str, bytes], int] = {}
    for each in transits:
        if type(each.message) in (wire.Call, wire.Deliver):
            # A call that is delivered together with its cancellation has lost its envelope.
            lane = each.lane or lanes.get((each.source, each.target, each.frame), 0)
            key = each.source, each.target, lane
            if each.arrived:
                arrived.setdefault(key, {}).setdefault(each.process, []).append(each.frame)
            else:
                sent[key].append(each.frame)
                lanes[each.source, each.target, each.frame] = lane
    for key, lives in arrived.items():
        source, target, lane = key
        # With no lane, it is one machine's link, which the lives of the sender share.
        follows = _are_stretches_of if lane else _are_in_order_of
        if not follows(sent[key], list(lives.values())):
            names = f"from {history.name_of(source)} to {history.name_of(target)}"
            yield f"messages {names} were reordered, repeated or skipped"


def _are_stretches_of(whole: list[bytes], stretches: list[list[bytes]]) -> bool:
    start = 0
    for stretch in stretches:
        while whole[start : start + len(stretch)] != stretch:
            if (start := start + 1) > len(whole):
                return False
        start += len(stretch)
    return True


def _are_in_order_of(whole: list[bytes], stretches: list[list[bytes]]) -> bool:
    remaining = iter(whole)
    return all(frame in remaining for stretch in stretches for frame in stretch)


async def leftovers(world: SimulatedWorld, settings: Settings) -> list[str]:
    """What is still there once the program has ended."""
    if all(isinstance(fault, KillProc) for fault in world.struck) and world.living_procs():
        return [f"{proc} outlived its block" for proc in world.living_procs()]
    # A host that is cut off needs its lease to run out, and goodbyes take a moment anyway.
    pause = _FIRST_LOOK
    with trio.move_on_after(time_to_notice(settings)):
        while any(_still_there(world)):
            await trio.sleep(pause)
            pause *= 2
    return list(_still_there(world))


def _still_there(world: SimulatedWorld) -> Iterator[str]:
    for process in world.processes:
        if process.alive and (process.role == "proc" or process.parent is not None):
            yield f"{process} is still running"
    for process, daemon in world.daemons.items():
        if process.alive and daemon.hosts:
            yield f"the {process} still serves a controller"
    if count := world.internet.open_connections():
        yield f"{count} ends of connections are still open"
    for thread in world.threads:
        if thread.is_alive():
            yield f"the thread of {thread.name} is still running"
