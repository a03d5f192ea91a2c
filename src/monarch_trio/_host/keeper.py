"""The three processes of a host: the keeper, its child the daemon, and the first fork server.

Keeper and daemon are both subreapers and watch each other. Whichever survives kills all below.
"""

import contextlib
import functools
import gc
import os
import resource
import secrets
import shutil
import signal
import socket
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, NoReturn

import trio

from .. import _linux
from .._nurseries import open_hidden_nursery
from .._transport.shared_memory import SegmentPool
from . import forkserver
from .daemon import Daemon
from .launcher import ForkingLauncher, server_sockets
from .reaper import collect, kill_descendants

if TYPE_CHECKING:
    from .._network.seam import Network

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def run_host(
    start: Callable[[Daemon], Awaitable[object]],
    *,
    depends_on: Iterable[int] = (),
    private_fds: Iterable[int] = (),
) -> NoReturn:
    """Become the keeper of a new daemon, which runs ``start`` and serves until it is stopped.

    It stops as well when any of the processes ``depends_on`` exits. Only it keeps ``private_fds``.
    """
    _linux.become_subreaper()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an ignored one would be inherited
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)  # until each has its handlers
    gc.freeze()
    watched = (os.getpid(), *depends_on)
    temporary = os.path.abspath(os.environ.get("TMPDIR") or "/tmp")
    scratch = os.path.join(temporary, f"monarch-trio-{secrets.token_hex(8)}")
    if (daemon := os.fork()) == 0:
        forkserver.run_and_exit(lambda: _daemon_main(start, watched, private_fds, scratch))
    for fd in private_fds:
        os.close(fd)
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: os.kill(daemon, signal.SIGTERM))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    os.waitid(os.P_PID, daemon, os.WEXITED | os.WNOWAIT)
    signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    status = collect(daemon)
    _leave_nothing(scratch)
    os._exit(status if status >= 0 else 128 - status)


def _leave_nothing(scratch: str) -> None:
    kill_descendants()
    shutil.rmtree(scratch, ignore_errors=True)


def _daemon_main(
    start: Callable[[Daemon], Awaitable[object]],
    watched: Iterable[int],
    private_fds: Iterable[int],
    scratch: str,
) -> None:
    _linux.become_subreaper()
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    ours, theirs = server_sockets()
    if (server := os.fork()) == 0:
        ours.close()
        forkserver.run_and_exit(lambda: _server_main(theirs, private_fds))
    theirs.close()
    # Each proc takes four descriptors here. The procs keep the limit that the user set.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        trio.run(_serve, start, watched, functools.partial(ForkingLauncher, ours, server), scratch)
    finally:
        _leave_nothing(scratch)


def _server_main(sock: socket.socket, private_fds: Iterable[int]) -> None:
    os.setsid()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    for fd in private_fds:
        os.close(fd)
    forkserver.serve(sock, dict(os.environb))


def _real_network() -> "Network":
    from .._network.websockets import WebSocketNetwork

    return WebSocketNetwork()


async def _serve(
    start: Callable[[Daemon], Awaitable[object]],
    watched: Iterable[int],
    make_launcher: Callable[[trio.Nursery], ForkingLauncher],
    scratch: str,
) -> None:
    async def stop_after(pid: int) -> None:
        await _linux.wait_for_exit(pid)
        daemon.stop()

    async def stop_on_signal() -> None:
        async for _ in signals:
            daemon.stop(graceful=True)

    with trio.open_signal_receiver(*_STOP_SIGNALS) as signals:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
        async with open_hidden_nursery() as nursery:
            random_id = functools.partial(secrets.randbits, 62)
            name, launcher = socket.gethostname(), make_launcher(nursery)
            daemon = Daemon(name, launcher, SegmentPool(), _real_network, random_id, nursery)
            daemon.scratch = scratch
            nursery.start_soon(stop_on_signal)
            for pid in watched:
                nursery.start_soon(stop_after, pid)
            nursery.start_soon(start, daemon)
            await daemon.wait_until_stopped()
            signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
            nursery.cancel_scope.cancel()
