"""Takes away whatever could make two runs of one seed differ."""

import contextlib
import gc
import random
from collections.abc import Iterator
from typing import NoReturn

import trio


@contextlib.contextmanager
def seeded_scheduler(seed: int) -> Iterator[None]:
    """Make the order of Trio's ready tasks follow from a seed. That takes two private names."""
    run = trio._core._run
    was_allowed = run._ALLOW_DETERMINISTIC_SCHEDULING
    run._ALLOW_DETERMINISTIC_SCHEDULING = True  # type: ignore[misc]
    try:
        with seeded(run._r, seed):
            yield
    finally:
        run._ALLOW_DETERMINISTIC_SCHEDULING = was_allowed  # type: ignore[misc]


@contextlib.contextmanager
def seeded(generator: random.Random, seed: int) -> Iterator[None]:
    state = generator.getstate()
    generator.seed(seed)
    try:
        yield
    finally:
        generator.setstate(state)


@contextlib.contextmanager
def without_automatic_collection() -> Iterator[None]:
    """Finalizers send messages, and when the collector runs depends on all that came before."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def refuse_free_threads() -> None:
    """For this run of Trio. The clock would jump while a task awaited such a thread."""

    async def refuse(borrower: object) -> NoReturn:
        raise RuntimeError(
            "trio.to_thread cannot be used in a simulation, whose clock does not wait for "
            "threads; call the function directly, or put it in an actor with `def` endpoints"
        )

    limiter = trio.to_thread.current_default_thread_limiter()
    limiter.acquire_on_behalf_of = refuse  # type: ignore[method-assign]
