"""The operations that meshes of hosts, procs, actors and values share."""

import math
from collections.abc import Iterable
from typing import Self

from ._extent import Extent
from ._region import Region, Selection, Split, require_labels


class MeshAlgebra:
    """A grid with named dimensions. A subclass supplies `_region` and `_with_region`."""

    __slots__ = ()

    _region: Region

    def _with_region(self, region: Region) -> Self:
        """Return the view of this mesh that `region`, derived from `_region`, describes."""
        raise NotImplementedError

    def slice(self, /, **dims: Selection) -> Self:
        """Select part of the mesh: ``mesh.slice(hosts=0, gpus=slice(0, 8, 2))``.

        An int drops its dimension and a slice keeps it. Negative numbers count from the end, and
        the bounds of a slice are clipped, as for a list; but a slice must select something.
        """
        return self._with_region(self._region.slice(**dims))

    def split(self, /, **dims: Split) -> Self:
        """Replace dimensions by several, outermost first: ``split(hosts=("dp", "pp"), pp=2)``.

        In each group one size may be left out, and is inferred.
        """
        return self._with_region(self._region.split(**dims))

    def flatten(self, name: str) -> Self:
        """Replace all dimensions by one called `name`, keeping the order of the ranks."""
        return self._with_region(self._region.flatten(name))

    def rename(self, /, **dims: str) -> Self:
        """Give dimensions new labels: ``mesh.rename(gpus="tp")``."""
        return self._with_region(self._region.rename(**dims))

    @property
    def extent(self) -> Extent:
        """The labels and sizes of the dimensions."""
        return self._region.extent

    @property
    def region(self) -> Region:
        """The extent, and which ranks of the whole mesh this view covers."""
        return self._region

    @property
    def sizes(self) -> dict[str, int]:
        """The size of each dimension, by label."""
        return dict(self._region.extent)

    def size(self, dim: str | Iterable[str] | None = None) -> int:
        """Return the number of ranks along one dimension, several, or (by default) all."""
        extent = self._region.extent
        if dim is None:
            return extent.nelements
        labels = [dim] if isinstance(dim, str) or not isinstance(dim, Iterable) else list(dim)
        require_labels(extent, labels)
        if len(set(labels)) != len(labels):
            raise ValueError(f"{labels} names a dimension of the extent {extent} twice")
        return math.prod(extent[label] for label in labels)

    def __len__(self) -> int:
        return self._region.extent.nelements
