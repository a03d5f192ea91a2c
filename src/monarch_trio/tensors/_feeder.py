"""A pipe's far side: an actor beside each rank's shards, and the child process that it owns."""

from __future__ import annotations

import pickle
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, final

import attrs
import trio
from torch import Tensor

from .. import Actor, ActorError, MeshFailure, context, current_rank, endpoint, this_host
from .._runtime.outcomes import report_user_error
from .._shape import Point
from .._wire.reports import ErrorReport, report_error
from ._desk import find_desk
from ._faults import Fault
from ._layout import Layout
from ._outlines import Outline
from ._parcels import join
from ._shards import Shards


@attrs.frozen
class End:
    error: ErrorReport | None = None


@final
class PipeEnd:
    """What the function of a pipe gets, in its child process. Any thread may use it.

    Attributes:
        ranks: The coordinates of the rank that this process serves.
        sizes: The dimensions of the mesh.
    """

    def __init__(self, feeder: Any, point: Point) -> None:
        self.ranks = dict(point)
        self.sizes = dict(point.extent)
        self._feeder = feeder
        self._context = context()
        self._thread = threading.get_ident()
        self._token = self._context._sender.node._token
        self._receiving = threading.Lock()

    def _run(self, async_fn: Callable[..., Awaitable[Any]], *args: object) -> Any:
        if threading.get_ident() == self._thread:
            return self._context.run(async_fn, *args)
        return trio.from_thread.run(async_fn, *args, trio_token=self._token)

    def send(self, value: object) -> None:
        """Send a copy of `value`, once there is room. Its tensors become this rank's shards.

        Raises:
            BrokenPipeError: The pipe's block has ended.
        """
        if not self._run(self._feeder.put.call_one, *Outline.of(value, "send() argument")):
            raise BrokenPipeError("the pipe's block has ended")

    def recv(self) -> Any:
        """Wait for what the controller sent, with this rank's shards as CPU tensors.

        Raises:
            EOFError: The pipe's block has ended.
            ActorError: An op on which the shards depend has failed.
        """
        with self._receiving:
            message = self._run(self._feeder.take.call_one)
        if message is None:
            raise EOFError("the pipe's block has ended")
        if isinstance(message, Fault):
            raise message.as_error()
        return join(*message)


class _Child(Actor):
    @endpoint
    def run(self, recipe: bytes, feeder: Any, point: Any) -> Any:
        try:
            function, args, kwargs = pickle.loads(recipe)
            function(PipeEnd(feeder, point), *args, **kwargs)
        except (BrokenPipeError, EOFError) as error:
            if not context().run(feeder.is_closed.call_one):
                return End(report_user_error(error))
        except Exception as error:
            return End(report_user_error(error))
        return End()


class Feeder(Actor):
    """Messages in each direction are numbered from 0. A reply that is streamed names its rank."""

    def __init__(self, mesh_key: str, key: str, max_messages: int) -> None:
        self._desk = find_desk(mesh_key)
        self._key = key
        self._rank = current_rank().rank
        self._limit = max_messages
        self._changed = trio.lowlevel.ParkingLot()
        self._outlines: dict[int, Outline] = {}
        self._read = 0
        """The messages from the child so far."""
        self._adopted = 0
        """Those whose tensors have become shards."""
        self._letters: deque[bytes] = deque()
        self._taken = 0
        """The messages that the child has got."""
        self._handled = 0
        """Those after which it has come back to the pipe."""
        self._closed = False
        self._end: End | None = None

    async def _until(self, condition: Callable[[], object]) -> None:
        self._changed.unpark_all()
        while not condition():
            await self._changed.park()

    @endpoint
    async def start(self, recipe: bytes, feeders: Any) -> None:
        point = current_rank()
        context().nursery.start_soon(self._host, recipe, feeders.slice(**point), point)

    async def _host(self, recipe: bytes, me: Any, point: Point) -> None:
        launch = this_host().spawn_procs(name=f"pipe of {point}" if point else "pipe")
        try:
            async with launch as proc, proc.spawn(self._key, _Child) as child:
                try:
                    self._end = await child.run.call_one(recipe, me, point)
                except trio.Cancelled:
                    proc.kill()  # to wait out its grace period would use up this rank's own
                    raise
                self._changed.unpark_all()
        except (ActorError, MeshFailure) as failure:
            self._end = self._end or End(report_error(failure))
            self._changed.unpark_all()

    @endpoint(concurrent=True)
    async def put(self, outline: Any, tensors: Any) -> bool:
        self._handled = self._taken
        await self._until(lambda: self._closed or self._read - self._adopted < self._limit)
        if self._closed:
            return False
        token = trio.lowlevel.current_trio_token()

        def collect(shards: Shards, layouts: Sequence[Layout]) -> list[Tensor]:
            token.run_sync_soon(self._note_adoption)
            return list(map(shards.conform, tensors, layouts))

        self._desk.leave((self._key, ("in", self._read)), collect)
        self._outlines[self._read] = outline
        self._read += 1
        self._changed.unpark_all()
        return True

    def _note_adoption(self) -> None:
        del self._outlines[self._adopted]
        self._adopted += 1
        self._changed.unpark_all()

    @endpoint(concurrent=True)
    async def peek(self, number: int) -> Any:
        """Describe a message, or the end. Since this takes nothing, it can safely be cancelled."""
        await self._until(lambda: number < self._read or self._end)
        return self._rank, self._outlines.get(number, self._end)

    @endpoint(concurrent=True)
    async def take(self) -> Any:
        self._handled = self._taken
        await self._until(lambda: self._letters or self._closed)
        if not self._letters:
            return None
        ticket = (self._key, ("out", self._taken))
        await self._desk.wait(ticket)
        snapshot, shards = self._letters.popleft(), self._desk.take(ticket)
        self._taken += 1
        self._changed.unpark_all()
        if isinstance(shards, Fault):
            return self._desk.tell(shards)
        return snapshot, [shard.cpu() for shard in shards]

    @endpoint(concurrent=True)
    async def wait_for_room(self) -> Any:
        """Return the end, if the child has come to it."""
        await self._until(lambda: len(self._letters) < self._limit or self._end)
        return self._rank, self._end

    @endpoint
    async def announce(self, snapshot: bytes) -> None:
        self._letters.append(snapshot)
        self._changed.unpark_all()

    @endpoint
    async def is_closed(self) -> bool:
        return self._closed

    @endpoint(concurrent=True)
    async def close(self) -> Any:
        """Let the child handle what it was sent, and return. Give the end, if it comes to it."""
        self._closed = True
        await self._until(lambda: self._end or (not self._letters and self._handled == self._taken))
        with trio.move_on_after(context()._sender.node.settings.grace):
            await self._until(lambda: self._end)
        return self._end
