"""The stacks of a proc that runs no Python: a signal handler in C writes them to a file.

Each thread writes its own. To read that of another, which may be running, can crash the proc.
"""

import contextlib
import faulthandler
import os
import signal
from collections.abc import Callable, Iterable
from pathlib import Path

import trio

from .. import _linux

# Ignored unless there is a handler, and programs hardly ever set one.
_SIGNAL = signal.SIGURG
_FILE_NAME = "stacks of monarch_trio"
_POLL_SECONDS = 0.005


def offer_stacks() -> None:
    """In the proc."""
    faulthandler.register(_SIGNAL, _linux.open_anonymous_log(_FILE_NAME), all_threads=False)


async def fetch_stacks(
    pid: int, in_endpoints: Iterable[int], seconds: float, is_ours: Callable[[], bool]
) -> dict[int, str]:
    """In its daemon: by thread, the stacks that come in time. A stopped proc gives none."""
    stacks: dict[int, str] = {}
    # An OSError means that it has ended, or has forbidden others to look into it.
    with trio.move_on_after(seconds), contextlib.suppress(OSError):
        log = _linux.find_anonymous_log(pid, _FILE_NAME)
        for thread in dict.fromkeys([pid, *in_endpoints, *_running_threads(pid)]):
            if log is not None and is_ours():
                with contextlib.suppress(OSError):
                    stacks[thread] = await _fetch_stack(pid, thread, log)
    return stacks


def _running_threads(pid: int) -> list[int]:
    """A library's thread that sleeps is left alone, as it may take EINTR for an error."""
    return [thread for thread in _linux.threads_of(pid) if _linux.is_running(pid, thread)]


async def _fetch_stack(pid: int, thread: int, log: Path) -> str:
    os.truncate(log, 0)
    if not _linux.holds_back(pid, thread, _SIGNAL):
        _linux.signal_thread(pid, thread, _SIGNAL)
        await trio.sleep(_POLL_SECONDS)
        while _linux.holds_back(pid, thread, _SIGNAL):  # noqa: ASYNC110
            await trio.sleep(_POLL_SECONDS)
    return log.read_text(errors="replace")  # noqa: ASYNC240
