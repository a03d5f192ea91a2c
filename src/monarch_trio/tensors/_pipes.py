"""Pipes: a child process beside each rank that feeds it tensors, or is fed by it."""

from __future__ import annotations

import contextlib
import inspect
import uuid
from collections.abc import AsyncIterator, Callable
from typing import Any, Concatenate, Self, final

import trio

from .._errors import ActorError, describe_ranks
from .._runtime.interface import is_async
from .._shape import Point, ValueMesh
from ._active import active_mesh
from ._feeder import End, Feeder, PipeEnd
from ._mesh import DeviceMesh
from ._outlines import Outline, agree
from ._parcels import split
from ._tensor import DistributedTensor, common_mesh


@final
class Pipe:
    """The controller's end of a pipe. See `create_pipe`."""

    def __init__(self, mesh: DeviceMesh, key: str, what: str, feeders: Any) -> None:
        self._mesh = mesh
        self._key = key
        self._what = what
        self._feeders = feeders
        self._received = self._sent = 0
        self._receiving, self._sending = trio.StrictFIFOLock(), trio.StrictFIFOLock()
        self._has_raised = False

    async def recv(self) -> Any:
        """Return the next message of all the children as one, with distributed tensors.

        If this is cancelled, no message is lost.

        Raises:
            trio.EndOfChannel: The function has returned on every rank.
            ActorError: It has raised, or its process has died.
            ValueError: The ranks' messages differ in more than the values of their tensors.
        """
        async with self._receiving:
            replies = await self._ask(self._feeders.peek, self._received)
            self._check_for_end(replies)
            outline = agree(f"message {self._received} of {self._what}", replies)
            value = outline.adopt(self._mesh, self._what, (self._key, ("in", self._received)))
            self._received += 1
        return value

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            return await self.recv()
        except trio.EndOfChannel:
            raise StopAsyncIteration from None

    def _check_for_end(self, replies: ValueMesh[Outline | End]) -> None:
        ended = [point for point, reply in replies.items() if isinstance(reply, End)]
        if len(ended) == len(replies):
            raise trio.EndOfChannel
        if ended:
            raise ValueError(
                f"{self._what} ended after {self._received} messages on {describe_ranks(ended)},"
                " but not on the others: every rank must send as many"
            )

    async def send(self, value: object) -> None:
        """Send a copy of `value` to every child, with its rank's shards, once there is room.

        If this is cancelled, no child gets the message.

        Raises:
            trio.BrokenResourceError: The function has returned on some rank.
            ActorError: It has raised, or its process has died.
        """
        snapshot, tensors = split(value, DistributedTensor, "send() argument")
        if tensors and (mesh := common_mesh("send()", tensors)) != self._mesh:
            raise TypeError(f"{self._what} is on {self._mesh}, but the tensors are on {mesh}")
        engine = self._mesh._engine
        async with self._sending:
            ends = await self._ask(self._feeders.wait_for_room)
            if any(ends.values()):
                raise trio.BrokenResourceError(f"{self._what} has returned")
            await self._feeders.announce.cast(snapshot)
            ticket, ids = (self._key, ("out", self._sent)), [each._handle.id for each in tensors]
            origin = engine.origin("send()")
            engine.outbox.put_later((self._mesh.region.ranks, "lend", origin, ticket, ids))
            self._sent += 1

    async def _ask(self, endpoint: Any, *args: object) -> ValueMesh[Any]:
        """Raise a child's error as soon as it is known: the others may never answer."""
        extent, replies = self._mesh.extent, {}
        async with endpoint.stream(*args) as answers:
            async for rank, reply in answers:
                self._raise_error(extent.point(rank), reply)
                replies[rank] = reply
        return ValueMesh(extent, [replies[rank] for rank in sorted(replies)])

    def _raise_error(self, point: Point, reply: object) -> None:
        if isinstance(reply, End) and reply.error is not None:
            self._has_raised = True
            raise ActorError(self._what, point, reply.error)

    async def _finish(self) -> None:
        ends = await self._feeders.close.call()
        if not self._has_raised:
            for point, end in ends.items():
                self._raise_error(point, end)

    def _clear_desks(self) -> None:
        self._mesh._engine.outbox.put_later((self._mesh.region.ranks, "discard", self._key))


@contextlib.asynccontextmanager
async def create_pipe(
    function: Callable[Concatenate[PipeEnd, ...], object],
    /,
    *args: object,
    max_messages: int = 50,
    **kwargs: object,
) -> AsyncIterator[Pipe]:
    """Run ``function(pipe, *args, **kwargs)`` in a child beside each rank of the active mesh.

    A normal exit lets the children handle what they were sent, and raises an error of theirs that
    has not been raised yet. A child that has not returned a grace period later is killed, as all
    are at once if the block raises or is cancelled.

    Args:
        max_messages: How many messages may wait in each direction.
    """
    mesh = active_mesh()
    if mesh is None:
        raise RuntimeError("create_pipe() needs a mesh: call it inside `with mesh.activate():`")
    if not callable(function) or is_async(function) or inspect.isgeneratorfunction(function):
        raise TypeError(f"create_pipe() takes a plain function that sends, got {function!r}")
    if max_messages < 1:
        raise ValueError(f"max_messages must be at least 1, got {max_messages}")
    recipe, tensors = split((function, args, kwargs), DistributedTensor, "create_pipe() argument")
    if tensors:
        raise TypeError("create_pipe() got a distributed tensor: pass it with pipe.send()")
    mesh._engine.outbox.check_open()
    key, what = f"pipe_{uuid.uuid4().hex[:8]}", f"pipe {getattr(function, '__name__', function)}()"
    async with mesh.procs.spawn(key, Feeder, mesh._engine.key, key, max_messages) as feeders:
        pipe = Pipe(mesh, key, what, feeders)
        try:
            await feeders.start.call(recipe, feeders)
            yield pipe
            await pipe._finish()
        finally:
            pipe._clear_desks()
