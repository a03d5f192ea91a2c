"""Nurseries that do not show in the errors that pass through them."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn

import trio


def reraise(error: BaseException) -> NoReturn:
    """Raise an exception as it is, whatever is being handled at the moment."""
    context = error.__context__
    try:
        raise error
    finally:
        error.__context__ = context
        del error, context  # the traceback refers to this frame


def is_cancellation(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_cancellation, error.exceptions))
    return isinstance(error, trio.Cancelled)


def is_unwinding(error: BaseException) -> bool:
    """Any other exception that leaves the user's code, of whatever class, is an error of theirs."""
    return is_cancellation(error) or isinstance(error, GeneratorExit)


@asynccontextmanager
async def open_hidden_nursery() -> AsyncIterator[trio.Nursery]:
    """Open a nursery that raises a lone exception bare, and groups only when there are several."""
    errors: list[BaseException] = []
    try:
        async with trio.open_nursery(strict_exception_groups=True) as nursery:
            try:
                yield nursery
            except BaseException as error:
                if is_cancellation(error):
                    raise
                # Kept out of the nursery, which would rebuild a user's own exception group.
                errors.append(error)
                nursery.cancel_scope.cancel()
    except BaseExceptionGroup as group:
        errors += (each for each in group.exceptions if not is_cancellation(each))
        if not errors:
            raise
    except trio.Cancelled:
        if not errors:
            raise
    if len(errors) > 1:
        raise BaseExceptionGroup("several independent errors", errors)
    if errors:
        reraise(errors.pop())
