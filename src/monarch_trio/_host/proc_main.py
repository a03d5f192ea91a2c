"""Makes a fork behave like a fresh interpreter, from its start to its exit."""

import atexit
import contextlib
import faulthandler
import gc
import io
import os
import signal
import socket
import sys
import threading
import types
from collections.abc import Callable
from typing import NoReturn

import trio

from .. import _linux
from .._runtime.meter import SLATE_BYTES, Slate
from .._runtime.platform import BOARD_SLOTS
from .._runtime.proc import run_proc
from .._runtime.system import System
from .._transport.unix import UnixLink
from .._wire import framing
from .._wire.messages import Welcome, unpack
from .stack_dump import offer_stacks

_BOARD_BYTES = 8 * BOARD_SLOTS
SHARED_BYTES = _BOARD_BYTES + SLATE_BYTES


def map_board_and_slate(fd: int) -> tuple[memoryview, memoryview]:
    memory = _linux.map_file(fd, SHARED_BYTES, private=False)
    return memory[:_BOARD_BYTES].cast("q"), memory[_BOARD_BYTES:]


def proc_main(sock: socket.socket, board_fd: int, set_up: Callable[[], None]) -> NoReturn:
    board, slate = map_board_and_slate(board_fd)
    os.close(board_fd)
    welcome = _read_welcome(sock)
    _linux.die_with_parent()  # by now, that is the daemon
    _linux.become_subreaper()  # what we start stays below us, and so is not taken for litter
    _renew()
    set_up()

    async def main() -> None:
        await run_proc(System(board, Slate(slate), _obey), UnixLink(sock), welcome)

    trio.run(main)
    threading._shutdown()  # type: ignore[attr-defined]
    _exit(0)


def _read_welcome(sock: socket.socket) -> Welcome:
    header = sock.recv(framing.HEADER_SIZE, socket.MSG_WAITALL)
    if not header:
        os._exit(1)
    welcome: Welcome = unpack(sock.recv(framing.body_size(header), socket.MSG_WAITALL))
    return welcome


def _renew() -> None:
    # Unbuffered, so that nothing is lost in a crash.
    for name, fd in (("stdout", 1), ("stderr", 2)):
        raw = io.FileIO(fd, "w", closefd=False)
        stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    if sys.version_info >= (3, 14):
        from multiprocessing import context

        # Only a fork has the classes that came by value, such as a script's dataset. Unlike
        # set_start_method, this leaves the user free to choose.
        context._default_context._default_context = context.ForkContext()
        faulthandler.enable(c_stack=False)  # which would crowd the last words out of a report
    else:
        faulthandler.enable()
    offer_stacks()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.modules["__main__"] = types.ModuleType("__main__")
    # Python's own generator reseeds itself.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def _obey(request: SystemExit) -> NoReturn:
    if not isinstance(request.code, int | None):
        print(request.code, file=sys.stderr)
    _exit(request.code if isinstance(request.code, int) else int(request.code is not None))


def _exit(status: int) -> NoReturn:
    """Do what an interpreter's exit does that anyone can see, and skip freeing every module."""
    atexit._run_exitfuncs()
    # What was preloaded is frozen, so these look only at what this proc has made.
    for each in gc.get_objects():
        if issubclass(type(each), io.IOBase):
            with contextlib.suppress(Exception):
                each.flush()
    gc.collect()
    _linux.flush_c_streams()
    os._exit(status)
