"""Shards on the move: between ranks, and to the controller."""

from __future__ import annotations

from typing import TYPE_CHECKING, SupportsIndex, TypeVar

import attrs
import torch
import trio
from torch import Tensor

from . import _numbers
from ._collectives import Members, Reduction
from ._parcels import Dress, join, split
from ._routes import Dims, labels_of, reduced_layout, reduction_groups, routes
from ._tensor import DistributedTensor, Handle, common_mesh, issue, refuse_gradients, wrap

if TYPE_CHECKING:
    from ._mesh import DeviceMesh

T = TypeVar("T")


def _groups(mesh: DeviceMesh, dims: tuple[str, ...]) -> list[Members]:
    groups = reduction_groups(mesh.region, dims)
    mesh._engine.require_groups(groups)
    return groups


def reduce(
    tensor: DistributedTensor, dims: Dims, reduction: Reduction, scatter: bool
) -> DistributedTensor:
    refuse_gradients("reduce()", [tensor])
    handle, mesh, dims = tensor._handle, tensor.mesh, labels_of(dims)
    layout = reduced_layout(handle.layout, mesh.size(dims), reduction, scatter)
    operands = handle.id, _groups(mesh, dims), reduction, scatter
    return issue(mesh, "reduce()", "reduce", *operands, outputs=[layout])[0]


def reduce_in_place(tensor: DistributedTensor, dims: Dims, reduction: Reduction) -> None:
    refuse_gradients("reduce_()", [tensor])
    handle, mesh, dims = tensor._handle, tensor.mesh, labels_of(dims)
    if reduction == "stack":
        raise ValueError("cannot stack in place, since the result is larger: use reduce()")
    layout = reduced_layout(handle.layout, mesh.size(dims), reduction, scatter=False)
    steps = zip(layout.shape, handle.layout.strides, strict=True)
    if any(size > 1 and not stride for size, stride in steps):
        raise ValueError("cannot reduce an expanded tensor in place: use reduce()")
    operands = handle.id, _groups(mesh, dims), reduction
    issue(mesh, "reduce_()", "reduce_in_place", *operands, written=[handle])
    note_writes([tensor])


def note_writes(tensors: list[DistributedTensor]) -> None:
    """Account for writes that torch's dispatcher did not see."""
    _numbers.forget(tensors)
    torch.autograd.graph.increment_version(tensors)


@attrs.frozen(eq=False)
class TensorSlice:
    """Some shards of a distributed tensor, chosen to be sent."""

    tensor: DistributedTensor
    mesh: DeviceMesh

    def to_mesh(self, mesh: DeviceMesh) -> DistributedTensor:
        """Copy each shard to the ranks of `mesh` that have the same coordinates, by name.

        A dimension that only `mesh` has is a broadcast.
        """
        refuse_gradients("to_mesh()", [self.tensor])
        source, engine = self.tensor._handle, self.mesh._engine
        if getattr(mesh, "_engine", None) is not engine:
            raise TypeError(
                f"cannot send to {mesh!r}: the target must be a DeviceMesh from the same"
                " open_device_mesh() block; open one on all the procs, and slice it"
            )
        ways = routes(self.mesh.region, mesh.region)
        engine.require_groups(route.members for route in ways)
        target, layout = next(engine.numbers), source.layout.contiguous(source.layout.shape)
        ranks = frozenset((*self.mesh.region.ranks, *mesh.region.ranks))
        origin = engine.origin("to_mesh()")
        engine.outbox.put((ranks, "move", origin, source.id, target, layout, ways))
        return wrap(Handle(mesh, target, layout))


def _as_fetched(tensor: Tensor, shard: Tensor) -> Tensor:
    """A parameter stays one. Anything else, such as a loss, is ready for printing or NumPy."""
    dress = Dress.of(tensor)
    return dress.put_on(shard) if dress.is_parameter else shard


async def fetch_shard(value: T, /, **coordinates: SupportsIndex) -> T:
    """Return a copy of `value` in which each distributed tensor is one rank's shard, on the CPU.

    `value` may be a tensor, nested containers, or any object that can be pickled, such as a
    module. A coordinate that is left out is 0. Cancelling this changes nothing on the ranks.

    Raises:
        ActorError: An op on which the shards depend has failed.
    """
    snapshot, tensors = split(value, DistributedTensor, "fetch_shard() argument")
    shards: list[Tensor] = []
    if tensors:
        mesh = common_mesh("fetch_shard()", tensors)
        region = mesh.region.slice(**dict.fromkeys(mesh.extent, 0) | coordinates)
        if len(region.ranks) > 1:
            raise TypeError(f"fetch_shard() gets one shard, so it needs ints: got {coordinates}")
        handles = [tensor._handle for tensor in tensors]  # a tensor can get another meanwhile
        worker = await mesh._engine.reach(region)
        shards = mesh._engine.unwrap(await worker.fetch.call_one([each.id for each in handles]))
    else:
        await trio.lowlevel.checkpoint()
    fetched: T = join(snapshot, list(map(_as_fetched, tensors, shards)))
    return fetched
