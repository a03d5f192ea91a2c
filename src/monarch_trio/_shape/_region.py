"""Which ranks of a mesh a view covers, and the operations that make one view from another."""

from __future__ import annotations

import builtins
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import SupportsIndex, TypeAlias, final

import attrs

from ._extent import Extent, Point, as_integer, trusted_extent

Selection: TypeAlias = SupportsIndex | slice
Split: TypeAlias = Sequence[str] | SupportsIndex

_EVERYTHING = slice(None)
_NO_DIMENSIONS = Extent((), ())


def _canonical(ranks: Sequence[int]) -> range | tuple[int, ...]:
    """Give equal sequences one form, so that regions compare and hash by value."""
    if isinstance(ranks, range):
        return ranks
    if len(ranks) == 1:
        return range(ranks[0], ranks[0] + 1)
    ranks = tuple(ranks)
    if ranks and (step := ranks[1] - ranks[0]):
        evenly_spaced = range(ranks[0], ranks[0] + step * len(ranks), step)
        if evenly_spaced[-1] == ranks[-1] and tuple(evenly_spaced) == ranks:
            return evenly_spaced
    return ranks


@final
@attrs.frozen
class Region:
    """A view of a mesh: an extent, and the rank in the whole mesh of each of its points."""

    extent: Extent

    ranks: range | tuple[int, ...] = attrs.field(converter=_canonical)
    """The base ranks in row-major order: a range whenever they are evenly spaced."""

    def __attrs_post_init__(self) -> None:
        if len(self.ranks) != self.extent.nelements:
            raise ValueError(
                f"the extent {self.extent} needs {self.extent.nelements} ranks,"
                f" got {len(self.ranks)}"
            )

    @classmethod
    def whole(cls, extent: Extent) -> Region:
        """Return the region that covers all of `extent`."""
        return cls(extent, range(extent.nelements))

    def point_of(self, base_rank: int) -> Point:
        """Return where a rank of the whole mesh lies in this region."""
        try:
            return Point(self.ranks.index(base_rank), self.extent)
        except ValueError:
            raise ValueError(f"rank {base_rank} is not in {self}") from None

    def slice(self, /, **dims: Selection) -> Region:
        """Select along dimensions: an int drops its dimension, and a slice keeps it."""
        extent = self.extent
        require_labels(extent, dims)
        kept: dict[str, int] = {}
        positions = [0]
        for label, size in zip(extent.labels, extent.sizes, strict=True):
            selection = dims.get(label, _EVERYTHING)
            chosen: Sequence[int]
            if isinstance(selection, builtins.slice):
                chosen = _span(extent, label, size, selection)
                kept[label] = len(chosen)
            else:
                chosen = (_coordinate(extent, label, size, selection),)
            positions = [outer * size + inner for outer in positions for inner in chosen]
        narrowed = trusted_extent(tuple(kept), tuple(kept.values())) if kept else _NO_DIMENSIONS
        return Region(narrowed, [self.ranks[position] for position in positions])

    def split(self, /, **dims: Split) -> Region:
        """Replace dimensions by several: ``split(hosts=("dp", "pp"), pp=2)``."""
        parts, sizes = _parse_split(self.extent, dims)
        pairs: list[tuple[str, int]] = []
        for label, size in self.extent.items():
            if label in parts:
                pairs += _factor(self.extent, label, parts[label], sizes)
            else:
                pairs.append((label, size))
        return self._reshaped("split", pairs)

    def flatten(self, name: str) -> Region:
        """Replace all dimensions by one."""
        return self._reshaped("flatten", [(name, self.extent.nelements)])

    def rename(self, /, **dims: str) -> Region:
        """Give dimensions new labels, all at once: ``rename(old="new")``."""
        require_labels(self.extent, dims)
        pairs = [(dims.get(label, label), size) for label, size in self.extent.items()]
        return self._reshaped("rename", pairs)

    def _reshaped(self, verb: str, pairs: Sequence[tuple[str, int]]) -> Region:
        try:
            extent = Extent((label for label, _ in pairs), (size for _, size in pairs))
        except (TypeError, ValueError) as error:
            raise type(error)(f"cannot {verb} {self.extent}: {error}") from None
        return Region(extent, self.ranks)

    def __reduce__(self) -> tuple[object, ...]:
        return Region, (self.extent, self.ranks)


def require_labels(extent: Extent, labels: Iterable[str]) -> None:
    """Raise `ValueError` unless every label names a dimension of `extent`."""
    for label in labels:
        if label not in extent.labels:
            raise ValueError(f"no dimension {label!r} in the extent {extent}")


def _coordinate(extent: Extent, label: str, size: int, selection: object) -> int:
    index = as_integer(selection)
    if index is None:
        raise TypeError(f"cannot select {label}={selection!r} of {extent}: use an int or a slice")
    if not -size <= index < size:
        raise IndexError(f"{label}={index} is out of range for the extent {extent}")
    return index % size


def _span(extent: Extent, label: str, size: int, selection: slice) -> range:
    try:
        span = range(size)[selection]
    except (TypeError, ValueError) as error:
        raise type(error)(f"cannot select {label}={selection} of {extent}: {error}") from None
    if not span:
        raise ValueError(f"{label}={selection} selects nothing from the extent {extent}")
    return span


def _parse_split(
    extent: Extent, dims: Mapping[str, Split]
) -> tuple[dict[str, Sequence[str]], dict[str, int]]:
    """Sort the keywords of a split into new labels by old label, and sizes by new label."""
    parts: dict[str, Sequence[str]] = {}
    sizes: dict[str, int] = {}
    for label, value in dims.items():
        if isinstance(value, tuple | list) and all(isinstance(part, str) for part in value):
            parts[label] = value
        elif (size := as_integer(value)) is not None:
            sizes[label] = size
        else:
            raise TypeError(
                f"cannot split {extent}: {label}={value!r} is neither a tuple of labels nor a size"
            )
    require_labels(extent, parts)
    for label, size in sizes.items():
        if not any(label in new_labels for new_labels in parts.values()):
            raise ValueError(f"cannot split {extent}: {label!r} has a size but is not a new label")
        if size < 1:
            raise ValueError(f"cannot split {extent}: the size of {label!r} must be at least 1")
    return parts, sizes


def _factor(
    extent: Extent, label: str, parts: Sequence[str], sizes: Mapping[str, int]
) -> list[tuple[str, int]]:
    """Size the parts of one dimension, inferring the one that has no size."""
    failure = f"cannot split {label!r} of {extent} into {tuple(parts)}"
    unsized = [part for part in parts if part not in sizes]
    if len(unsized) > 1:
        raise ValueError(f"{failure}: give the sizes of all but one of {tuple(unsized)}")
    given = math.prod(sizes.get(part, 1) for part in parts)
    inferred, remainder = divmod(extent[label], given)
    if remainder or (inferred != 1 and not unsized):
        relation = "does not divide" if unsized else "is not"
        raise ValueError(f"{failure}: the sizes multiply to {given}, which {relation} its size")
    return [(part, sizes.get(part, inferred)) for part in parts]
