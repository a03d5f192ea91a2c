"""Keeps an attempt going, and sees work through the loss of any number of them."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio

from .. import MeshFailure, Restart
from .._errors import logger
from .._nurseries import open_hidden_nursery
from .._supervision import Budget
from ._attempt import Attempt, Plan, ProcSource, open_attempt, open_proc_source
from ._errors import StepTimeout
from ._metrics import Ledger

T = TypeVar("T")


class Keeper:
    def __init__(
        self,
        plan: Plan,
        ledger: Ledger,
        restart: Restart,
        start: Callable[[Attempt], Awaitable[None]],
    ) -> None:
        self._plan = plan
        self._ledger = ledger
        self._budget = Budget(restart)
        self._start = start
        self._news = trio.Event()
        self._users: set[trio.CancelScope] = set()
        self._released = False
        self._dismissed = trio.Event()
        self._reported: MeshFailure | None = None
        # Shielded so that a cancelled run can still save. `abandon` bounds it.
        self._life = trio.CancelScope(shield=True)
        self.attempt: Attempt | None = None
        self.ended = trio.Event()
        self.restarts = 0

    @trio.lowlevel.enable_ki_protection
    async def keep(self) -> None:
        """Start one attempt after another, until released or out of restarts."""
        try:
            with self._life:
                async with open_proc_source(self._plan) as source:
                    while not self._released:
                        await self._see_one_out(source)
        finally:
            self.ended.set()
            self._news.set()

    async def _see_one_out(self, source: ProcSource) -> None:
        try:
            async with (
                open_attempt(source, self._plan, self._ledger) as attempt,
                open_hidden_nursery() as nursery,
            ):
                nursery.start_soon(attempt.watch)
                await attempt.perform(self._start)
                await self._offer(attempt)
                nursery.cancel_scope.cancel()
        except (MeshFailure, StepTimeout) as fault:
            if isinstance(fault, MeshFailure) and fault.exception is not None:
                raise  # the user's code raised
            if self._released:
                logger.warning("after the run had ended, %s", fault.headline)
                return
            if not self._budget.spend():
                limit = self._budget.policy.max_restarts
                fault.add_note(f"The run has no restart left (max_restarts={limit})")
                raise
            self.restarts += 1
            logger.warning("restart %d, because %s", self.restarts, fault.headline)

    async def _offer(self, attempt: Attempt) -> None:
        self.attempt, self._dismissed, self._reported = attempt, trio.Event(), None
        self._news.set()
        try:
            if not self._released:
                await self._dismissed.wait()
                await trio.lowlevel.checkpoint()  # the block's own report of a failure is better
            if self._reported is not None:
                raise self._reported
        finally:
            self.attempt, self._news = None, trio.Event()
            for scope in self._users:
                scope.cancel()

    async def release(self) -> None:
        """Stop the procs as a normal exit does."""
        self._released = True
        self._dismissed.set()
        await self.ended.wait()

    def abandon(self) -> None:
        self._life.cancel()

    async def perform(self, work: Callable[[Attempt], Awaitable[T]]) -> T:
        """Do `work` with the current attempt, and with each next one until it has not been lost."""
        while not self.ended.is_set():
            if self.attempt is None:
                await self._news.wait()
            else:
                with trio.CancelScope() as scope:
                    return await self._perform_once(self.attempt, work, scope)
        await trio.lowlevel.checkpoint()  # inside the block, the keeper's own error comes instead
        raise trio.ClosedResourceError("the run has ended")

    async def _perform_once(
        self, attempt: Attempt, work: Callable[[Attempt], Awaitable[T]], scope: trio.CancelScope
    ) -> T:
        self._users.add(scope)
        try:
            return await attempt.perform(work)
        except MeshFailure as failure:
            if attempt is self.attempt:
                self._reported = failure
                self._dismissed.set()
            await trio.sleep_forever()
        finally:
            self._users.remove(scope)
