"""The stacks of a proc that runs no Python: a signal handler in C writes them to a file."""

import faulthandler
import os
import signal
from collections.abc import Callable

import trio

from .. import _linux

# Ignored until there is a handler, and sent by nobody else, since a proc has no terminal.
_SIGNAL = signal.SIGWINCH
_FILE_NAME = "stacks of monarch_trio"
_POLL_SECONDS = 0.05


def offer_stacks() -> None:
    """In the proc."""
    faulthandler.register(_SIGNAL, _linux.open_anonymous_log(_FILE_NAME))


async def fetch_stacks(pid: int, send_signal: Callable[[signal.Signals], None]) -> str:
    """In its daemon. This waits for as long as the proc is stopped."""
    if (path := _linux.find_anonymous_log(pid, _FILE_NAME)) is None:
        return ""
    os.truncate(path, 0)
    send_signal(_SIGNAL)
    text = b""
    while True:
        await trio.sleep(_POLL_SECONDS)
        earlier, text = text, path.read_bytes()
        if text == earlier and text.endswith(b"\n"):
            return text.decode(errors="replace")
