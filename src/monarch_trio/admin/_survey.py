"""Puts together what daemons, procs and owners say. Each may be the only one able to speak."""

import collections
import functools
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import trio
from msgspec.structs import replace

from .._host.census import ProcFacts
from .._linux import Usage
from .._mesh.host_mesh import HostMesh
from .._runtime.meter import Activity
from .._runtime.node import Node
from .._wire import messages as wire
from ._model import Actor, Frame, Host, HostState, Mesh, Proc, Running, Stack, State, Status
from ._polls import Poll
from ._probe import Report, label_of, probe
from ._stacks import make_frame, parse_dump

_SHORTEST_CPU_SAMPLE = 0.5  # the kernel counts in hundredths of a second
_FAILURES_SHOWN = 50


class Surveyor:
    def __init__(self, host_meshes: Sequence[HostMesh], telemetry_url: str | None) -> None:
        by_node = collections.defaultdict(list)
        for mesh in host_meshes:
            by_node[mesh._node].append(mesh)
        self._districts = [_District(node, meshes) for node, meshes in by_node.items()]
        self._telemetry_url = telemetry_url
        self._lock = trio.Lock()

    async def survey(
        self, *, stacks: bool = False, proc: str | None = None
    ) -> tuple[Status, list[Stack]]:
        """With ``stacks``, collect those of one proc, or of all."""
        status, found = Status(telemetry_url=self._telemetry_url), list[Stack]()
        async with self._lock:
            for district in self._districts:
                found += await district.refresh(stacks, proc)
                district.describe(status)
        status.meshes = list({mesh.id: mesh for mesh in status.meshes}.values())
        failures = {failure.id: failure for failure in status.failures}.values()
        status.failures = sorted(failures, key=lambda each: each.seconds_ago)[:_FAILURES_SHOWN]
        members = status.members
        waits = (replace(w, targets=[t for t in w.targets if t in members]) for w in status.waits)
        status.waits = [wait for wait in waits if wait.targets and wait.waiter in members]
        return status, [stack for stack in found if stack.proc in members]


