"""The handle to a mesh of actors."""

from __future__ import annotations

import pickle
from typing import Any, Self

from .._runtime.calls import MeshRef, Target
from .._runtime.handles import adopting_node
from .._runtime.ownership import Owned
from .._shape import Region
from .._wire.messages import Placement
from .._wire.payload import dumps_inline
from .endpoint import Endpoint
from .handle import OwnedHandle


class ActorMesh(OwnedHandle):
    """Has an `Endpoint` attribute for each endpoint of the actors' class."""

    def __init__(self, mesh: MeshRef, region: Region, owned: Owned | None = None) -> None:
        self._region = region
        self._target = Target(mesh, region)
        self._owned = owned

    def _with_region(self, region: Region) -> Self:
        return type(self)(self._target.mesh, region)

    def __getattr__(self, name: str) -> Endpoint[..., Any]:
        interface = self._target.mesh.interface
        if name not in interface.methods:
            raise AttributeError(
                f"{interface.cls.__name__} has no endpoint {name!r}; "
                f"its endpoints are: {', '.join(interface.methods) or 'none'}"
            )
        found: Endpoint[..., Any] = Endpoint(self._target, interface.methods[name])
        vars(self)[name] = found
        return found

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._target.mesh.interface.methods]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ActorMesh):
            return NotImplemented
        return self._target.mesh.id == other._target.mesh.id and self._region == other._region

    def __hash__(self) -> int:
        return hash((self._target.mesh.id, self._region))

    def __repr__(self) -> str:
        mesh = self._target.mesh
        return f"<ActorMesh {mesh.name!r} of {mesh.interface.cls.__name__} {self.extent}>"

    def __reduce__(self) -> tuple[Any, ...]:
        mesh = self._target.mesh
        mesh.shared = True
        mesh.packed_interface = mesh.packed_interface or dumps_inline(mesh.interface)
        facts = mesh.id, mesh.name, mesh.owner, mesh.placement, mesh.packed_interface
        return _load, (mesh.node.identity.home, *facts, self._region)


def _load(
    home: str,
    mesh_id: int,
    name: str,
    owner: str,
    placement: Placement,
    interface: bytes,
    region: Region,
) -> ActorMesh:
    node = adopting_node(home, "actor mesh")
    if (mesh := node.meshes.get(mesh_id)) is None:
        mesh = MeshRef(node, mesh_id, name, owner, placement, pickle.loads(interface))
        mesh.packed_interface = interface
        node.meshes[mesh_id] = mesh
    return ActorMesh(mesh, region)
