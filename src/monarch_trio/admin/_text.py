"""The view as text for a terminal."""

import collections
import graphlib
import itertools
from collections.abc import Iterable, Iterator, Sequence

from ._model import Actor, Frame, Member, Proc, Stack, Status, Wait

_FAILURES_SHOWN = 5


def _join(lines: Iterable[str]) -> str:
    """Names and messages are users' text, which must not reach a terminal as control codes."""
    return "".join(
        "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line) + "\n"
        for line in lines
    )


def _duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60), ("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds * 1e6:.0f} us"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


# The tree


def render_status(status: Status) -> str:
    rows = [row for proc in status.controllers for row in _proc_rows(proc, "")]
    for host in status.hosts:
        rows.append((f"host {host.label}", host.state, [host.name]))
        rows += (row for proc in host.procs for row in _proc_rows(proc, "  proc "))
    width = min(60, max(len(row[0]) for row in rows))
    lines = [
        f"{who:{width}}  {state:10}  {', '.join(facts)}".rstrip() for who, state, facts in rows
    ]
    if status.failures:
        lines += ["", "Recent failures"]
    for failure in status.failures[:_FAILURES_SHOWN]:
        first, *rest = failure.headline.split("\n")
        lines += [f"  {_duration(failure.seconds_ago)} ago: {first}", *(f"  {x}" for x in rest)]
    if status.telemetry_url:
        lines += ["", f"Telemetry: {status.telemetry_url}"]
    return _join(lines)


def _proc_rows(proc: Proc, prefix: str) -> Iterator[tuple[str, str, list[str]]]:
    facts = [] if proc.pid is None else [f"pid {proc.pid}"]
    if proc.memory_bytes is not None:
        facts += [f"{proc.memory_bytes / 2**20:,.0f} MiB", f"{proc.cpu_percent:.0f}% CPU"]
    if proc.restarts:
        facts.append(_count(proc.restarts, "restart"))
    if proc.stuck_seconds is not None:
        facts.append(f"no answer for {_duration(proc.stuck_seconds)}")
    if proc.last_exit is not None:
        facts.append(proc.last_exit)
    yield prefix + proc.label, proc.state, facts
    for actor in proc.actors:
        yield f"{'    ' if prefix else '  '}actor {actor.label}", actor.state, _actor_facts(actor)


def _actor_facts(actor: Actor) -> list[str]:
    facts = [f"in {each.endpoint}() for {_duration(each.seconds)}" for each in actor.running[:1]]
    if len(actor.running) > 1:
        facts.append(f"{len(actor.running) - 1:,} more running")
    if actor.queue_depth:
        facts.append(f"{actor.queue_depth:,} queued")
    if calls := sum(each.calls for each in actor.endpoints):
        mean = sum(each.total_seconds for each in actor.endpoints) / calls
        facts.append(f"{_count(calls, 'call')} of {_duration(mean)} on average")
    if errors := sum(each.errors for each in actor.endpoints):
        facts.append(_count(errors, "error"))
    if actor.restarts:
        facts.append(_count(actor.restarts, "restart"))
    return facts


# Why it hangs


def render_stacks(status: Status, stacks: Sequence[Stack], *, everything: bool) -> str:
    return _join(_Diagnosis(status).lines(stacks, everything))


class _Diagnosis:
    def __init__(self, status: Status) -> None:
        self._status = status
        self._members = status.members
        self._names = {mesh.id: mesh.name for mesh in status.meshes}

    def lines(self, stacks: Sequence[Stack], everything: bool) -> Iterator[str]:
        yield "Who waits for whom"
        yield from [f"  {line}" for line in self._waits()] or ["  No call is waiting."]
        if circle := self._circle():
            yield f"  Deadlock: {' -> '.join(circle)}"
        for host in self._status.hosts:
            if host.state != "up":
                yield f"  Host {host.label} ({host.name}) is {host.state}."
        yield from self._places(stacks, everything)

    def _who(self, ids: Iterable[str]) -> str:
        by_mesh: dict[str, list[Member]] = collections.defaultdict(list)
        for each in dict.fromkeys(ids):
            by_mesh[self._members[each].mesh].append(self._members[each])
        return " and ".join(
            members[0].label
            if len(members) == 1
            else f"{self._names[mesh]} ranks {_spans(each.rank for each in members)}"
            for mesh, members in by_mesh.items()
        )

    def _waits(self) -> Iterator[str]:
        groups: dict[object, list[Wait]] = collections.defaultdict(list)
        for wait in self._status.waits:
            groups[self._members[wait.waiter].mesh, wait.endpoint, *wait.targets].append(wait)
        for waits in sorted(groups.values(), key=_longest, reverse=True):
            waiters, endpoint = self._who(each.waiter for each in waits), waits[0].endpoint
            what = "room in a full queue"
            if endpoint is not None:
                calls = _count(sum(each.calls for each in waits), "call")
                what = f"{calls} to {endpoint}(), for {_duration(_longest(waits))}"
            yield f"{waiters} -> {self._who(waits[0].targets)}: {what}"

    def _circle(self) -> list[str]:
        waiters = collections.defaultdict(list)
        for wait in self._status.waits:
            for target in wait.targets if wait.exclusive else ():
                waiters[target].append(wait.waiter)
        try:
            graphlib.TopologicalSorter(waiters).prepare()
        except graphlib.CycleError as error:
            return [self._members[each].label for each in error.args[1]]
        return []

    def _places(self, stacks: Sequence[Stack], everything: bool) -> Iterator[str]:
        places: dict[tuple[Frame, ...], list[str]] = collections.defaultdict(list)
        for stack in stacks:
            if frames := tuple(each for each in stack.frames if everything or not each.internal):
                places[frames].append(stack.proc)
        for frames, procs in sorted(places.items(), key=lambda place: self._innocence(place[1])):
            stuck = [each for each in procs if self._members[each].state == "stuck"]
            note = " (stuck)" if stuck == procs else f" (stuck: {self._who(stuck)})" * bool(stuck)
            times = f", {len(procs):,} tasks or threads" * (len(procs) > len(set(procs)))
            yield from ("", f"{self._who(procs)}{times}{note}")
            for frame in frames:
                yield f"  {frame.file}:{frame.line} in {frame.function}"
                if frame.source:
                    yield f"    {frame.source}"
        yield from self._nowhere({proc for procs in places.values() for proc in procs}, stacks)

    def _innocence(self, procs: list[str]) -> tuple[bool, bool, int]:
        """The cause is usually a stuck rank, or else the odd one out."""
        first = self._members[procs[0]]
        return first.state != "stuck", first in self._status.controllers, len(set(procs))

    def _nowhere(self, placed: set[str], stacks: Sequence[Stack]) -> Iterator[str]:
        heard = {stack.proc for stack in stacks}
        groups = collections.defaultdict(list)
        for proc in self._status.procs:
            if proc.id not in placed:
                what = "in none of your code" if proc.id in heard else "no stack to be had"
                groups[f"{proc.state}, {what}"].append(proc.id)
        for what, procs in groups.items():
            yield from ("", f"{self._who(procs)}: {what}")


def _longest(waits: list[Wait]) -> float:
    return max(each.seconds or 0 for each in waits)


def _spans(ranks: Iterable[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(ranks)), lambda pair: pair[1] - pair[0])
    spans = ([rank for _, rank in run] for _, run in runs)
    return ", ".join(f"{span[0]}-{span[-1]}" if span[1:] else f"{span[0]}" for span in spans)
