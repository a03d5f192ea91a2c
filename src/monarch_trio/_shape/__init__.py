"""The geometry of meshes. Pure: no I/O, and nothing from the rest of the package."""

from ._algebra import MeshAlgebra
from ._extent import Extent, Point
from ._region import Region
from ._value_mesh import ValueMesh

__all__ = ["Extent", "MeshAlgebra", "Point", "Region", "ValueMesh"]
