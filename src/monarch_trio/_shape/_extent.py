"""The named dimensions of a mesh, and positions in them."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, SupportsIndex, final

import attrs


def as_integer(value: Any) -> int | None:
    """Return the int that `value` stands for, if any. A bool is a mistake, not a number."""
    if isinstance(value, bool):
        return None
    try:
        return operator.index(value)
    except TypeError:
        return None


def _describe(labels: Iterable[object], sizes: Iterable[object]) -> str:
    pairs = (f"{label}: {size!r}" for label, size in zip(labels, sizes, strict=True))
    return "{" + ", ".join(pairs) + "}"


def _checked_sizes(labels: tuple[str, ...], sizes: tuple[object, ...]) -> tuple[int, ...]:
    if len(labels) != len(sizes):
        raise ValueError(f"an extent needs one size for each label: got {labels} and {sizes}")

    def fault(problem: str) -> str:
        return f"invalid extent {_describe(labels, sizes)}: {problem}"

    checked = []
    for label, given in zip(labels, sizes, strict=True):
        if not isinstance(label, str):
            raise TypeError(fault(f"the label {label!r} is not a str"))
        if labels.count(label) > 1:
            raise ValueError(fault(f"the label {label!r} is used twice"))
        size = as_integer(given)
        if size is None:
            raise TypeError(fault(f"the size of {label!r} is not an int"))
        if size < 1:
            raise ValueError(fault(f"the size of {label!r} must be at least 1"))
        checked.append(size)
    return tuple(checked)


@final
@attrs.frozen(init=False, repr=False, eq=False)
class Extent(Mapping[str, int]):
    """The dimensions of a mesh, outermost first, as a mapping from label to size.

    An extent with no dimensions has one element. Order counts in comparisons, with a dict too.
    """

    labels: tuple[str, ...]
    sizes: tuple[int, ...]
    nelements: int

    def __init__(self, labels: Iterable[str], sizes: Iterable[SupportsIndex]) -> None:
        if isinstance(labels, str):
            raise TypeError(f"expected a sequence of labels, got the str {labels!r}")
        labels = tuple(labels)
        self._fill(labels, _checked_sizes(labels, tuple(sizes)))

    def _fill(self, labels: tuple[str, ...], sizes: tuple[int, ...]) -> None:
        object.__setattr__(self, "labels", labels)
        object.__setattr__(self, "sizes", sizes)
        object.__setattr__(self, "nelements", math.prod(sizes))

    @classmethod
    def of(cls, sizes: Mapping[str, SupportsIndex]) -> Extent:
        """Make an extent from a mapping such as ``{"hosts": 2, "gpus": 8}``."""
        if not isinstance(sizes, Mapping):
            raise TypeError(
                f"expected a mapping from label to size, such as {{'gpus': 4}}, got {sizes!r}"
            )
        return cls(sizes.keys(), sizes.values())

    def point(self, rank: int) -> Point:
        """Return the point that has this rank in row-major order."""
        return Point(rank, self)

    def __getitem__(self, label: str) -> int:
        if label not in self.labels:
            raise KeyError(f"no dimension {label!r} in the extent {self}")
        return self.sizes[self.labels.index(label)]

    def __iter__(self) -> Iterator[str]:
        return iter(self.labels)

    def __len__(self) -> int:
        return len(self.labels)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Extent):
            return self.labels == other.labels and self.sizes == other.sizes
        if isinstance(other, dict):
            return list(self.items()) == list(other.items())
        return NotImplemented

    def __hash__(self) -> int:
        return hash((self.labels, self.sizes))

    def __reduce__(self) -> tuple[object, ...]:
        return trusted_extent, (self.labels, self.sizes)

    def __str__(self) -> str:
        return _describe(self.labels, self.sizes)

    def __repr__(self) -> str:
        return f"Extent({self.labels!r}, {self.sizes!r})"


def trusted_extent(labels: tuple[str, ...], sizes: tuple[int, ...]) -> Extent:
    """Make an extent from parts known to be valid: checking them costs more than a slice."""
    extent = object.__new__(Extent)
    extent._fill(labels, sizes)
    return extent


@final
@attrs.frozen(repr=False, eq=False)
class Point(Mapping[str, int]):
    """One position in an extent, as a mapping from label to coordinate."""

    rank: int = attrs.field(converter=operator.index)
    """The position in row-major order: the last dimension varies fastest."""

    extent: Extent

    def __attrs_post_init__(self) -> None:
        if not 0 <= self.rank < self.extent.nelements:
            raise IndexError(f"rank {self.rank} is out of range for the extent {self.extent}")

    def __getitem__(self, label: str) -> int:
        size = self.extent[label]
        stride = math.prod(self.extent.sizes[self.extent.labels.index(label) + 1 :])
        return self.rank // stride % size

    def __iter__(self) -> Iterator[str]:
        return iter(self.extent)

    def __len__(self) -> int:
        return len(self.extent)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Point):
            return self.rank == other.rank and self.extent == other.extent
        if isinstance(other, dict):
            return dict(self) == other
        return NotImplemented

    def __hash__(self) -> int:
        return hash((self.rank, self.extent))

    def __reduce__(self) -> tuple[object, ...]:
        return Point, (self.rank, self.extent)

    def __str__(self) -> str:
        parts = (f"{label}={self[label]}/{size}" for label, size in self.extent.items())
        return ", ".join(parts) or "0"

    def __repr__(self) -> str:
        return f"<Point {self}>"
