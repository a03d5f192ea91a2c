"""One controller's procs on this host: their starts, their deadlines and their deaths."""

from __future__ import annotations

import collections
import functools
import signal
from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs
import trio

from .._wire import messages as wire
from .._wire.messages import Cause, Reprieve, host_of
from .output import Courier, ProcOutput
from .router import Terminal
from .seam import LaunchError, Process

if TYPE_CHECKING:
    from .host import Host


@attrs.define(eq=False)
class Life:
    process: Process
    ended: trio.Event = attrs.Factory(trio.Event)
    overdue: str | None = None
    """Why it is being killed, if it is."""
    dismissed: bool = False
    verdict: Cause | None = None
    """Why its owner has had it killed."""


@attrs.define(eq=False)
class Group:
    """The part of one proc mesh that is on this host."""

    owner: str
    order: wire.SpawnProcs
    terminals: dict[str, Terminal] = attrs.Factory(dict)
    launches: dict[trio.CancelScope, trio.Event] = attrs.Factory(dict)
    births: collections.Counter[str] = attrs.Factory(collections.Counter)
    ending: bool = False
    farewell: str = "its proc was stopped"


def _describe_status(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {each.value: each.name for each in signal.Signals}
    return f"killed by {names.get(-status, f'signal {-status}')}"


class Procs:
    def __init__(self, host: Host) -> None:
        self._host = host
        self.groups: dict[int, Group] = {}
        self.lives: dict[str, Life] = {}
        self._courier = Courier(host)
        self._protectors: dict[str, set[tuple[str, int]]] = {}

    # Starting

    def spawn(self, owner: str, order: wire.SpawnProcs) -> None:
        group = self.groups.setdefault(order.placement.id, Group(owner, order))
        order = self._host.workspace.adapt(order)
        for spec in order.procs:
            address = order.placement.address(spec.rank)
            terminal = group.terminals.setdefault(address, Terminal(address))
            self._host.router.terminals[address] = terminal
        scope = trio.CancelScope()
        group.launches[scope] = trio.Event()
        self._host.start_task(self._launch, group, order, scope)

    async def _launch(self, group: Group, order: wire.SpawnProcs, scope: trio.CancelScope) -> None:
        unborn = {spec.rank: order.placement.address(spec.rank) for spec in order.procs}

        def on_started(spec: wire.ProcSpec, process: Process) -> None:
            self._welcome(group, group.terminals[unborn.pop(spec.rank)], spec, process)

        cause = self._host.new_cause("stopped", group.farewell)
        try:
            with scope:
                await self._host.daemon.launcher.launch(order, on_started)
        except LaunchError as error:
            summary = f"could not be started on {self._host.info.name}: {error}"
            cause = self._host.new_cause("exited", summary, stderr=error.stderr)
        for address in unborn.values():
            reprieve = self._reprieve(group, address) if scope.cancel_called else Reprieve.NONE
            self._host.router.bury(group.terminals[address], cause, reprieve)
        group.launches.pop(scope).set()
        self._host.reply(group.owner, order.id)

    def _welcome(
        self, group: Group, terminal: Terminal, spec: wire.ProcSpec, process: Process
    ) -> None:
        host, order = self._host, group.order
        welcome = wire.Welcome(
            order.placement,
            order.name,
            spec.point,
            host.info,
            host.home,
            attrs.asdict(host.settings),
            order.python,
            order.logs,
            order.restartable,
            restarted=terminal.cause is not None,
            origin=order.origin,
        )
        process.link.send(wire.pack(welcome))
        host.router.plug_in(terminal, process.link)
        life = self.lives[terminal.address] = Life(process)
        group.births[terminal.address] += 1
        rank = str(wire.unpack_point(spec.point))
        output = ProcOutput(self._courier, order.name, rank, order.logs)
        host.start_task(process.link.serve)
        host.start_task(self._watch, group, terminal, life, output)

    # Deaths

    async def _watch(
        self, group: Group, terminal: Terminal, life: Life, output: ProcOutput
    ) -> None:
        status = await life.process.wait(output)
        stderr = output.finish()
        cause = life.verdict or self._cause(group, life, status, stderr)
        asked_by_owner = cause.kind == "stopped" and not life.dismissed
        reprieve = Reprieve.NONE if asked_by_owner else self._reprieve(group, terminal.address)
        del self.lives[terminal.address]
        self._host.router.bury(terminal, cause, reprieve)
        life.ended.set()
        self.on_node_death(terminal.address)

    def _cause(self, group: Group, life: Life, status: int, stderr: str) -> Cause:
        new_cause = self._host.new_cause
        exited = life.overdue is None and status == 0 and wire.EXITING in life.process.board()
        if exited or life.overdue == "":
            return new_cause("stopped", group.farewell)
        summary = _describe_status(status)
        return new_cause(
            "exited" if life.overdue is None else "overdue",
            summary if life.overdue is None else f"{summary} because {life.overdue}",
            host=self._host.info.name,
            pid=life.process.pid,
            exit_code=status if status >= 0 else None,
            signal=-status if status < 0 else None,
            stderr=stderr,
        )

    def _reprieve(self, group: Group, address: str) -> Reprieve:
        # An owner that has yet to reach a new proc will not be told, and so cannot restart it.
        if group.ending or group.owner not in group.terminals[address].watchers:
            return Reprieve.NONE
        if group.order.restartable:
            return Reprieve.MESH
        return Reprieve.TENANT if self._protectors.get(address) else Reprieve.NONE

    def protect(self, source: str, protect: wire.Protect) -> None:
        for address in protect.procs:
            if address in self._host.router.terminals:
                protectors = self._protectors.setdefault(address, set())
                (protectors.add if protect.wanted else protectors.discard)((source, protect.tenant))
        self._host.reply(source, protect.id)

    def condemn(self, _: str, condemn: wire.Condemn) -> None:
        if life := self.lives.get(condemn.proc):
            life.verdict = condemn.cause
            life.process.kill()

    def retire(self, _: str, retire: wire.Retire) -> None:
        for address in retire.procs:
            terminal = self._host.router.terminals.get(address)
            if terminal is not None and terminal.cause is not None:
                self._host.router.bury(terminal, terminal.cause, Reprieve.NONE)

    def on_node_death(self, address: str) -> None:
        self._orphan(address.__eq__)

    def on_host_lost(self, host: str) -> None:
        self._orphan(lambda address: host_of(address) == host)

    def _orphan(self, is_dead: Callable[[str], bool]) -> None:
        for protectors in self._protectors.values():
            protectors -= {each for each in protectors if is_dead(each[0])}
        for group in self.groups.values():
            if is_dead(group.owner):
                group.ending = True
                self._host.start_task(functools.partial(self._reap, group, kill="its owner died"))

    # Ending

    async def reap(self, source: str, reap: wire.ReapProcs) -> None:
        if group := self.groups.get(reap.mesh):
            await self._reap(group, hold=reap.hold, kill="" if reap.kill else None)
        self._host.reply(source, reap.id)

    async def reap_all(self, kill: str | None = None) -> None:
        while self.groups:
            async with trio.open_nursery() as nursery:
                for group in self.groups.values():
                    nursery.start_soon(functools.partial(self._reap, group, kill=kill))

    async def _reap(self, group: Group, *, hold: bool = False, kill: str | None = None) -> None:
        """``kill`` is the reason to grant no grace, and is empty if the owner asked for that."""
        group.ending |= not hold
        group.farewell = "its proc is being restarted" if hold else "its proc was stopped"
        for scope, done in list(group.launches.items()):
            scope.cancel()
            await done.wait()
        async with trio.open_nursery() as nursery:
            for address in group.terminals:
                if life := self.lives.get(address):
                    nursery.start_soon(self._dismiss, life, kill)
        if not hold and group.order.placement.id in self.groups:
            del self.groups[group.order.placement.id]
            self.retire("", wire.Retire(list(group.terminals)))
            for address in group.terminals:
                del self._host.router.terminals[address]
                self._protectors.pop(address, None)

    async def _dismiss(self, life: Life, kill: str | None) -> None:
        settings = self._host.settings
        life.dismissed = True
        if kill is None:
            life.process.link.send(wire.pack(wire.StopProc(abandon=True)))
            await _wait(life, settings.grace)
            tokens = () if life.ended.is_set() else life.process.board()
            if tokens and all(token < 0 for token in tokens):
                await _wait(life, settings.cleanup)
            await self._terminate(life, f"it went on for {settings.grace:g} s when abandoned")
        else:
            life.overdue = life.overdue or kill
            life.process.kill()
        await life.ended.wait()

    async def expire(self, source: str, expire: wire.Expire) -> None:
        if life := self.lives.get(expire.proc):
            await _wait(life, expire.seconds)
            if not life.ended.is_set() and expire.token in life.process.board():
                self._host.start_task(self._terminate, life, expire.what)
        if expire.id:
            busy = life is None or any(abs(each) == expire.token for each in life.process.board())
            self._host.reply(source, expire.id, busy)

    async def _terminate(self, life: Life, why: str) -> None:
        if not life.ended.is_set():
            life.overdue = why if life.overdue is None else life.overdue
            life.process.terminate()
            await _wait(life, self._host.settings.terminate)
            life.process.kill()


async def _wait(life: Life, seconds: float) -> None:
    with trio.move_on_after(seconds):
        await life.ended.wait()
