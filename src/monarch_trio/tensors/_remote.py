"""Functions that run on the ranks, with the shards in place of distributed tensors."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, final, overload

import attrs
import torch
import trio

from .._errors import ActorError
from .._runtime.interface import is_async
from .._shape import ValueMesh
from . import _numbers
from ._active import active_mesh
from ._kernels import defaulting_to
from ._mesh import DeviceMesh
from ._movement import note_writes
from ._parcels import join, split
from ._promises import Promise, fill
from ._shapes import NEEDS_DATA, faking
from ._tensor import DistributedTensor, common_mesh, issue, refuse_gradients

P = ParamSpec("P")
R = TypeVar("R")

_REMEDY = "give @remote a `propagate` function that returns tensors of the right shapes"


@attrs.frozen
class _Precision:
    """The dtypes that were in force where a function was called."""

    default: torch.dtype
    autocast: dict[str, torch.dtype]

    @classmethod
    def current(cls) -> _Precision:
        devices = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        casts = {device: torch.get_autocast_dtype(device) for device in devices}
        return cls(torch.get_default_dtype(), casts)

    def call(self, function: Remote[..., R], args: Any, kwargs: Any) -> R:
        with contextlib.ExitStack() as stack:
            if torch.get_default_dtype() is not self.default:
                stack.enter_context(defaulting_to(self.default))
            for device, dtype in self.autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            return function.__wrapped__(*args, **kwargs)


@attrs.frozen
class _Invocation:
    what: str
    snapshot: bytes
    tensors: Sequence[DistributedTensor]
    mesh: DeviceMesh

    @property
    def ids(self) -> list[int]:
        return [tensor._handle.id for tensor in self.tensors]

    def issue(self, promise: Promise | None, written: list[DistributedTensor]) -> list[Any]:
        return issue(
            self.mesh,
            self.what,
            "call",
            *(self.snapshot, self.ids, promise),
            outputs=list(promise.layouts.values()) if promise else (),
            written=[tensor._handle for tensor in written],
            alone=True,
        )

    async def prepare(self) -> tuple[Any, tuple[Any, ...]]:
        """Return the endpoint that runs this and replies, and its arguments."""
        engine = self.mesh._engine
        workers = await engine.reach(self.mesh.region)
        return workers.evaluate, (engine.origin(self.what), self.snapshot, self.ids)

    async def ask(self, adverb: str) -> Any:
        endpoint, arguments = await self.prepare()
        with self.renaming_errors():
            return await getattr(endpoint, adverb)(*arguments)

    def unwrap(self, reply: Any) -> Any:
        return self.mesh._engine.unwrap(reply)

    @contextlib.contextmanager
    def renaming_errors(self) -> Iterator[None]:
        try:
            yield
        except ActorError as error:
            renamed = ActorError(self.what, *error.args[1:])
            vars(renamed)["__notes__"] = getattr(error, "__notes__", [])
            raise renamed from None


@attrs.frozen
class _Replies(AsyncIterator[Any]):
    _invocation: _Invocation
    _source: AsyncIterator[Any]

    async def __anext__(self) -> Any:
        with self._invocation.renaming_errors():
            reply = await anext(self._source)
        return self._invocation.unwrap(reply)


@final
class Remote(Generic[P, R]):
    """A function that runs on the ranks. See `remote`.

    It runs on the mesh of its tensor arguments, or on the active mesh if there are none. The
    adverbs other than `rref` keep to the active mesh when that is a part of the tensors' mesh.
    """

    __qualname__: str
    __wrapped__: Callable[P, R]

    def __init__(self, function: Callable[P, R], propagate: Callable[..., object] | None) -> None:
        functools.update_wrapper(self, function, updated=())
        self._what = f"{getattr(function, '__qualname__', function)}()"
        self._propagate = propagate

    def __reduce__(self) -> str | tuple[Any, ...]:
        # By name where a rank can import it, so that it works on its module's own globals.
        with contextlib.suppress(AttributeError, KeyError):
            found = operator.attrgetter(self.__qualname__)(sys.modules[self.__module__])
            if found is self and self.__module__ != "__main__":
                return str(self.__qualname__)
        return Remote, (self.__wrapped__, None)

    def _bind(self, args: Any, kwargs: Any, *, narrow: bool = True) -> _Invocation:
        job = _Precision.current().call, self, args, kwargs
        snapshot, tensors = split(job, DistributedTensor, self._what)
        active = active_mesh()
        mesh = common_mesh(self._what, tensors) if tensors else active
        if mesh is None:
            raise RuntimeError(
                f"{self._what} has no distributed tensor to tell it where to run:"
                " call it inside `with mesh.activate():`"
            )
        if narrow and active is not None and _is_part(active, mesh):
            mesh = active
        _numbers.forget(tensors)  # it may write to them
        return _Invocation(self._what, snapshot, tensors, mesh)

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.rref(*args, **kwargs)

    def rref(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Issue the function like an op, leaving its tensors on the ranks. This is what () does."""
        invocation = self._bind(args, kwargs, narrow=False)
        tensors = invocation.tensors
        with faking([tensor._handle.layout for tensor in tensors]) as fakes:
            example = self._work_out(*join(invocation.snapshot, fakes)[1:])
        written = [tensor for tensor, fake in zip(tensors, fakes, strict=True) if fake._version]
        promise = Promise.of(example)
        refuse_gradients(self._what, tensors if promise.layouts else written)
        result: R = fill(example, invocation.issue(promise, written))
        note_writes(written)
        return result

    def _work_out(self, twin: Remote[..., object], args: Any, kwargs: Any) -> object:
        if self._propagate is not None:
            return self._propagate(*args, **kwargs)
        try:
            return twin.__wrapped__(*args, **kwargs)
        except NEEDS_DATA as error:
            raise RuntimeError(f"{self._what} reads values, with {error}: {_REMEDY}") from error
        except Exception as error:
            error.add_note(
                f"{self._what} was run in the controller, on tensors without data, to work out its"
                f" result. If it cannot run that way, {_REMEDY}."
            )
            raise

    def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Issue the function for its effects. An error is raised as one that nobody fetched."""
        self._bind(args, kwargs).issue(None, [])

    async def cast(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Like `broadcast`, but first wait until the ranks have room."""
        invocation = self._bind(args, kwargs)
        await trio.lowlevel.checkpoint()
        await invocation.mesh._engine.outbox.drain()
        invocation.issue(None, [])

    async def call(self, /, *args: P.args, **kwargs: P.kwargs) -> ValueMesh[R]:
        """Run on every rank, after the ops so far, and return the results to the controller."""
        invocation = self._bind(args, kwargs)
        replies = await invocation.ask("call")
        return ValueMesh(replies.extent, list(map(invocation.unwrap, replies.values())))

    async def call_one(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Like `call`, for a mesh of one rank."""
        return await self._ask_one("call_one", self._bind(args, kwargs))

    async def choose(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Like `call_one`, on the rank with the fewest calls outstanding."""
        return await self._ask_one("choose", self._bind(args, kwargs))

    async def _ask_one(self, adverb: str, invocation: _Invocation) -> R:
        if adverb == "call_one" and len(invocation.mesh) > 1:
            raise ValueError(
                f"call_one() of {self._what} needs one rank, but the mesh is"
                f" {invocation.mesh.extent}: activate a slice of it, or use call()"
            )
        result: R = invocation.unwrap(await invocation.ask(adverb))
        return result

    @contextlib.asynccontextmanager
    async def stream(self, /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[AsyncIterator[R]]:
        """Like `call`, but give the results as they arrive."""
        invocation = self._bind(args, kwargs)
        endpoint, arguments = await invocation.prepare()
        async with endpoint.stream(*arguments) as replies:
            yield _Replies(invocation, aiter(replies))


def _is_part(part: DeviceMesh, whole: DeviceMesh) -> bool:
    return part._engine is whole._engine and set(part.region.ranks) <= set(whole.region.ranks)


@overload
def remote(
    function: Callable[P, R], /, *, propagate: Callable[..., object] | None = None
) -> Remote[P, R]: ...
@overload
def remote(
    *, propagate: Callable[..., object] | None = None
) -> Callable[[Callable[P, R]], Remote[P, R]]: ...
def remote(
    function: Callable[P, R] | None = None, /, *, propagate: Callable[..., object] | None = None
) -> Remote[P, R] | Callable[[Callable[P, R]], Remote[P, R]]:
    """Make a function run on the ranks, with the shards in place of distributed tensors.

    Args:
        propagate: Takes the same arguments, with tensors that have no data, and returns tensors
            of the shapes and dtypes that the function will. It writes to the arguments that the
            function writes to. By default, the function itself is run that way in the controller.
    """
    if function is None:
        return lambda function: remote(function, propagate=propagate)
    if not callable(function) or is_async(function):
        raise TypeError(f"@remote takes a plain function, got {function!r}")
    return Remote(function, propagate)
