"""What callers outside Trio hold."""

from __future__ import annotations

import atexit
import functools
import sys
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, ParamSpec, Self, TypeVar, overload

from ._blocks import Blocks, Holder
from ._thread import TrioThread

P = ParamSpec("P")
T = TypeVar("T")


class Portal:
    """A Trio loop on a background thread, which owns what is entered through it.

    Any thread or asyncio task may use it. Close it with ``with``, ``async with`` or `close`, or
    else it closes when Python exits.

    When a block that it holds fails, the calls that are under way are cancelled and raise that
    failure. If there are none, the next use of the portal does. The other blocks stay open.
    """

    def __init__(self) -> None:
        self._loop = TrioThread(lambda: self._blocks.variables())
        self._blocks: Blocks = Blocks(self._loop.nursery)
        self._entered: set[int] = set()  # only ids, so that what has ended can be freed
        atexit.register(self._close_at_exit)

    @overload
    def run(
        self, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function, async or not, on the Trio loop, and block until it has returned.

        A `KeyboardInterrupt` cancels this call alone.
        """
        return self._loop.wait(self._call(function, *args, **kwargs))

    @overload
    async def arun(
        self, function: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...
    @overload
    async def arun(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...
    async def arun(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`run` for asyncio. Cancelling the awaiting task cancels the call."""
        return await self._loop.wait_in_asyncio(self._call(function, *args, **kwargs))

    def _call(
        self, function: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Callable[[], Awaitable[Any]]:
        if not callable(function):
            raise TypeError(
                "give the function and its arguments apart, as in run(mesh.step.call, 1); "
                f"got {function!r}"
            )
        return functools.partial(self._blocks.call, functools.partial(function, *args, **kwargs))

    def block(self, manager: AbstractAsyncContextManager[T]) -> Block[T]:
        """Adapt what Trio code gives to ``async with``, for ``with`` or for asyncio."""
        return Block(self, manager)

    def enter(self, manager: AbstractAsyncContextManager[T]) -> T:
        """Enter an async context manager, and hold it open until `leave` or `close`."""
        value = self.block(manager).__enter__()
        self._entered.add(id(value))
        return value

    def leave(self, value: object) -> None:
        """Leave the block for which `enter` returned ``value``, unless it has ended already."""
        if id(value) not in self._entered:
            raise ValueError(f"leave() takes what this portal's enter() returned, not {value!r}")
        holders = [each for each in self._blocks.holders.copy() if each.value is value]
        self._loop.wait(functools.partial(self._blocks.leave, holders[-1:], None))

    def iterate(self, iterable: AsyncIterable[T]) -> Items[T]:
        """Adapt what Trio code gives to ``async for``, for ``for`` or for asyncio."""
        return Items(self, aiter(iterable))

    def close(self) -> None:
        """Leave every block, newest first, and end the thread. If interrupted, cancel them."""
        self.__exit__(None, None, None)

    async def aclose(self) -> None:
        """`close` for asyncio."""
        await self.__aexit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if self._loop.closed:
            return False
        try:
            return self._loop.wait(functools.partial(self._close, error))
        finally:
            self._join()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        import asyncio

        if self._loop.closed:
            return False
        try:
            return await self._loop.wait_in_asyncio(functools.partial(self._close, error))
        finally:
            await asyncio.to_thread(self._join)

    async def _close(self, error: BaseException | None) -> bool:
        try:
            return await self._blocks.leave(self._blocks.holders.copy(), error)
        finally:
            self._loop.stop()

    def _join(self) -> None:
        if self._loop.closed:
            self._loop.thread.join()
            self._blocks.log_untold()
            atexit.unregister(self._close_at_exit)

    def _close_at_exit(self) -> None:
        # Python keeps an uncaught exception there. After one, work is abandoned, as in a block.
        # At a prompt or in a notebook, it is just the last mistake, and ended nothing.
        error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
        self.__exit__(None, error, None)


class Block(Generic[T]):
    """A context manager for ``with`` and for asyncio's ``async with``. See `Portal.block`."""

    def __init__(self, portal: Portal, manager: AbstractAsyncContextManager[T]) -> None:
        if not isinstance(manager, AbstractAsyncContextManager):
            raise TypeError(f"expected something for `async with`, not {manager!r}")
        holder, blocks = Holder(manager), portal._blocks
        self._loop = portal._loop
        self._holder = holder
        self._enter: Callable[[], Awaitable[T]] = portal._call(blocks.enter, holder)
        self._leave = functools.partial(blocks.leave, [holder])

    def __enter__(self) -> T:
        try:
            return self._loop.wait(self._enter)
        except BaseException as error:
            if self._holder.entered:  # the interruption came just too late
                self.__exit__(None, error, None)
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        return not self._loop.closed and self._loop.wait(functools.partial(self._leave, error))

    async def __aenter__(self) -> T:
        try:
            return await self._loop.wait_in_asyncio(self._enter)
        except BaseException as error:
            if self._holder.entered:
                await self.__aexit__(None, error, None)
            raise

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        leave = functools.partial(self._leave, error)
        return not self._loop.closed and await self._loop.wait_in_asyncio(leave)


class Items(Iterator[T], AsyncIterator[T]):
    """An iterator for ``for`` and for asyncio's ``async for``. See `Portal.iterate`."""

    def __init__(self, portal: Portal, iterator: AsyncIterator[T]) -> None:
        self._portal = portal
        self._iterator = iterator

    def __next__(self) -> T:
        try:
            return self._portal.run(self._iterator.__anext__)
        except StopAsyncIteration:
            raise StopIteration from None

    async def __anext__(self) -> T:
        return await self._portal.arun(self._iterator.__anext__)