class _District:
    """The host meshes that share a controller."""

    def __init__(self, node: Node, meshes: list[HostMesh]) -> None:
        self._node = node
        self._meshes = meshes
        self._hosts = Poll[list[ProcFacts]](node, _unpickle)
        self._nodes = Poll[Report](node, node.decode)
        self._dumps = Poll[dict[str, dict[int, str]]](node, _unpickle)
        self._samples: dict[str, tuple[Usage, float]] = {}
        self._owned: dict[str, list[Actor]] = {}

    def _ranks(self) -> Iterator[tuple[HostMesh, int, wire.HostInfo]]:
        """A host that is in several meshes counts for the first."""
        seen = set()
        for mesh in self._meshes:
            for rank, at in enumerate(mesh.region.ranks):
                if (host := mesh._hosts[at]).id not in seen:
                    seen.add(host.id)
                    yield mesh, rank, host

    # Asking

    async def refresh(self, stacks: bool, proc: str | None) -> list[Stack]:
        node = self._node
        if not node.closed:
            await self._hosts.ask([host.id for _, _, host in self._ranks()], wire.Census)
        if node.closed:
            return []
        alive = [node.controller] + [
            facts.address
            for host, census in self._hosts.answers.items()
            for facts in census
            if facts.pid is not None and self._host_state(host) == "up"
        ]
        wanted = frozenset(each for each in alive if stacks and proc in (None, each))
        payload, blob = node.codec.encode_code((probe, (wanted,)), "the admin view's probe")
        await self._nodes.ask(alive, functools.partial(wire.Invoke, payload=payload), blob)
        found = [
            # Only the controller has the source of a notebook, or of a script on another host.
            replace(stack, frames=[f if f.source else _with_source(f) for f in stack.frames])
            for address, report in self._fresh_reports().items()
            for stack in report.stacks
            if address in wanted
        ]
        return found + await self._dump(sorted(wanted & self._nodes.owing.keys()))

    async def _dump(self, stuck: list[str]) -> list[Stack]:
        if not stuck or self._node.closed:
            return []
        order = functools.partial(wire.DumpStacks, procs=stuck)
        self._dumps.answers.clear()
        # The daemons give up on a proc after as long as we would give up on them.
        await self._dumps.ask(wire.by_host(stuck), order, patience=2)
        dumps = (item for answer in self._dumps.answers.values() for item in answer.items())
        return [stack for address, dump in dumps for stack in parse_dump(address, dump)]

    def _fresh_reports(self) -> dict[str, Report]:
        nodes = self._nodes
        return {
            address: report
            for address, report in nodes.answers.items()
            if address not in nodes.owing and address not in nodes.refusals
        }

    # Telling

    def describe(self, status: Status) -> None:
        if not self._node.closed:
            self._describe_nodes(status)
        for mesh, rank, host in self._ranks():
            name = "hosts" if mesh._whole is None else mesh._whole.name
            mesh_id = f"{mesh._id:x}.{[*map(id, self._meshes)].index(id(mesh))}"
            status.meshes.append(Mesh(mesh_id, "host", name, list(mesh.extent.items())))
            label, state = label_of(name, mesh.extent.point(rank)), self._host_state(host.id)
            census = self._hosts.answers.get(host.id, [])
            if self._node.closed or (mesh._whole and mesh._whole.ended.is_set()):
                state, census = "stopped", []
            procs = [self._proc(facts, state, status) for facts in census]
            status.hosts.append(Host(host.id, mesh_id, rank, label, host.name, state, procs))
        shown = {proc.id for proc in status.procs}
        self._samples = {key: each for key, each in self._samples.items() if key in shown}

    def _describe_nodes(self, status: Status) -> None:
        owned = collections.defaultdict(list)
        for report in self._nodes.answers.values():
            status.meshes += report.meshes
            status.failures += report.failures
            for address, actor in report.owned:
                owned[address].append(actor)
        self._owned = owned
        status.waits += (wait for each in self._fresh_reports().values() for wait in each.waits)
        address = self._node.controller
        controller = Proc(address, address, 0, "controller", "idle")
        if own := self._nodes.answers.get(address):
            self._measure(controller, own.usage)
        self._fill(controller)
        status.meshes.append(Mesh(address, "proc", "controller", []))
        status.controllers.append(controller)

    def _host_state(self, host: str) -> HostState:
        if host in self._hosts.refusals:
            return "lost"
        return "silent" if host in self._hosts.owing else "up"

    def _proc(self, facts: ProcFacts, host: HostState, status: Status) -> Proc:
        point, mesh = wire.unpack_point(facts.point), f"{facts.mesh:x}"
        status.meshes.append(Mesh(mesh, "proc", facts.mesh_name, list(point.extent.items())))
        label = label_of(facts.mesh_name, point)
        proc = Proc(facts.address, mesh, point.rank, label, _state(facts, host), facts.pid)
        proc.restarts = facts.restarts
        proc.last_exit = facts.cause.summary if facts.cause else None
        if facts.usage is not None and host == "up":
            self._measure(proc, facts.usage)
        self._fill(proc)
        if proc.state == "stuck":
            for actor in proc.actors:
                actor.running = _running(actor, facts.activities)
        return proc

    def _measure(self, proc: Proc, usage: Usage) -> None:
        """CPU load is that since the last look, or else since the process began."""
        earlier, percent = self._samples.get(proc.id, (None, 0.0))
        if earlier is None or earlier.pid != usage.pid:
            earlier, percent = Usage(usage.pid, 0, 0, 0), 0.0
        if (seconds := usage.age - earlier.age) >= _SHORTEST_CPU_SAMPLE:
            percent = 100 * (usage.cpu_seconds - earlier.cpu_seconds) / seconds
            self._samples[proc.id] = usage, percent
        proc.pid, proc.memory_bytes = usage.pid, usage.memory
        proc.cpu_seconds, proc.cpu_percent = usage.cpu_seconds, percent

    def _fill(self, proc: Proc) -> None:
        """Add what a proc says of itself, or its silence does, and its actors."""
        report, alive = self._nodes.answers.get(proc.id), proc.state in ("idle", "stopping")
        if alive and (since := self._nodes.owing.get(proc.id)) is not None:
            proc.state, proc.stuck_seconds = "stuck", trio.current_time() - since
        elif alive and (report is None or proc.id in self._nodes.refusals):
            proc.state = "unknown"
        elif proc.state == "idle" and report is not None and not report.bootstrapped:
            proc.state = "starting"
        proc.actors = _merge(self._owned.get(proc.id, []), report.actors if report else [])
        if proc.state not in ("idle", "starting", "stopping"):
            proc.actors = [_unheard(actor, proc.state) for actor in proc.actors]
        elif proc.state == "idle" and any(each.state == "busy" for each in proc.actors):
            proc.state = "busy"


def _merge(by_owners: list[Actor], by_themselves: list[Actor]) -> list[Actor]:
    actors = {actor.id: actor for actor in by_owners}
    for actor in by_themselves:
        known = actors.get(actor.id, actor)
        state = "failed" if known.state == "failed" else actor.state
        actors[actor.id] = replace(actor, restarts=known.restarts, state=state)
    return list(actors.values())


def _unheard(actor: Actor, state: State) -> Actor:
    """Its counts are the last that were heard. What was running then may be long over."""
    state = "failed" if actor.state == "failed" else state
    return replace(actor, state=state, queue_depth=None, running=[])


def _running(actor: Actor, activities: list[Activity]) -> list[Running]:
    own = (Running(x.endpoint, x.seconds) for x in activities if f"{x.mesh:x}" == actor.mesh)
    return sorted(own, key=lambda each: each.seconds, reverse=True)


def _state(facts: ProcFacts, host: HostState) -> State:
    if host != "up":
        return "unknown" if host == "silent" else "failed"
    if facts.pid is not None:
        return "stopping" if facts.ending else "idle"
    if facts.expected:
        return "starting" if facts.cause is None else "restarting"
    return "stopped" if facts.cause and facts.cause.kind == "stopped" else "failed"


def _unpickle(payload: bytes, _: object) -> Any:
    return pickle.loads(payload)


def _with_source(frame: Frame) -> Frame:
    return make_frame(frame.file, frame.line, frame.function)
