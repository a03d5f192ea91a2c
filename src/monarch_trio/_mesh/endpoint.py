"""The ways to send a message to the actors of a mesh."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any, Generic, Literal, ParamSpec, TypeVar

import trio

from .._errors import logger
from .._runtime.calls import Target
from .._runtime.interface import Method
from .._runtime.outlet import Outlet
from .._runtime.ports import Port
from .._runtime.requests import Answered, Request
from .._shape import Point, ValueMesh
from .._wire.messages import Reply

P = ParamSpec("P")
R = TypeVar("R")
A = TypeVar("A")


class Endpoint(Generic[P, R]):
    """One endpoint of the actors of a mesh.

    Arguments are checked against the endpoint's annotations, and a snapshot of them is sent. If a
    caller is cancelled, a message that was waiting for room has not been sent; one that was sent
    may have run, and an `async def` body is cancelled. Several ranks get a message all or none.

    Calls raise `ActorError` if the endpoint does, and `MeshFailure` if a rank is dead.
    """

    __slots__ = ("_method", "_target")

    def __init__(self, target: Target, method: Method) -> None:
        self._target = target
        self._method = method

    async def call(self, /, *args: P.args, **kwargs: P.kwargs) -> ValueMesh[R]:
        """Call every rank. The first error cancels the others, and is raised."""
        return ValueMesh(self._target.extent, await self._target.call(self._method, args, kwargs))

    async def call_one(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the only rank of a mesh."""
        if len(self._target.ranks) > 1:
            raise ValueError(
                f"{self._method.signature.label}.call_one() needs a mesh of one rank, not "
                f"{self._target.extent}; slice it, or use call() or choose()"
            )
        result: R = (await self._target.call(self._method, args, kwargs))[0]
        return result

    async def choose(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the live rank that has the fewest of this sender's calls outstanding."""
        result: R = (await self._target.least_busy().call(self._method, args, kwargs))[0]
        return result

    async def cast(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Send to every rank once all have room, expecting no reply. An error fails the actor."""
        await self._target.cast(self._method, args, kwargs)

    def broadcast(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Like `cast`, but raise `trio.WouldBlock` instead of waiting. Any thread may call it."""
        self._target.mesh.node.on_loop(self._target.broadcast, self._method, args, kwargs)

    def stream(
        self, /, *args: P.args, **kwargs: P.kwargs
    ) -> AbstractAsyncContextManager[AsyncIterator[R]]:
        """Call every rank on entry, and iterate over the results as they arrive.

        Leaving the block cancels the ranks that have not answered.
        """
        return _stream(self._target, self._method, args, kwargs)

    async def rref(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Like `call`, but leave the results' tensors on the ranks, as distributed tensors.

        The actors must be on procs of the arguments' device mesh, or else of the active one.
        """
        from ..tensors._actors import call_and_keep  # which loads torch

        result: R = await call_and_keep(self._target, self._method, args, kwargs)
        return result

    if not TYPE_CHECKING:  # to which an endpoint is not callable, so that it finds the mistake

        def __call__(self, /, *args, **kwargs):
            name = self._method.name
            raise TypeError(
                f"say how to send it: {name}.call(...), .call_one, .choose, .cast or .stream"
            )

    def __repr__(self) -> str:
        return f"<Endpoint {self._method.signature.label} of {self._target.mesh.name!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        from .actor_mesh import ActorMesh

        return getattr, (ActorMesh(self._target.mesh, self._target.region), self._method.name)


class _Replies(AsyncIterator[Any]):
    def __init__(self, target: Target, method: Method, request: Request) -> None:
        self._target = target
        self._method = method
        self._request = request
        self._turn = trio.Lock()
        self.closed = False

    async def __anext__(self) -> Any:
        async with self._turn:
            return await self._next()

    async def _next(self) -> Any:
        request = self._request
        if not request.answers and request.waiting and request.on_late is None:
            await request.wait(eager=True)
        if self.closed:
            raise trio.ClosedResourceError("the stream's block has ended")
        if not request.answers:
            raise StopAsyncIteration
        _, answer, bulk = request.answers[0]
        if not isinstance(answer, Reply):
            await self._target.raise_first_cause(self._method, request)
        request.answers.popleft()
        return self._target.mesh.node.decode(answer.payload, bulk)  # type: ignore[union-attr]


@asynccontextmanager
async def _stream(
    target: Target, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> AsyncIterator[AsyncIterator[Any]]:
    request = await target.start(method, args, kwargs)
    del args, kwargs
    replies = _Replies(target, method, request)
    try:
        await trio.lowlevel.cancel_shielded_checkpoint()
        yield replies
    finally:
        replies.closed = True
        target.abandon(method, request)


async def send(
    endpoint: Endpoint[..., R],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    port: Port[R] | None = None,
    selection: Literal["all", "choose"] = "all",
) -> None:
    """Send a message, and return without waiting for its results.

    They go to ``port`` as they arrive, each with the rank that gave it; an error is raised by the
    port's receiver. Closing the port takes effect after them. Without a port, this is a cast.
    """
    if not isinstance(endpoint, Endpoint):
        raise TypeError(f"send() takes an endpoint of a mesh first, not {endpoint!r}")
    if isinstance(args, str | bytes):
        raise TypeError(f"send() takes a list or tuple of arguments, not {args!r}")
    if not isinstance(port, Port | None):
        raise TypeError(f"send() takes the Port that open_port() gives first, not {port!r}")
    if selection not in ("all", "choose"):
        raise ValueError(f"selection is 'all' or 'choose', not {selection!r}")
    target = endpoint._target if selection == "all" else endpoint._target.least_busy()
    if port is None:
        await target.cast(endpoint._method, tuple(args), dict(kwargs))
        return
    outlet = port._reserve()
    request = await target.start(endpoint._method, tuple(args), dict(kwargs), blocking=False)
    outlet.owed += len(request.waiting)
    forward = functools.partial(_forward, target, endpoint._method, port, outlet)
    request.leave(functools.partial(contextvars.copy_context().run, forward))
    await trio.lowlevel.cancel_shielded_checkpoint()


def _forward(
    target: Target, method: Method, port: Port[Any], outlet: Outlet, answered: Answered
) -> None:
    """This runs as each answer is read. Tasks would run in any order."""
    address, answer, bulk = answered
    relay = functools.partial(port._relay, outlet, Point(target.ranks[address], target.extent))
    error = None
    if not isinstance(answer, Reply):
        error = target.subject(method).error(answered)
    else:
        try:
            with contextlib.suppress(trio.BrokenResourceError, trio.ClosedResourceError):
                relay(target.mesh.node.decode(answer.payload, bulk), error=False)
        except Exception as problem:
            error = problem.with_traceback(None)
    if error is not None:
        try:
            relay(error, error=True)
        except Exception as problem:
            logger.error("an error did not reach its port (%s): %s", problem, error)
    outlet.pay()


class Accumulator(Generic[P, R, A]):
    """Folds the results of an endpoint, in rank order: ``combine(combine(identity, r0), r1)``."""

    def __init__(self, endpoint: Endpoint[P, R], identity: A, combine: Callable[[A, R], A]) -> None:
        self._endpoint = endpoint
        self._identity = identity
        self._combine = combine

    async def accumulate(self, /, *args: P.args, **kwargs: P.kwargs) -> A:
        total = self._identity
        for value in (await self._endpoint.call(*args, **kwargs)).values():
            total = self._combine(total, value)
        return total
