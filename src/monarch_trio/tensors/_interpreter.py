"""Runs batches of instructions on the shards of one rank.

An instruction is a tuple: the ranks that it is for, the name of a public method of `Interpreter`,
and that method's arguments. In the arguments of an op, a tuple holds the id of a shard.
"""

import functools
import pickle
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._shape import Point, Region
from .._wire.reports import report_error
from ._collectives import (
    BrokenCollective,
    Group,
    Groups,
    Halted,
    Members,
    Reduction,
    Transfer,
    beyond_repair,
    plain,
)
from ._desk import Desk, Ticket
from ._faults import Fault, Origin, Poisoned, Untold
from ._kernels import load_kernel
from ._layout import Layout
from ._parcels import join
from ._promises import Promise
from ._replay import Generators
from ._routes import Route, position
from ._shards import Shards

Ids = Sequence[int]

# A halted rank still turns up for these, since others may be waiting in them.
_SHARED = frozenset({"create_groups", "reduce", "reduce_in_place", "move"})


def _producing(make: Callable[..., Sequence[Tensor]]) -> Callable[..., None]:
    """Store what `make` returns under `ids`, or else poison those and the shards it would write."""

    @functools.wraps(make)
    def produce(
        self: "Interpreter", origin: Origin, ids: Ids, written: Ids, *operands: Any
    ) -> None:
        self._origin = origin
        try:
            self.shards.store(ids, make(self, *operands))
        except BrokenCollective:
            raise
        except Halted:
            self.desk.is_halted = True
        except Exception as error:
            self.shards.poison(self._blame(error), ids, written)

    return produce


def _unshared(results: Sequence[Tensor], arguments: Sequence[Tensor]) -> list[Tensor]:
    """Copy the results that are views of an argument or of each other, unknown to autograd."""
    taken = {argument.untyped_storage() for argument in arguments}
    unshared = []
    for result in results:
        storage = result.untyped_storage()
        unshared.append(result.clone() if storage in taken else result)
        taken.add(storage)
    return unshared


