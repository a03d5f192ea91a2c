"""Keeps count of a daemon's children, and kills those that the dead have left behind."""

import os
import signal

import trio

from .. import _linux


def collect(pid: int) -> int:
    """Reap a child that has exited or been killed. A signal's status is negative."""
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


class Reaper:
    """Every child must be registered, under `lock`, before this could take it for an orphan."""

    def __init__(self) -> None:
        self.children: set[int] = set()
        self.lock = trio.Lock()

    def signal(self, pid: int, number: signal.Signals) -> None:
        if pid in self.children:  # unreaped, so the number is still its own
            os.kill(pid, number)

    async def reap(self, pid: int) -> int:
        """Wait until a child and all its descendants are gone, and return its status."""
        await _linux.wait_for_exit(pid)
        self.children.remove(pid)
        status = collect(pid)
        async with self.lock:
            while orphans := _linux.children() - self.children:
                for orphan in orphans:
                    os.kill(orphan, signal.SIGKILL)
                for orphan in orphans:
                    await _linux.wait_for_exit(orphan)
                    collect(orphan)
        return status


def kill_descendants() -> None:
    """As a subreaper: the children of each that dies become ours, until none is left."""
    while children := _linux.children():
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        for pid in children:
            collect(pid)
