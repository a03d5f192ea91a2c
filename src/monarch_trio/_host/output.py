"""Cuts what procs write into lines, and sends those to the controller."""

from __future__ import annotations

import collections
import re
from typing import TYPE_CHECKING

import trio

from .._wire import messages as wire
from .seam import Stream

if TYPE_CHECKING:
    from .host import Host

_LONGEST_LINE = 1 << 20
_KEPT_LINES, _TAIL_LINES, _TAIL_WIDTH = 400, 30, 500
# After a fatal signal, Python lists each stack with the innermost frame first.
_DEEP_STACK = re.compile(r'((?:^  File ".*", line \d+ in .*\n){6})(?:  File .*\n)+', re.MULTILINE)


class Courier:
    """Carries all of a host's output. A controller that falls behind makes the procs wait."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._controller = wire.controller_placement(host.home).address(0)
        self._unconfirmed = 0
        self._confirming = trio.Lock()

    def send(self, output: wire.Output, size: int) -> None:
        self._unconfirmed += size
        self._host.router.send(self._controller, output)

    async def wait_for_room(self) -> None:
        async with self._confirming:
            if (size := self._unconfirmed) > self._host.settings.window:
                await self._host.flush([self._controller])
                self._unconfirmed -= size


class ProcOutput:
    def __init__(self, courier: Courier, mesh_name: str, rank: str, logs: wire.Logs) -> None:
        self.wait_for_room = courier.wait_for_room
        self._courier = courier
        self._label = mesh_name, rank
        self._logs = logs
        self._unfinished: dict[Stream, bytearray] = {"stdout": bytearray(), "stderr": bytearray()}
        self._tail: collections.deque[str] = collections.deque(maxlen=_KEPT_LINES)

    def feed(self, stream: Stream, data: bytes) -> None:
        buffer = self._unfinished[stream]
        buffer += data
        if (end := data.rfind(b"\n")) >= 0:
            end += len(buffer) - len(data)
            self._emit(stream, buffer[:end])
            del buffer[: end + 1]
        elif len(buffer) > _LONGEST_LINE:
            self._emit(stream, buffer)
            buffer.clear()

    def finish(self) -> str:
        """Send the half lines too, and return the end of stderr."""
        for stream, buffer in self._unfinished.items():
            if buffer:
                self._emit(stream, buffer)
        text = _DEEP_STACK.sub(r"\1  ...\n", "".join(f"{line}\n" for line in self._tail))
        return "\n".join(text.splitlines()[-_TAIL_LINES:])

    def _emit(self, stream: Stream, data: bytearray) -> None:
        lines = data.decode(errors="backslashreplace").split("\n")
        if stream == "stderr":
            self._tail += (line[:_TAIL_WIDTH] for line in lines[-_KEPT_LINES:])
        if self._logs != "off":
            output = wire.Output(*self._label, stream, lines, self._logs == "fold")
            self._courier.send(output, len(data) + 100)
