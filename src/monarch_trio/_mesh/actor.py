"""The base class of actors, and the decorator that makes a method callable from afar."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, Literal, ParamSpec, Protocol, TypeVar, overload

from .._runtime.interface import MARK, Options, is_async
from .actor_mesh import ActorMesh

if TYPE_CHECKING:
    from .._runtime.ports import Port
    from .endpoint import Endpoint
    from .handle import OwnedHandle as _Base
else:
    _Base = object

P = ParamSpec("P")
R = TypeVar("R")

_MESH_ATTRIBUTES = {*dir(ActorMesh), "_owned", "_region", "_target"}


class Actor(_Base):
    """Subclass this, and mark methods with `endpoint`.

    To a type checker, a mesh of such actors is the class itself. A subclass may define:

    - ``async __setup__(self)``, which runs after the constructor and can await.
    - ``__cleanup__(self, exc)``, which runs once at the end. ``exc`` is None after a normal stop,
      the exception if the actor failed, and a `trio.BrokenResourceError` if it was abandoned.
    - ``__supervise__(self, failure)``, which hears of failures of the meshes that the actor owns.
      Unless it returns True, the actor fails too.

    The last two may be async.
    """

    __slots__ = ()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for base in cls.__mro__:
            for name, member in vars(base).items():
                _check_member(base, name, member)

    @classmethod
    def _accepts_(cls, value: object) -> bool:
        if isinstance(value, ActorMesh):
            return issubclass(value._target.mesh.interface.cls, cls)
        return isinstance(value, cls)

    def _run_errand(self, function: Callable[..., R], *args: object) -> R:
        return function(self, *args)


class _Decorator(Protocol):
    @overload
    def __call__(
        self, method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]], /
    ) -> Endpoint[P, R]: ...
    @overload
    def __call__(self, method: Callable[Concatenate[Any, P], R], /) -> Endpoint[P, R]: ...


class _PortDecorator(Protocol):
    def __call__(
        self, method: Callable[Concatenate[Any, Port[R], P], Any], /
    ) -> Endpoint[P, R]: ...


@overload
def endpoint(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]], /
) -> Endpoint[P, R]: ...
@overload
def endpoint(method: Callable[Concatenate[Any, P], R], /) -> Endpoint[P, R]: ...
@overload
def endpoint(
    *, concurrent: bool = ..., explicit_response_port: Literal[True]
) -> _PortDecorator: ...
@overload
def endpoint(
    *, concurrent: bool = ..., explicit_response_port: Literal[False] = ...
) -> _Decorator: ...
def endpoint(
    method: Any = None, /, *, concurrent: bool = False, explicit_response_port: bool = False
) -> Any:
    """Let callers reach a method through a mesh. Inside the actor it stays an ordinary method.

    Args:
        concurrent: Let the actor start its next message while this one awaits.
        explicit_response_port: Pass a `Port` as the first argument. The call's result is what is
            sent to that port, by anyone, at any time.
    """

    def mark(function: Any) -> Any:
        _check(function, concurrent, explicit_response_port)
        setattr(function, MARK, Options(concurrent, explicit_response_port))
        return function

    return mark if method is None else mark(method)


def _check(function: Any, concurrent: bool, explicit_response_port: bool) -> None:
    if not inspect.isfunction(function):
        raise TypeError(f"@endpoint goes on an ordinary method, not on {function!r}")
    name, body = function.__qualname__, inspect.unwrap(function)
    if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
        raise TypeError(f"{name} is a generator; to stream values, take a Port and send to it")
    if concurrent and not is_async(function):
        raise TypeError(f"{name} must be `async def` to be concurrent")
    parameters = inspect.signature(function).parameters
    if not parameters:
        raise TypeError(f"{name} needs a parameter for self")
    if explicit_response_port and len(parameters) < 2:
        raise TypeError(f"{name} needs a parameter for its response port, after self")


def _check_member(cls: type, name: str, member: object) -> None:
    if isinstance(member, staticmethod | classmethod) and hasattr(member.__func__, MARK):
        raise TypeError(f"@endpoint goes on an ordinary method, not on {member!r}")
    if name in _MESH_ATTRIBUTES and hasattr(member, MARK):
        raise TypeError(
            f"{cls.__qualname__}.{name} cannot be an endpoint: "
            f"every mesh has an attribute {name!r}; give it another name"
        )
