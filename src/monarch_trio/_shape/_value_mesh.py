"""One value for each rank of a mesh."""

import reprlib
from collections.abc import Iterator
from typing import Generic, Self, SupportsIndex, TypeVar

from ._algebra import MeshAlgebra
from ._extent import Extent, Point
from ._region import Region

T_co = TypeVar("T_co", covariant=True)


class ValueMesh(MeshAlgebra, Generic[T_co]):
    """The results of a call, laid out like the mesh that was called and numbered from 0.

    It takes over the list `values`, which is in rank order, without copying it.
    """

    __slots__ = ("_region", "_values")

    def __init__(self, extent: Extent, values: list[T_co]) -> None:
        if len(values) != extent.nelements:
            raise ValueError(
                f"the extent {extent} needs {extent.nelements} values, got {len(values)}"
            )
        self._region = Region.whole(extent)
        self._values = values

    def _with_region(self, region: Region) -> Self:
        return type(self)(region.extent, [self._values[rank] for rank in region.ranks])

    def item(self, /, **coords: SupportsIndex) -> T_co:
        """Return the value at one point. A dimension of size 1 needs no coordinate."""
        region = self._region.slice(**coords)
        if len(region.ranks) > 1:
            missing = ", ".join(repr(label) for label, size in region.extent.items() if size > 1)
            raise ValueError(f"item() needs a coordinate for {missing} of the extent {self.extent}")
        return self._values[region.ranks[0]]

    def values(self) -> list[T_co]:
        """Return a new list of the values, in rank order."""
        return self._values.copy()

    def items(self) -> Iterator[tuple[Point, T_co]]:
        """Iterate over ``(point, value)`` pairs, in rank order."""
        extent = self.extent
        return ((Point(rank, extent), value) for rank, value in enumerate(self._values))

    def __iter__(self) -> Iterator[tuple[Point, T_co]]:
        return self.items()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ValueMesh):
            return NotImplemented
        return self.extent == other.extent and self._values == other._values

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.extent, self._values)

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        return f"ValueMesh({self.extent}, {self._values!r})"
