"""``run.trainers``: the trainers' mesh, as one that a recovery does not take away."""

import functools
import inspect
import operator
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, Self

import cloudpickle  # type: ignore[import-untyped]

from .. import ValueMesh
from .._runtime.interface import MARK
from .._shape import MeshAlgebra, Region
from ._trainer import Recorded, Trainer


class Caller(Protocol):
    _region: Region

    async def _call(self, call: Callable[[Any], Awaitable[Any]]) -> Any: ...

    async def _record(self, name: str, arguments: bytes) -> ValueMesh[Any]: ...


def _remembered(operation: str) -> Any:
    def method(self: "Trainers", /, *args: Any, **kwargs: Any) -> "Trainers":
        return self._then(operator.methodcaller(operation, *args, **kwargs))

    return method


class Trainers(MeshAlgebra):
    """A view is the operations that made it, since the next attempt may have fewer hosts."""

    def __init__(
        self, caller: Caller, cls: type[Trainer], operations: tuple[Callable[[Any], Any], ...] = ()
    ) -> None:
        self._caller = caller
        self._cls = cls
        self._operations = operations

    slice, split, flatten, rename = map(_remembered, ("slice", "split", "flatten", "rename"))

    def _then(self, operation: Callable[[Any], Any]) -> Self:
        operation(self._region)  # to raise a mistake where it is made
        return type(self)(self._caller, self._cls, (*self._operations, operation))

    def _view_of(self, mesh: Any) -> Any:
        return functools.reduce(lambda view, operation: operation(view), self._operations, mesh)

    @property
    def _region(self) -> Region:  # type: ignore[override]
        region: Region = self._view_of(self._caller._region)
        return region

    def __getattr__(self, name: str) -> Any:
        member = None if name.startswith("__") else getattr(self._cls, name, None)
        if isinstance(member, Recorded):
            if len(self) != len(self._caller._region.ranks):
                raise TypeError(f"{name}() is recorded, so it is called on all ranks, not a slice")
            return _RecordedMethod(self, name, member)
        if hasattr(member, MARK):
            return _Endpoint(self, name)
        raise AttributeError(f"{self._cls.__name__} has no endpoint or recorded method {name!r}")

    def __reduce__(self) -> Any:
        raise TypeError("run.trainers cannot travel in a message: only its run can call it")


class _Endpoint:
    def __init__(self, trainers: Trainers, name: str) -> None:
        self._trainers = trainers
        self._name = name

    async def _send(self, adverb: str, /, *args: Any, **kwargs: Any) -> Any:
        def send(mesh: Any) -> Any:
            endpoint = getattr(self._trainers._view_of(mesh), self._name)
            return getattr(endpoint, adverb)(*args, **kwargs)

        return await self._trainers._caller._call(send)

    call = functools.partialmethod(_send, "call")
    call_one = functools.partialmethod(_send, "call_one")

    def __getattr__(self, adverb: str) -> Any:
        raise AttributeError(
            f"a run's endpoints have call and call_one, which can be retried, and no {adverb!r}"
        )


class _RecordedMethod:
    def __init__(self, trainers: Trainers, name: str, method: Recorded[Any, Any]) -> None:
        self._trainers = trainers
        self._name = name
        self._signature = inspect.signature(method.function)

    async def call(self, /, *args: Any, **kwargs: Any) -> Any:
        trainers = self._trainers
        try:
            self._signature.bind(None, *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{trainers._cls.__name__}.{self._name}(): {error}") from None
        results = await trainers._caller._record(self._name, cloudpickle.dumps((args, kwargs)))
        return trainers._view_of(results)
