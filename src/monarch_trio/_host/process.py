"""A real proc, as its daemon sees it."""

import contextlib
import os
import signal
import socket

import trio

from .. import _linux
from .._runtime.meter import Activity, read_slate
from .._transport.unix import UnixLink
from .proc_main import SHARED_BYTES, map_board_and_slate
from .reaper import Reaper
from .seam import OutputSink, Stream
from .stack_dump import fetch_stacks

_CHUNK = 1 << 16
_LARGEST_PIPE = 1 << 20


class ChildProcess:
    def __init__(self, reaper: Reaper) -> None:
        self.pid = 0
        self._reaper = reaper
        ours, theirs = socket.socketpair()
        self.link = UnixLink(ours)
        (stdout, stdout_end), (stderr, stderr_end) = os.pipe(), os.pipe()
        self._pipes: dict[Stream, int] = {"stdout": stdout, "stderr": stderr}
        board = _linux.anonymous_file(SHARED_BYTES)
        self._board, self._slate = map_board_and_slate(board)
        self.child_fds = [theirs.detach(), stdout_end, stderr_end, board]
        """The caller hands these over, and closes them."""

    def board(self) -> set[int]:
        return _tokens(self._board)

    def activities(self) -> list[Activity]:
        return read_slate(self._slate)

    def usage(self) -> _linux.Usage | None:
        return _linux.usage_of(self.pid) if self._is_unreaped() else None

    async def dump_stacks(self, seconds: float) -> dict[int, str]:
        threads = [each.thread for each in self.activities()]
        return await fetch_stacks(self.pid, threads, seconds, self._is_unreaped)

    def _is_unreaped(self) -> bool:
        return self.pid in self._reaper.children

    def terminate(self) -> None:
        self._reaper.signal(self.pid, signal.SIGTERM)

    def kill(self) -> None:
        self._reaper.signal(self.pid, signal.SIGKILL)

    async def wait(self, output: OutputSink) -> int:
        try:
            async with trio.open_nursery() as nursery:
                for stream, fd in self._pipes.items():
                    os.set_blocking(fd, False)
                    nursery.start_soon(_pump, stream, fd, output)
                status = await self._reaper.reap(self.pid)
                nursery.cancel_scope.cancel()
            for stream, fd in self._pipes.items():
                with contextlib.suppress(BlockingIOError):
                    output.feed(stream, os.read(fd, _LARGEST_PIPE))
            return status
        finally:
            self.close_pipes()

    def close_pipes(self) -> None:
        while self._pipes:
            os.close(self._pipes.popitem()[1])


def _tokens(board: memoryview) -> set[int]:
    used = (len(board.tobytes().rstrip(b"\0")) + 7) // 8
    return set(board[:used]) - {0}


async def _pump(stream: Stream, fd: int, output: OutputSink) -> None:
    while True:
        await trio.lowlevel.wait_readable(fd)
        if not (data := os.read(fd, _CHUNK)):
            return
        output.feed(stream, data)
        await output.wait_for_room()
