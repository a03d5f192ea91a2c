"""Runs on the loop of each proc and of the controller, and describes that node."""

import os
from collections.abc import Iterator

import attrs

from .. import _linux
from .._runtime.cell import Cell
from .._runtime.context import Sender, current_node
from .._runtime.meter import TICK, clock, ticks
from .._runtime.node import Node
from .._runtime.owned_actors import OwnedActors
from .._runtime.ownership import Phase
from .._shape import Extent, Point
from ._latency import summarize
from ._model import Actor, Failure, Mesh, Running, Stack, State, Wait, actor_id
from ._stacks import own_stacks


@attrs.frozen
class Report:
    bootstrapped: bool
    usage: _linux.Usage
    meshes: list[Mesh]
    actors: list[Actor]
    """Those that live here."""
    owned: list[tuple[str, Actor]]
    """Those that this node owns, with their addresses: all that is known if they cannot speak."""
    waits: list[Wait]
    failures: list[Failure]
    stacks: list[Stack]


def label_of(name: str, point: Point) -> str:
    return f"{name}[{point}]" if point else name


def probe(want_stacks_of: frozenset[str]) -> Report:
    node = current_node()
    cells = [cell for cell in node.mailboxes.cells if cell.mailbox.cell in (cell, None)]
    owned = [mesh for mesh in node.registry.owned.values() if isinstance(mesh, OwnedActors)]
    return Report(
        node.mailboxes.bootstrapped.is_set(),
        _linux.usage_of(os.getpid()),
        [*map(_owned_mesh, owned), *map(_mesh_of, cells)],
        [_actor(cell) for cell in cells],
        [(address, _owned_actor(mesh, address)) for mesh in owned for address in mesh.ranks],
        [*_waits_for_replies(node), *_waits_for_room(node)],
        [
            Failure(f"{failure._cause.id:x}", clock() - moment, failure.headline, str(failure))
            for moment, failure in node.registry.history
        ],
        own_stacks(node.address) if node.address in want_stacks_of else [],
    )


def _mesh(mesh: int, name: str, extent: Extent, cls: type | None) -> Mesh:
    return Mesh(f"{mesh:x}", "actor", name, list(extent.items()), cls.__name__ if cls else None)


def _owned_mesh(mesh: OwnedActors) -> Mesh:
    return _mesh(mesh.id, mesh.name, mesh.extent, mesh._mesh.interface.cls)


def _mesh_of(cell: Cell) -> Mesh:
    instance, cls = cell.sender.instance, None if cell.actor is None else type(cell.actor)
    return _mesh(cell.mailbox.mesh, instance.name, instance.rank.extent, cls)


def _owned_actor(mesh: OwnedActors, address: str) -> Actor:
    state: State = "restarting" if mesh.restarts[address] else "starting"
    if address in mesh.written_off:
        state = "failed"
    elif mesh.phase > Phase.RUNNING:
        state = "stopped"
    rank = mesh.ranks[address]
    label = label_of(mesh.name, mesh.extent.point(rank))
    identity = actor_id(mesh.id, address), f"{mesh.id:x}", rank, label
    return Actor(*identity, state, mesh.restarts[address])


def _actor(cell: Cell) -> Actor:
    tallies, mesh = sorted(cell.meter.tallies.copy().items()), cell.mailbox.mesh
    running = sorted((since, name) for name, tally in tallies for since in tally.starts())
    state: State = "busy" if running or cell.queue else "idle"
    if cell.stopping:
        state = "stopping"
    elif cell._recipe is not None:
        state = "starting"
    return Actor(
        actor_id(mesh, cell.node.address),
        f"{mesh:x}",
        cell.sender.instance.rank.rank,
        cell.sender.label,
        state,
        queue_depth=len(cell.queue),
        running=[Running(name, (ticks() - since) * TICK) for since, name in running],
        endpoints=[summarize(name, tally) for name, tally in tallies],
    )


def _id_of(sender: Sender) -> str:
    address = sender.node.address
    return actor_id(sender.lineage[0], address) if sender.lineage else address


def _waits_for_replies(node: Node) -> list[Wait]:
    waits: dict[object, Wait] = {}
    for request in node.requests.values():  # oldest first
        if request.purpose is None:
            continue
        context, mesh, endpoint, since = request.purpose
        sender = context._sender
        key = sender, mesh, endpoint, *request.waiting
        if key not in waits:
            targets = [actor_id(mesh, address) for address in request.waiting]
            waits[key] = Wait(_id_of(sender), targets, endpoint, 0, clock() - since, False)
        waits[key].calls += 1
        if request.blocker is not None and sender.cell is not None:
            waits[key].exclusive |= request.blocker is sender.cell.engine.exclusive
    return list(waits.values())


def _waits_for_room(node: Node) -> Iterator[Wait]:
    for sender in (node.root._sender, *(cell.sender for cell in node.mailboxes.cells)):
        for mesh, account in list(sender.accounts.items()):
            wanted = {address for addresses in account.waiters.values() for address in addresses}
            if full := sorted(wanted & account.full):
                # A port is no member of any mesh, so its proc stands for it.
                targets = full if mesh in sender.outlets else [actor_id(mesh, a) for a in full]
                yield Wait(_id_of(sender), targets, None, len(account.waiters), None, False)
