"""A Trio loop on a thread, and the two ways to wait for a task on it."""

import contextlib
import contextvars
import functools
import queue
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import outcome
import trio

from .._errors import logger
from .._nurseries import is_cancellation

T = TypeVar("T")

# A signal that lands just before a wait, or on another thread, goes unseen until the wait ends.
_SIGNAL_CHECK = 0.1


class _Job:
    def __init__(self, async_fn: Callable[[], Awaitable[Any]], wake: Callable[[], object]) -> None:
        self.started = self.done = False
        self._scope = trio.CancelScope()
        self._async_fn = async_fn
        self._wake = wake
        self._result: outcome.Outcome[Any] | None = None

    async def run(self) -> None:
        try:
            with self._scope:
                self._result = outcome.Value(await self._async_fn())
        except BaseException as error:
            if is_cancellation(error):
                raise
            self._result = outcome.Error(error)
        finally:
            self.finish()

    def cancel(self) -> None:
        self._scope.cancel()
        if not self.started:  # Ctrl-C came before it was handed over
            self.finish()

    def finish(self) -> None:
        self.done = True
        self._wake()

    def unwrap(self) -> Any:
        result, self._result = self._result, None  # no cycle through a traceback
        if result is None:
            raise trio.ClosedResourceError("this portal is closed")
        return result.unwrap()

    def discard(self) -> None:
        if isinstance(self._result, outcome.Error):
            logger.error("a call failed as it was interrupted", exc_info=self._result.error)


def _block(job: _Job, woken: queue.SimpleQueue[None]) -> None:
    while not job.done:
        with contextlib.suppress(queue.Empty):
            woken.get(timeout=_SIGNAL_CHECK)


class TrioThread:
    """A caller that is interrupted cancels its task and waits for it, unless interrupted again."""

    nursery: trio.Nursery

    def __init__(self, variables: Callable[[], contextvars.Context]) -> None:
        """Each task starts with a copy of ``variables()``."""
        self._variables = variables
        self._stopping = False
        tokens: queue.SimpleQueue[trio.lowlevel.TrioToken] = queue.SimpleQueue()
        # A daemon thread, since Python waits for the others before it runs exit handlers.
        self.thread = threading.Thread(
            target=trio.run, args=(self._main, tokens), name="monarch_trio portal", daemon=True
        )
        self.thread.start()
        self._token = tokens.get()

    async def _main(self, tokens: queue.SimpleQueue[trio.lowlevel.TrioToken]) -> None:
        async with trio.open_nursery() as self.nursery:
            tokens.put(trio.lowlevel.current_trio_token())
            await trio.sleep_forever()

    def stop(self) -> None:
        """From the loop: cancel every task, and take no more."""
        self._stopping = True
        self.nursery.cancel_scope.cancel()

    @property
    def closed(self) -> bool:
        # A forked child has the object, but not the thread.
        return self._stopping or not self.thread.is_alive()

    def wait(self, async_fn: Callable[[], Awaitable[T]]) -> T:
        if threading.current_thread() is self.thread:
            raise RuntimeError("this code is already on the portal's Trio loop; use `await` here")
        woken: queue.SimpleQueue[None] = queue.SimpleQueue()
        job = _Job(async_fn, functools.partial(woken.put, None))
        try:
            self._post(job, self._start, job)
            _block(job, woken)
        except BaseException:
            self._post(job, job.cancel)
            _block(job, woken)
            job.discard()
            raise
        result: T = job.unwrap()
        return result

    async def wait_in_asyncio(self, async_fn: Callable[[], Awaitable[T]]) -> T:
        import asyncio  # slow to import, and loaded already by whoever comes here

        loop, woken = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # that loop has closed
                loop.call_soon_threadsafe(woken.set)

        job = _Job(async_fn, wake)
        self._post(job, self._start, job)
        try:
            await woken.wait()
        except asyncio.CancelledError:
            self._post(job, job.cancel)
            await woken.wait()
            job.discard()
            raise
        result: T = job.unwrap()
        return result

    def _post(self, job: _Job, function: Callable[..., object], *args: object) -> None:
        if self.thread.is_alive():
            with contextlib.suppress(trio.RunFinishedError):
                return self._token.run_sync_soon(function, *args)
        return job.finish()

    def _start(self, job: _Job) -> None:
        if self._stopping:
            job.finish()
        else:
            job.started = True
            self._variables().copy().run(lambda: self.nursery.start_soon(job.run, name="portal"))
