"""The handle to a mesh of procs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, Self, TypeVar, cast

from .._runtime.calls import MeshRef
from .._runtime.context import current_node
from .._runtime.interface import Interface
from .._runtime.node import Node
from .._runtime.outcomes import Subject, invoke
from .._runtime.owned_actors import OwnedActors
from .._runtime.owned_procs import OwnedProcs
from .._runtime.ownership import Owned
from .._shape import Extent, Region, ValueMesh
from .._supervision import Policy
from .._transport.link import Blob
from .._wire.messages import Placement
from .._wire.signature import Signature
from .actor import Actor
from .actor_mesh import ActorMesh
from .handle import Launch, OwnedHandle, running_base

if TYPE_CHECKING:
    from .host_mesh import HostMesh

P = ParamSpec("P")
T = TypeVar("T")
A = TypeVar("A", bound=Actor)


class ProcMesh(OwnedHandle):
    """Processes in which actors can be spawned. Get one from `HostMesh.spawn_procs`."""

    def __init__(
        self,
        host_mesh: HostMesh,
        name: str,
        placement: Placement,
        region: Region,
        restartable: bool,
        owned: Owned | None = None,
    ) -> None:
        self._host_mesh = host_mesh
        self._node: Node = host_mesh._node
        self._name = name
        self._placement = placement
        self._region = region
        self._restartable = restartable
        self._owned = owned
        self._whole: Owned | None = owned

    @property
    def host_mesh(self) -> HostMesh:
        """The hosts on which the whole mesh was spawned."""
        return self._host_mesh

    def _with_region(self, region: Region) -> Self:
        view = type(self)(self._host_mesh, self._name, self._placement, region, self._restartable)
        view._whole = self._whole
        return view

    def spawn(
        self, name: str, cls: Callable[P, A], /, *args: P.args, **kwargs: P.kwargs
    ) -> Launch[A]:
        """Prepare to make ``cls(*args, **kwargs)`` in each proc. The arguments are copied now."""
        if not isinstance(name, str):
            raise TypeError(f"spawn() takes a name first, and then the class; got {name!r}")
        if not (isinstance(cls, type) and issubclass(cls, Actor)):
            raise TypeError(f"spawn() needs a subclass of Actor, not {cls!r}")
        node, interface = self._node, Interface.of(cls)
        self._base()
        recipe = _encode_recipe(node, interface, args, kwargs)

        def create(policy: Policy | None) -> tuple[Owned, A]:
            base = self._base()
            node.check_usable()
            mesh = MeshRef(node, node.new_id(), name, node.address, self._placement, interface)
            node.meshes[mesh.id] = mesh
            owned = OwnedActors(
                mesh, self._region, recipe, base, policy, procs_restart=self._restartable
            )
            return owned, cast(A, ActorMesh(mesh, self._region, owned))

        return Launch(create)

    def kill(self) -> None:
        """Like `cancel`, but send SIGKILL at once: no ``__cleanup__`` or atexit handler runs."""
        owned = cast(OwnedProcs, self._require_ownership("kill"))
        if not owned.node.closed:
            owned.node.on_loop(owned.kill)

    def _base(self) -> Owned | None:
        what = f"proc mesh {self._name!r}"
        return running_base(self._node, self._placement.id, self._whole, what)

    async def _invoke(self, what: str, function: Callable[..., T], *args: object) -> ValueMesh[Any]:
        """Run a function, which may be async, on each proc's loop and outside any actor."""
        self._base()
        ranks = {self._placement.address(rank): at for at, rank in enumerate(self._region.ranks)}
        subject = Subject(what, "proc", self._name, self.extent, ranks)
        return ValueMesh(self.extent, await invoke(self._node, subject, function, *args))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ProcMesh):
            return NotImplemented
        return self._placement == other._placement and self._region == other._region

    def __hash__(self) -> int:
        return hash((self._placement.id, self._region))

    def __repr__(self) -> str:
        return f"<ProcMesh {self._name!r} {self.extent}>"

    def __reduce__(self) -> tuple[Any, ...]:
        facts = self._host_mesh, self._name, self._placement, self._region, self._restartable
        return ProcMesh, facts

    @classmethod
    def _accepts_(cls, value: object) -> bool:
        return isinstance(value, cls)


def _encode_recipe(
    node: Node, interface: Interface, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[bytes, Blob | None]:
    name = interface.cls.__name__
    signature = Signature.of(interface.cls.__init__, name, skip=1)  # type: ignore[misc]
    signature.check(args, kwargs)
    try:
        return node.codec.encode_code((interface, args, kwargs), f"actor class {name}")
    except TypeError:
        # Each by itself gives a better message.
        node.codec.encode_code(interface.cls, f"actor class {name}")
        node.codec.encode_call(signature, args, kwargs)
        raise


def this_proc() -> ProcMesh:
    """Return the process that is running, the controller's too, as a mesh with no dimensions."""
    from .host_mesh import this_host

    node = current_node()
    identity = node.identity
    region = Region(Extent((), ()), (node.rank,))
    return ProcMesh(this_host(), identity.name, identity.placement, region, identity.restartable)
