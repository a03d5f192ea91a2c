"""Shards that pass between a rank and the actors of its proc, by way of its desk."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import attrs
import trio

from .. import MeshFailure, context
from .._runtime.calls import Target
from .._runtime.errands import errand
from .._runtime.interface import Method
from .._shape import Region, ValueMesh
from .._wire.signature import Form
from ._active import active_mesh
from ._desk import Ticket, find_desk
from ._faults import Fault
from ._mesh import DeviceMesh
from ._outlines import Outline, agree
from ._parcels import Dress, join, split
from ._tensor import DistributedTensor, common_mesh, refuse_gradients


def _ranks_under(target: Target, mesh: DeviceMesh, what: str) -> tuple[int, ...]:
    """The ranks of `mesh` that are in the procs of these actors, in the actors' order."""
    procs = mesh.procs
    addresses = map(procs._placement.address, procs.region.ranks)
    ranks = dict(zip(addresses, mesh.region.ranks, strict=True))
    if not target.ranks.keys() <= ranks.keys():
        raise TypeError(
            f"{what} goes to actors that are not all on the procs of {mesh}: slice the actors,"
            " move the tensors with to_mesh(), or send what `await fetch_shard(...)` returns"
        )
    return tuple(ranks[address] for address in target.ranks)


def escort(target: Target, what: str, args: Any, kwargs: Any) -> object:
    """Have the ranks lend their shards to the next message, and return its arguments.

    Arguments are decoded at once, so an errand goes ahead of the message and does the waiting.
    """
    snapshot, tensors = split((args, kwargs), DistributedTensor, what)
    mesh = common_mesh(what, tensors)
    engine, ranks = mesh._engine, _ranks_under(target, mesh, what)
    origin, ids = engine.origin(what), [tensor._handle.id for tensor in tensors]
    ticket, sender = (target.mesh.id, origin[0]), target.mesh.node.context()._sender.id
    engine.outbox.put((ranks, "lend", origin, ticket, ids))
    engine.outbox.flush()
    threaded = target.mesh.interface.threaded
    collect = _collect_on_thread if threaded else _collect
    target.post(errand(what, is_async=not threaded), collect, engine.key, ticket, sender)
    return _Arguments(snapshot, sender, [Dress.of(tensor) for tensor in tensors])


async def _collect(_: object, key: str, ticket: Ticket, sender: int) -> None:
    # One place for each sender, so that the shards of a call that was dropped do not pile up.
    belongings = context()._sender.belongings
    belongings.pop(sender, None)
    with contextlib.suppress(trio.ClosedResourceError):  # which is for the message to raise
        desk = find_desk(key)
        await desk.wait(ticket)
        belongings[sender] = desk, desk.take(ticket)


def _collect_on_thread(*args: Any) -> None:
    context().run(_collect, *args)


@attrs.frozen
class _Arguments:
    """Loads in an actor as ``(args, kwargs)``, with the shards that have been collected."""

    snapshot: bytes
    sender: int
    dresses: Sequence[Dress]

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self.snapshot, self.sender, self.dresses)


def _unpack(snapshot: bytes, sender: int, dresses: Sequence[Dress]) -> Any:
    collected: Any = context()._sender.belongings.pop(sender, None)
    if collected is None:
        raise trio.ClosedResourceError("the device mesh closed before it gave up these shards")
    desk, shards = collected
    if isinstance(shards, Fault):
        raise desk.tell(shards).as_error()
    return join(snapshot, list(map(Dress.put_on, dresses, shards)))


async def call_and_keep(target: Target, method: Method, args: Any, kwargs: Any) -> Any:
    """What `Endpoint.rref` does."""
    label = method.signature.label
    what = f"{label}.rref()"
    if method.explicit_response_port:
        raise TypeError(f"{what} needs an endpoint that returns its result, not one with a port")
    method.signature.check(args, kwargs)
    mesh = _mesh_for_results(target, what, split((args, kwargs), DistributedTensor, what)[1])
    key, ticket = mesh._engine.key, (f"result {next(mesh._engine.numbers)}", 0)
    twin = errand(label, is_async=method.is_async, concurrent=method.concurrent)
    run = _keep_awaited if method.is_async else _keep_returned
    try:
        outlines = await target.call(
            twin, (run, _Keeper(key, ticket), method.name, args, kwargs), {}
        )
        outline = agree(f"the result of {what}", ValueMesh(target.extent, outlines))
        return outline.adopt(mesh, what, ticket)
    except BaseException:
        # In the actors' queues, so as to come after the results that are still being made.
        with contextlib.suppress(trio.ClosedResourceError, MeshFailure):
            target.post(errand(label, is_async=False), _discard, key, ticket)
        raise


def _mesh_for_results(target: Target, what: str, tensors: list[DistributedTensor]) -> DeviceMesh:
    refuse_gradients(what, tensors)
    mesh = common_mesh(what, tensors) if tensors else active_mesh()
    if mesh is None:
        raise RuntimeError(f"{what} needs a mesh: call it inside `with mesh.activate():`")
    mesh._engine.outbox.check_open()
    ranks = _ranks_under(target, mesh, what)
    return mesh if len(ranks) == len(mesh) else mesh._with_region(Region(target.extent, ranks))


@attrs.frozen
class _Keeper:
    key: str
    ticket: Ticket

    def keep(self, name: str, result: object) -> Outline:
        cell: Any = context()._sender.cell
        form: Form = cell.methods[name].signature.result
        form.check(result)
        outline, tensors = Outline.of(result, form.label)
        # Copies, as in any reply: the actor's next message may change what it has returned.
        copies = [tensor.clone() for tensor in tensors]
        find_desk(self.key).leave(self.ticket, outline.collector(copies))
        return outline


def _keep_returned(actor: object, keeper: _Keeper, name: str, args: Any, kwargs: Any) -> Outline:
    return keeper.keep(name, getattr(actor, name)(*args, **kwargs))


async def _keep_awaited(
    actor: object, keeper: _Keeper, name: str, args: Any, kwargs: Any
) -> Outline:
    return keeper.keep(name, await getattr(actor, name)(*args, **kwargs))


def _discard(_: object, key: str, ticket: Ticket) -> None:
    with contextlib.suppress(trio.ClosedResourceError):
        find_desk(key).discard(ticket[0])
