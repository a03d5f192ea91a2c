"""The platform of a real process."""

import contextlib
import os
import queue
import secrets
import site
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Literal

import trio

from .. import _linux
from .._transport.shared_memory import SegmentPool
from .._transport.unix import UnixLink, link_pair
from .._wire.messages import Origin
from .meter import Slate
from .platform import BOARD_SLOTS, Board, ControllerPlatform

HOST_ARGUMENTS = ("-P", "-m", "monarch_trio._host")
"""What makes a Python interpreter a daemon or a fork server."""

ROLE_VARIABLE = "MONARCH_TRIO_ROLE"


class ThreadWorker:
    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.submit: Callable[[Callable[[], object]], None] = self._jobs.put
        self._token = trio.lowlevel.current_trio_token()
        # A daemon thread, so that a proc can exit while an endpoint is still at work.
        self._thread = threading.Thread(target=self._work, name=name, daemon=True)
        self._thread.start()

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job

    def post(self, callback: Callable[[], object]) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(callback)

    def park(self) -> None:
        self._permits.get()

    def unpark(self) -> None:
        self._permits.put(None)

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def close(self) -> None:
        self._jobs.put(None)


class System:
    in_process = False
    link_pair = staticmethod(link_pair)
    start_worker = ThreadWorker

    def __init__(self, board: Board, slate: Slate, on_exit: Callable[[SystemExit], None]) -> None:
        self.blobs = SegmentPool()
        self.board = board
        self.slate = slate
        self.pid = os.getpid()
        self._on_exit = on_exit

    def random_id(self) -> int:
        return secrets.randbits(62)

    def exit(self, request: SystemExit) -> None:
        self._on_exit(request)


class LocalDaemon:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        self.link = UnixLink(ours)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, *HOST_ARGUMENTS],
                env={**os.environ, ROLE_VARIABLE: f"daemon {theirs.fileno()} {os.getpid()}"},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                # Ctrl-C is for the controller alone, which then ends the rest in good order.
                start_new_session=True,
            )

    async def aclose(self) -> None:
        self.link.close()
        if self._process.poll() is None:
            await _linux.wait_for_exit(self._process.pid)
            self._process.wait()


class ControllerSystem(System):
    start_daemon = LocalDaemon
    host_name = staticmethod(socket.gethostname)

    def __init__(self) -> None:
        super().__init__([0] * BOARD_SLOTS, Slate(), lambda _: None)

    def origin(self) -> Origin:
        installed = (sys.base_prefix + "/lib", *site.getsitepackages(), site.getusersitepackages())
        entries = (os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
        path = tuple(os.fsencode(entry) for entry in entries if not entry.startswith(installed))
        return Origin(os.getcwdb(), path, dict(os.environb))

    def write(self, stream: Literal["stdout", "stderr"], text: str) -> None:
        file = getattr(sys, stream)
        encoding = getattr(file, "encoding", None) or "utf-8"
        # A closed pipe, as after `| head`, is no reason to fail the mesh.
        with contextlib.suppress(OSError, ValueError):
            file.write(text.encode(encoding, "backslashreplace").decode(encoding))
            file.flush()


controller_platform = trio.lowlevel.RunVar[Callable[[], ControllerPlatform]](
    "controller_platform", ControllerSystem
)
"""Makes the platform of each new controller. A simulation sets its own."""
