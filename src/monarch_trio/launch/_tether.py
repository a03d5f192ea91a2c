"""Programs, such as ssh and srun, whose work lasts until their standard input is closed.

The kernel closes it too when the controller is killed, so nothing has to be cleaned up after one.
"""

import contextlib
import os
import re
import signal
import socket
import subprocess
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Self

import trio

from .. import _linux
from .._errors import logger
from .._nurseries import open_hidden_nursery
from .._settings import Settings
from .._transport.unix import close_in_forks

_CHUNK = 1 << 16
_LONGEST_LINE = 1 << 24  # scontrol puts all the nodes of a job on one
_LAST_LINES = 8


class Tether:
    """One run of a program. Its stdout and stderr are read as one stream of lines."""

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        settings: Settings,
        *,
        env: Mapping[str, str] | None = None,
        grace: float | None = None,
    ) -> None:
        """``grace`` is the time that it has to exit by itself, if not that of the settings."""
        self.name = name
        self._settings = settings
        self._grace = grace or settings.grace
        self._unread = b""
        self._last_lines: deque[str] = deque(maxlen=_LAST_LINES)
        self._is_ready = False
        with contextlib.ExitStack() as on_error:
            self._input, theirs = map(on_error.enter_context, socket.socketpair())
            close_in_forks(self._input)
            try:
                self._process = subprocess.Popen(
                    command,
                    env=env,
                    stdin=theirs.fileno(),
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    # Ctrl-C is for the controller alone, which then ends the rest in good order.
                    start_new_session=True,
                )
            except OSError as error:
                raise ConnectionError(f"cannot run {command[0]}: {error.strerror}") from None
            on_error.pop_all()
        theirs.close()
        assert self._process.stdout is not None
        self._output = self._process.stdout
        os.set_blocking(self._output.fileno(), False)

    async def __aenter__(self) -> Self:
        return self

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            self._input.shutdown(socket.SHUT_WR)
        deadlines = (self._grace, signal.SIGTERM), (self._settings.terminate, signal.SIGKILL)
        # The far end must be let go however the block ended. The deadlines bound this.
        with self._input, self._output, trio.CancelScope(shield=True):
            for seconds, number in deadlines:
                with trio.move_on_after(seconds):
                    await self.follow()
                os.killpg(self._process.pid, number)  # unreaped, so the number is still its own
            await _linux.wait_for_exit(self._process.pid)
            self._process.wait()

    def tell(self, line: bytes) -> None:
        """Write what is short enough never to wait for room."""
        with contextlib.suppress(ConnectionError):  # it has exited, and its output says why
            self._input.sendall(line)

    async def expect(self, pattern: str) -> re.Match[str]:
        """Wait for a line by which the program says that it got so far, or raise its last words."""
        with trio.move_on_after(self._settings.launch):
            while (line := await self._receive()) is not None:
                if match := re.fullmatch(pattern, line):
                    self._last_lines.clear()
                    self._is_ready = True
                    return match
            raise ConnectionError(self.obituary())
        raise self._overdue()

    async def follow(self) -> None:
        """Wait until the program has exited, and log what it says once it is ready."""
        while (line := await self._receive()) is not None:
            if line and self._is_ready:
                logger.warning("%s: %s", self.name, line)

    async def answer(self) -> list[str]:
        """Return the lines of a program that is to exit with status 0."""
        lines: list[str] = []
        with trio.move_on_after(self._settings.launch):
            while (line := await self._receive()) is not None:
                lines.append(line)
            if self._status():
                raise ConnectionError(self.obituary())
            return lines
        raise self._overdue()

    def obituary(self) -> str:
        status = self._status()
        how = f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
        return self._with_last_lines(how)

    def _overdue(self) -> ConnectionError:
        return ConnectionError(self._with_last_lines(f"took over {self._settings.launch:g} s"))

    def _with_last_lines(self, what: str) -> str:
        said = "\n    ".join(self._last_lines)
        return f"{self.name} {what}{': ' * bool(said)}{said}"

    def _status(self) -> int:
        ended = os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOWAIT)
        assert ended is not None
        return ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    async def _receive(self) -> str | None:
        """Return the next line, or None once the program has exited and all is read."""
        while b"\n" not in self._unread and len(self._unread) < _LONGEST_LINE:
            if data := await self._read():
                self._unread += data
            elif self._unread:
                break
            else:
                return None
        data, _, self._unread = self._unread.partition(b"\n")
        if line := data.decode(errors="replace").strip():
            self._last_lines.append(line)
        return line

    async def _read(self) -> bytes:
        # The end of the output would not do for a sign: a child or a shared ssh may keep it open.
        fd, pid = self._output.fileno(), self._process.pid
        await race(partial(trio.lowlevel.wait_readable, fd), partial(_linux.wait_for_exit, pid))
        with contextlib.suppress(BlockingIOError):
            if data := os.read(fd, _CHUNK):
                return data
        await _linux.wait_for_exit(pid)
        return b""


async def race(*functions: Callable[[], Awaitable[object]]) -> None:
    """Run all until one has returned."""

    async def run(function: Callable[[], Awaitable[object]]) -> None:
        await function()
        nursery.cancel_scope.cancel()

    async with open_hidden_nursery() as nursery:
        for function in functions:
            nursery.start_soon(run, function)


async def ask(
    command: Sequence[str], settings: Settings, env: Mapping[str, str] | None = None
) -> list[str]:
    """Run a short command and return its lines, or raise `ConnectionError` with them."""
    async with Tether(command[0], command, settings, env=env, grace=settings.terminate) as tether:
        return await tether.answer()