class Interpreter:
    def __init__(self, point: Point, device: torch.device, desk: Desk) -> None:
        self.shards = Shards(device)
        self.groups = Groups(point.rank)
        self.desk = desk
        self.untold = Untold()
        self._generators = Generators(device)
        self._point = point
        self._rank = point.rank
        self._origin: Origin

    def run(self, batch: bytes) -> None:
        rank, desk = self._rank, self.desk
        for ranks, verb, *operands in pickle.loads(batch):
            if rank in ranks and (not desk.is_halted or verb in _SHARED):
                getattr(self, verb)(*operands)

    def _blame(self, error: Exception) -> Fault:
        if isinstance(error, Poisoned):
            return error.fault
        fault = Fault(self._origin, self._point, report_error(error))
        self.untold.add(fault)
        return fault

    def free(self, shard_id: int) -> None:
        self.shards.free(shard_id)

    def mark_told(self, serials: Sequence[int]) -> None:
        for serial in serials:
            self.untold.discard(serial)
            self.desk.told.discard(serial)

    def create_groups(self, groups: Sequence[Members]) -> None:
        self.groups.create(groups)

    def _op(self, kernel: bytes, args: list[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        if kwargs:
            kwargs = dict(zip(kwargs, self._resolve(list(kwargs.values())), strict=True))
        return load_kernel(kernel).run(self._resolve(args), kwargs)

    op = _producing(_op)

    def remember(self, draw: int) -> None:
        self._generators.remember(draw)

    @_producing
    def replay(self, draw: int, *operands: Any) -> list[Tensor]:
        """Run a random op on the numbers that it drew before."""
        return self._generators.replay(draw, lambda: self._op(*operands))

    def _resolve(self, args: list[Any]) -> list[Any]:
        for index, arg in enumerate(args):
            kind = type(arg)
            if kind is tuple:
                args[index] = self.shards[arg[0]]
            elif kind is list:
                self._resolve(arg)
            elif kind is torch.device:
                args[index] = self.shards.place(arg)
        return args

    @_producing
    def load(self, snapshot: bytes, layouts: Sequence[Layout]) -> list[Tensor]:
        return list(map(self.shards.conform, pickle.loads(snapshot), layouts))

    @_producing
    def coordinate(self, region: Region, dims: Sequence[str]) -> list[Tensor]:
        return [torch.tensor(position(region.point_of(self._rank), dims))]

    @_producing
    def seed(self, region: Region, dims: Sequence[str], seed: int) -> list[Tensor]:
        torch.manual_seed(seed + position(region.point_of(self._rank), dims))
        return []

    @_producing
    def reduce(
        self, shard_id: int, groups: Sequence[Members], reduction: Reduction, scatter: bool
    ) -> list[Tensor]:
        group = self._own_group(groups)
        result = self._together(
            group, lambda: group.reduce(self.shards[shard_id], reduction, scatter)
        )
        return [result]

    @_producing
    def reduce_in_place(
        self, shard_id: int, groups: Sequence[Members], reduction: Reduction
    ) -> list[Tensor]:
        group = self._own_group(groups)
        self._together(group, lambda: group.reduce_in_place(self.shards[shard_id], reduction))
        return []

    def _own_group(self, groups: Sequence[Members]) -> Group:
        return next(self.groups[members] for members in groups if self._rank in members)

    def move(
        self, origin: Origin, source: int, target: int, layout: Layout, routes: Sequence[Route]
    ) -> None:
        """A rank may be on two routes. All take them in the same order, and so none is stuck."""
        for route in routes:
            if self._rank in route.members:
                ids = [target] if self._rank in route.receivers else []
                self._carry(origin, ids, (), source, layout, route)

    @_producing
    def _carry(self, source: int, layout: Layout, route: Route) -> list[Tensor]:
        group, keeps = self.groups[route.members], self._rank in route.receivers

        def prepare() -> Transfer:
            if self._rank != route.sender:
                buffer = self.shards.allocate(layout)
            elif keeps:
                buffer = self.shards.allocate(layout).copy_(self.shards[source])
            else:
                buffer = plain(self.shards[source])
            return group.broadcast(buffer, route.sender)

        result = self._together(group, prepare)
        return [result] if keeps else []

    def _together(self, group: Group, prepare: Callable[[], Transfer]) -> Tensor:
        """Run a collective if every member can, and otherwise poison it for all."""
        own, is_halted = None, self.desk.is_halted
        try:
            if not is_halted:
                transfer = prepare()
        except Exception as error:
            own = self._blame(error)
        with beyond_repair():
            fault = group.first_fault(own, is_halted)
            if fault is None:
                return transfer()
        raise Poisoned(fault)

    @_producing
    def call(self, snapshot: bytes, inputs: Ids, promise: Promise | None) -> list[Tensor]:
        """Run a remote function. Without a promise, its result is dropped."""
        result = self.apply(self._origin, snapshot, inputs)
        if promise is None:
            return []
        return _unshared(promise.keep(result, self.shards), [self.shards[at] for at in inputs])

    def apply(self, origin: Origin, snapshot: bytes, inputs: Ids) -> Any:
        """Return what a remote function returns. If it raises, what it wrote to is poisoned."""
        # Being aliases, these can be written to, but reshaping them changes no shard.
        tensors = [self.shards[shard_id].detach() for shard_id in inputs]
        versions = [tensor._version for tensor in tensors]
        try:
            call, *arguments = join(snapshot, tensors)
            return call(*arguments)
        except Exception as error:
            history = zip(inputs, tensors, versions, strict=True)
            if half_written := [at for at, tensor, then in history if tensor._version != then]:
                fault = Fault(origin, self._point, report_error(error))
                self.shards.poison(fault, (), half_written)
            raise

    @_producing
    def adopt(self, ticket: Ticket, layouts: Sequence[Layout]) -> list[Tensor]:
        """Take over the shards that another actor of this proc has made."""
        collect: Callable[[Shards, Sequence[Layout]], list[Tensor]] = self.desk.take(ticket)
        return collect(self.shards, layouts)

    def lend(self, origin: Origin, ticket: Ticket, ids: Ids) -> None:
        """Leave copies of shards, or their fault, for another actor of this proc."""
        self._origin = origin
        try:
            self.desk.leave(ticket, [self.shards[shard_id].clone() for shard_id in ids])
        except Exception as error:
            self.desk.leave(ticket, self._blame(error))

    def discard(self, owner: Hashable) -> None:
        self.desk.discard(owner)
