"""The meshes that a node owns, and what happens when they lose ranks."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import trio

from .._errors import MeshFailure, logger
from .._supervision import Restart
from .._wire.messages import Cause, Failed, Inquire, Reprieve, Stop
from .meter import clock
from .ownership import Owned, Phase

if TYPE_CHECKING:
    from .node import Node
    from .switchboard import Handler, Peer


def bases_of(mesh: Owned) -> Iterator[Owned]:
    while mesh.base is not None:
        mesh = mesh.base
        yield mesh


class Inquest:
    """Asks the supervisors of the meshes that one cause has struck, innermost first.

    A death strikes an actor mesh, its proc mesh and perhaps their host mesh at once. Whoever deals
    with it does so for the meshes below and above too, unless their own handler has declined.
    """

    def __init__(self, failures: dict[Owned, MeshFailure], restarted: list[Owned]) -> None:
        self.scope = trio.CancelScope()
        self.closed = trio.Event()
        self._failures = failures
        self._dealt = list(restarted)
        self._declined: list[Owned] = []

    def open(self, node: Node) -> None:
        if any(_handler(mesh) or _has_supervisor(mesh) for mesh in self._failures):
            for mesh in self._failures:
                mesh.inquests[self] = None
            next(iter(self._failures)).variables.run(node.start_task, self._hear)
        else:
            self._conclude()

    async def _hear(self) -> None:
        try:
            with self.scope:
                for mesh, failure in self._failures.items():
                    if handler := _handler(mesh):
                        await self._ask(mesh, handler, failure)
                await self._ask_owners()
        finally:
            self._conclude()
            for mesh in self._failures:
                del mesh.inquests[self]
            self.closed.set()

    async def _ask_owners(self) -> None:
        asked = []
        # An owner hears once, of the outermost of its meshes, which is where the cause lies.
        for mesh, failure in reversed(self._failures.items()):
            owner = mesh.supervisor
            if _has_supervisor(mesh) and owner not in asked and not self._is_absolved(mesh):
                assert owner is not None
                asked.append(owner)
                await self._ask(mesh, owner.supervise, failure)
                if mesh in self._dealt:
                    self._dealt += (each for each in self._failures if each.supervisor is owner)

    async def _ask(self, mesh: Owned, handler: Any, failure: MeshFailure) -> None:
        try:
            verdict = await handler(failure)
        except Exception as error:
            verdict = False
            if error is not failure:
                error.__context__ = error.__context__ or failure
                mesh.error = error
        (self._dealt if verdict is True else self._declined).append(mesh)

    def _is_absolved(self, mesh: Owned) -> bool:
        if mesh.error is not None:
            return False
        if mesh in self._dealt:
            return True
        if mesh in self._declined or isinstance(mesh.policy, Restart):
            # Its own policy has passed the failure on, so only those further out can stop it.
            return any(base in self._dealt and _handler(base) for base in bases_of(mesh))
        return any(
            mesh in bases_of(each) or (each in bases_of(mesh) and each in self._failures)
            for each in self._dealt
        )

    def _conclude(self) -> None:
        for mesh, failure in reversed(self._failures.items()):
            if not self._is_absolved(mesh):
                mesh.fail(failure)


def _handler(mesh: Owned) -> Any:
    return None if isinstance(mesh.policy, Restart) else mesh.policy


def _has_supervisor(mesh: Owned) -> bool:
    cell = mesh.supervisor
    return cell is not None and cell.exit_error is None and bool(cell.hook("__supervise__"))


class Registry:
    def __init__(self, node: Node) -> None:
        self._node = node
        self.owned: dict[int, Owned] = {}
        """Oldest first, so bases come before their tenants."""
        self.history: collections.deque[tuple[float, MeshFailure]] = collections.deque(maxlen=50)
        """The latest failures and their times, for the admin view."""

    def handlers(self) -> dict[type, Handler]:
        return {Failed: self._on_failed, Inquire: self._on_inquire}

    def _on_failed(self, peer: Peer, failed: Failed, _: None) -> None:
        if (mesh := self.owned.get(failed.mesh)) is None:
            logger.error("an actor failed after its mesh had ended: %s", failed.cause.summary)
        elif mesh.base is None or peer.address not in mesh.base.condemned:
            self.report({mesh: [peer.address]}, failed.cause, None)

    def _on_inquire(self, peer: Peer, inquire: Inquire, _: None) -> None:
        mesh = self.owned.get(inquire.mesh)
        if mesh is None or mesh.phase > Phase.RUNNING or peer.address in mesh.written_off:
            peer.send(Stop(0, inquire.mesh, abandon=True))

    def on_death(self, addresses: Mapping[str, None], cause: Cause, reprieve: Reprieve) -> None:
        struck = {}
        for mesh in self.owned.values():
            if dead := [each for each in addresses if each in mesh.ranks]:
                mesh.dead.update(dict.fromkeys(dead, reprieve))
                struck[mesh] = sorted(dead, key=mesh.ranks.__getitem__)
                mesh.on_death(struck[mesh], cause)
        if cause.kind != "stopped" or reprieve:
            self.report(struck, cause, reprieve)

    def report(
        self, struck: Mapping[Owned, list[str]], cause: Cause, reprieve: Reprieve | None
    ) -> None:
        """Restart, supervise or fail the meshes that have lost ranks, given bases first."""
        failures: dict[Owned, MeshFailure] = {}
        restarted: list[Owned] = []
        for mesh, addresses in struck.items():
            lost = [a for a in addresses if a not in mesh.written_off and a not in mesh.condemned]
            if not lost:
                continue
            if cause.kind != "stopped" and mesh.base not in struck:
                self.history.append((clock(), mesh.failure_of(lost, cause)))
            if mesh.base in failures:
                reprieve = Reprieve.NONE
            if mesh.can_restart() and mesh.wants_restart(reprieve):
                mesh.restart(lost)
                restarted.append(mesh)
                continue
            mesh.written_off.update(lost)
            mesh.give_up(lost, cause)
            failure = mesh.failure_of(lost, cause)
            if mesh.phase is Phase.ABANDONED and cause.kind in ("overdue", "stopped"):
                if cause.kind == "overdue" and not (mesh.base and mesh.base in struck):
                    logger.warning("%s", failure.headline)
            elif mesh.phase is Phase.STARTING or mesh.failure is not None:
                mesh.fail(failure)
            elif cause.kind != "stopped" or mesh.phase is Phase.RUNNING:
                failures[mesh] = failure
        if failures:
            Inquest(dict(reversed(failures.items())), restarted).open(self._node)
