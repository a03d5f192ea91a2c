"""SIGTERM, as schedulers send it before they take a machine away."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

import trio

# A process has one handler for a signal, however many runs it has open.
_listeners: list[Callable[[], None]] = []


def _tell_listeners(*_: object) -> None:
    for listener in _listeners:
        listener()


@contextlib.contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into cancellation and then `SystemExit`, unless the program has a handler."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGTERM) not in (
        signal.SIG_DFL,
        _tell_listeners,
    ):
        yield
        return
    token, scope = trio.lowlevel.current_trio_token(), trio.CancelScope()
    received = False

    def listener() -> None:
        nonlocal received
        received = True
        token.run_sync_soon(scope.cancel)

    _listeners.append(listener)
    signal.signal(signal.SIGTERM, _tell_listeners)
    try:
        with scope:
            yield
    finally:
        _listeners.remove(listener)
        if not _listeners and signal.getsignal(signal.SIGTERM) is _tell_listeners:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if received:
        raise SystemExit(128 + signal.SIGTERM)
