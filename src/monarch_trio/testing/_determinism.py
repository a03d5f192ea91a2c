"""Takes away whatever could make two runs of one seed differ."""

import contextlib
import gc
import random
import threading
from collections.abc import Iterator
from typing import Any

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


@contextlib.contextmanager
def without_free_threads() -> Iterator[None]:
    """Refuse `trio.to_thread` in this thread. The clock would jump while a task awaited it."""
    threads: Any = trio._threads
    start, simulating = threads.start_thread_soon, threading.current_thread()

    def start_or_refuse(*args: object) -> None:
        if threading.current_thread() is simulating:
            raise RuntimeError(
                "trio.to_thread cannot be used in a simulation, whose clock does not wait for "
                "threads; call the function directly, or put it in an actor with `def` endpoints"
            )
        start(*args)

    threads.start_thread_soon = start_or_refuse
    try:
        yield
    finally:
        threads.start_thread_soon = start
