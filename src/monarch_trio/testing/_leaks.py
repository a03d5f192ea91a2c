"""Finds the processes that a test has left behind."""

import contextlib
import os
import secrets
import time
from collections.abc import Iterator

import psutil

_VARIABLE = "MONARCH_TRIO_TEST"
_SECONDS_TO_END, _SECONDS_BETWEEN_LOOKS = 5.0, 0.02


@contextlib.contextmanager
def watching_for_leaks() -> Iterator[list[str]]:
    """On the way out, kill what the block has left, and describe it in the list.

    An orphan is nobody's descendant, so it is known by a mark in the environment that it inherited.
    """
    leaks: list[str] = []
    mark, older = secrets.token_hex(8), set(psutil.Process().children())
    os.environ[_VARIABLE] = mark
    try:
        yield leaks
    finally:
        os.environ.pop(_VARIABLE, None)
        deadline = time.monotonic() + _SECONDS_TO_END
        while (left := _left_behind(mark, older)) and time.monotonic() < deadline:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                zombie = process.status() == psutil.STATUS_ZOMBIE
                what = "ended, but not reaped" if zombie else " ".join(process.cmdline())
                leaks.append(f"pid {process.pid}: {what}")
                process.kill()


def _left_behind(mark: str, older: set[psutil.Process]) -> list[psutil.Process]:
    children = set(psutil.Process().children()) - older
    return [each for each in psutil.process_iter() if each in children or _bears(each, mark)]


def _bears(process: psutil.Process, mark: str) -> bool:
    try:
        return process.environ().get(_VARIABLE) == mark
    except (psutil.Error, OSError):
        return False
