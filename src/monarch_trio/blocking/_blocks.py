"""The Trio side of a portal: tasks that hold blocks open, and the telling of their failures."""

import contextvars
import inspect
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any

import trio

from .._errors import MeshFailure, logger
from .._nurseries import is_cancellation, reraise

# What a caller gets because a block is going down, and which the block's own error explains.
_SYMPTOMS = (MeshFailure, trio.ClosedResourceError, trio.BrokenResourceError)


class Holder:
    """A task that waits inside one ``async with`` until it is told to leave."""

    def __init__(self, manager: AbstractAsyncContextManager[Any]) -> None:
        self.value: Any = None
        self.variables = contextvars.Context()
        self.entered = False
        self.falling = False
        """Whether the block has cancelled its own body, as that of a failed mesh does."""
        self.error: BaseException | None = None
        """What is raised in the body, and then what has come out of the block."""
        self.leaving = trio.Event()
        self.ended = trio.Event()
        self.scope = trio.CancelScope()
        self._manager = manager

    async def hold(self, on_entered: Callable[[], object]) -> None:
        with self.scope:
            async with self._manager as self.value:
                self.variables, self.entered = contextvars.copy_context(), True
                on_entered()
                try:
                    await self.leaving.wait()
                except trio.Cancelled:
                    self.falling = True
                    raise
                if self.error is not None:
                    reraise(self.error)

    async def leave(self, error: BaseException | None) -> BaseException | None:
        """If this is cancelled, so is the block."""
        self.error, traceback = error, getattr(error, "__traceback__", None)
        self.leaving.set()
        try:
            await self.ended.wait()
        finally:
            self.scope.cancel()
            # As for any cancelled block, a grace period bounds this.
            with trio.CancelScope(shield=True):
                await self.ended.wait()
        if error is not None:
            error.__traceback__ = traceback  # without its trip through the block
        outcome, self.error = self.error, None
        return outcome


class Blocks:
    """Calls run as if inside every open block: they see its context, and its failure ends them."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self.holders: list[Holder] = []
        self._nursery = nursery
        self._calls: set[trio.CancelScope] = set()
        self._untold: list[BaseException] = []
        """Replaced once told, so that the calls of that moment share it and later ones do not."""

    def variables(self) -> contextvars.Context:
        return self.holders[-1].variables if self.holders else contextvars.Context()

    async def call(self, function: Callable[[], Any]) -> Any:
        await self._tell(self._untold)
        untold, scope = self._untold, trio.CancelScope()
        self._calls.add(scope)
        try:
            with scope:
                result = function()
                return await result if inspect.isawaitable(result) else result
        except _SYMPTOMS:
            await trio.lowlevel.checkpoint()  # for the holders that the same news has woken
            await self._tell(untold)
            raise
        finally:
            self._calls.remove(scope)
        await self._tell(untold)

    async def enter(self, holder: Holder) -> Any:
        await self._nursery.start(self._hold, holder)
        return holder.value

    async def _hold(self, holder: Holder, task_status: trio.TaskStatus[None]) -> None:
        def on_entered() -> None:
            self.holders.append(holder)
            task_status.started()

        try:
            await holder.hold(on_entered)
            holder.error = None
        except BaseException as error:
            if not holder.entered or is_cancellation(error):
                raise
            if holder.leaving.is_set() and not holder.falling and not holder.scope.cancel_called:
                holder.error = error
            elif error is not holder.error:
                self._note(error)
        finally:
            if holder.entered:
                self.holders.remove(holder)
            holder.ended.set()

    async def leave(self, holders: list[Holder], error: BaseException | None) -> bool:
        """Leave blocks, newest first, as ``error`` would. Return whether they have swallowed it."""
        outcome = error
        for holder in reversed(holders):
            if holder in self.holders and not holder.falling and not holder.leaving.is_set():
                outcome = await holder.leave(outcome)
        if outcome is not error and outcome is not None:
            reraise(outcome)
        if isinstance(error, Exception | None):  # nothing takes the place of Ctrl-C
            await self._tell(self._untold)
        return outcome is not error

    def log_untold(self) -> None:
        while self._untold:
            logger.error("while closing: %s", self._untold.pop())

    def _note(self, failure: BaseException) -> None:
        # One death strikes several meshes. The outermost ends last, and tells of it.
        self._untold[:] = (each for each in self._untold if _cause(each) != _cause(failure))
        self._untold.append(failure)
        for scope in self._calls:
            scope.cancel()

    async def _tell(self, untold: list[BaseException]) -> None:
        for holder in [each for each in self.holders if each.falling]:
            await holder.ended.wait()
        if not untold:
            return
        if untold is self._untold:
            self._untold = []
        reraise(untold[0] if len(untold) == 1 else BaseExceptionGroup("blocks failed", untold))


def _cause(error: BaseException) -> object:
    return error._cause.id if isinstance(error, MeshFailure) else error
