"""Which ranks talk to which, and what comes of it. Pure."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias, get_args

import torch

from .._shape import Extent, Point, Region
from ._collectives import Members, Reduction
from ._layout import Layout

Dims: TypeAlias = str | Iterable[str]

_FLOATS = {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_INTEGERS = {torch.int8, torch.uint8, torch.int32, torch.int64}
_COMPLEX = {torch.complex64, torch.complex128}
_REDUCIBLE = {
    "sum": _FLOATS | _INTEGERS | _COMPLEX,
    "avg": _FLOATS | _COMPLEX,
    "product": _FLOATS | _INTEGERS,
    "min": _FLOATS | _INTEGERS | {torch.bool},
    "max": _FLOATS | _INTEGERS | {torch.bool},
}


class Route(NamedTuple):
    sender: int
    receivers: Members

    @property
    def members(self) -> Members:
        return tuple(sorted({self.sender, *self.receivers}))


def labels_of(dims: Dims) -> tuple[str, ...]:
    return (dims,) if isinstance(dims, str) else tuple(dims)


def position(point: Point, labels: Iterable[str]) -> int:
    """The rank of a point among those that differ from it in these dimensions alone."""
    index = 0
    for label in labels:
        index = index * point.extent[label] + point[label]
    return index


def _ranks_by(region: Region, labels: Iterable[str], order: Iterable[str]) -> dict[int, Members]:
    """Group the ranks by their position in `labels`, and sort each group by that in `order`."""
    groups = defaultdict(list)
    for index, rank in enumerate(region.ranks):
        point = region.extent.point(index)
        groups[position(point, labels)].append((position(point, order), rank))
    return {key: tuple(rank for _, rank in sorted(group)) for key, group in groups.items()}


def reduction_groups(region: Region, dims: tuple[str, ...]) -> list[Members]:
    others = [label for label in region.extent if label not in dims]
    return list(_ranks_by(region, others, dims).values())


def reduced_layout(layout: Layout, size: int, reduction: Reduction, scatter: bool) -> Layout:
    if reduction not in get_args(Reduction):
        raise ValueError(f"unknown reduction {reduction!r}: use one of {get_args(Reduction)}")
    if reduction != "stack" and layout.dtype not in _REDUCIBLE[reduction]:
        raise TypeError(f"cannot take the {reduction} of {layout.dtype}: convert it with .to()")
    shape = layout.shape
    if scatter and shape[:1] != (size,):
        raise ValueError(
            f"cannot scatter a tensor of shape {shape} over {size} ranks:"
            f" its first dimension must have the size {size}"
        )
    shape = shape[1:] if scatter else shape
    return layout.contiguous((size, *shape) if reduction == "stack" else shape)


def routes(source: Region, target: Region) -> list[Route]:
    """For each rank of `source`, the ranks of `target` that get its shard."""
    _check_names(source.extent, target.extent)
    receivers = _ranks_by(target, source.extent, ())
    return [Route(rank, receivers[index]) for index, rank in enumerate(source.ranks)]


def _check_names(source: Extent, target: Extent) -> None:
    failure = f"cannot send from {source} to {target}"
    for label, size in source.items():
        if label not in target:
            raise ValueError(
                f"{failure}: the target has no dimension {label!r};"
                f" choose one sender with slice_mesh({label}=0)"
            )
        if target[label] != size:
            raise ValueError(f"{failure}: the sizes of {label!r} differ")
