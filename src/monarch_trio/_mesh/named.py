"""Named actors in the controller's process."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import trio

from .._errors import ActorError
from .._runtime.blocks import own_elsewhere
from .._runtime.context import current_node
from .._runtime.controller import Controller
from .._runtime.outcomes import Subject, invoke
from .._shape import Extent
from .actor import Actor
from .proc_mesh import this_proc

P = ParamSpec("P")
A = TypeVar("A", bound=Actor)


async def get_or_spawn_controller(
    name: str, cls: Callable[P, A], /, *args: P.args, **kwargs: P.kwargs
) -> A:
    """Return the one actor of this name in the controller's process, from anywhere.

    The first call spawns it; later ones ignore their arguments. The outermost `HostMesh` block
    owns it, and fails if it does.
    """
    node = current_node()
    what = f"get_or_spawn_controller({name!r})"
    subject = Subject(what, "proc", "controller", Extent((), ()), {node.controller: 0})
    if not (isinstance(cls, type) and issubclass(cls, Actor)):
        raise TypeError(f"{what} needs a subclass of Actor, not {cls!r}")
    try:
        mesh: A = (await invoke(node, subject, _get_or_spawn, name, cls, args, kwargs))[0]
    except ActorError as error:
        raise error.exception from None  # what spawn() would have raised here
    if not cls._accepts_(mesh):
        raise TypeError(f"{what}: that name belongs to {mesh!r}, not to a {cls.__name__}")
    return mesh


async def _get_or_spawn(name: str, cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    node = current_node()
    assert isinstance(node, Controller)
    meshes = node.extensions.setdefault(get_or_spawn_controller, {})
    async with node.extensions.setdefault((get_or_spawn_controller, name), trio.Lock()):
        if name not in meshes:
            owned, mesh = this_proc().spawn(name, cls, *args, **kwargs)._take()
            await own_elsewhere(owned, node.outermost)
            meshes[name] = mesh
    return meshes[name]
