"""A process that has done its imports, and forks procs. It runs no loop and starts no thread."""

import contextlib
import functools
import gc
import importlib
import os
import pickle
import socket
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn, TypeAlias

from .. import _linux
from .._wire.messages import Binding
from .proc_main import proc_main

FDS_OF_A_PROC = 4
PROCS_IN_A_BATCH = 48  # the kernel passes at most 253 descriptors at once
PYTHON_VERSION = "{}.{}".format(*sys.version_info)

_Start: TypeAlias = Callable[[int, Sequence[int]], None]


class Setup(NamedTuple):
    """What a fresh interpreter would have been started with."""

    environ: dict[bytes, bytes]
    cwd: bytes
    path: tuple[bytes, ...]
    preload: tuple[str, ...]
    optional_preload: tuple[str, ...]
    tenant: str = ""
    """Whose procs alone may share what was preloaded. Empty: anyone's."""

    def apply(self, base: dict[bytes, bytes]) -> None:
        """``base`` is the environment that the daemon last gave this process."""
        # Only the difference, so that what a wrapper or a preloaded module has set stays.
        for name in base.keys() - self.environ.keys():
            os.environb.pop(name, None)
        for name, value in self.environ.items() - base.items():
            os.environb[name] = value
        time.tzset()
        with contextlib.suppress(OSError):  # another machine need not have it
            os.chdir(self.cwd)
        sys.path[:0] = (entry for entry in map(os.fsdecode, self.path) if entry not in sys.path)
        importlib.invalidate_caches()
        for module in self.preload:
            importlib.import_module(module)
        for module in self.optional_preload:
            with contextlib.suppress(ImportError):
                importlib.import_module(module)


class ForkProcs(NamedTuple):
    setup: Setup
    bindings: list[Binding]


class ForkServer(NamedTuple):
    """Comes with the new server's socket and its log."""


def run_and_exit(function: Callable[[], object]) -> NoReturn:
    """A forked child must never return into its parent's frames."""
    try:
        function()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def send_request(sock: socket.socket, request: object, fds: Sequence[int]) -> None:
    # In a file, since an environment can be larger than a packet.
    with open(_linux.anonymous_file(0), "wb") as file:
        pickle.dump(request, file)
        file.seek(0)
        socket.send_fds(sock, [b"."], [file.fileno(), *fds])


def serve(sock: socket.socket, environ: dict[bytes, bytes] | None) -> None:
    """Answer requests until the daemon hangs up.

    ``environ`` is None if the server was started with that of the `Setup` that is to come.
    """
    gc.freeze()  # so that collections in the children do not copy our pages
    while fds := socket.recv_fds(sock, 1, 253)[1]:
        with open(fds.pop(0), "rb") as file:
            request = pickle.load(file)
        if isinstance(request, Setup):
            gc.disable()  # imports make little garbage, and the search for it is slow
            request.apply(request.environ if environ is None else environ)
            environ = request.environ
            sys.stdout.flush()
            gc.freeze()
            gc.enable()
            sock.send(pickle.dumps(PYTHON_VERSION))
        else:
            start = functools.partial(_child, request, environ or {})
            count = len(request.bindings) if isinstance(request, ForkProcs) else 1
            sock.send(_fork_orphans(sock, start, count, fds))
        for fd in fds:
            os.close(fd)


def _fork_orphans(sock: socket.socket, start: _Start, count: int, fds: list[int]) -> bytes:
    """Fork twice, so that the children pass to the daemon, which alone reaps and signals them."""
    answer, answering = os.pipe()
    if (middle := os.fork()) == 0:
        sock.close()
        os.close(answer)
        run_and_exit(lambda: os.write(answering, pickle.dumps(_fork(start, count, fds, answering))))
    os.close(answering)
    os.waitpid(middle, 0)
    try:
        return os.read(answer, 1 << 16) or pickle.dumps([])
    finally:
        os.close(answer)


def _fork(start: _Start, count: int, fds: list[int], answering: int) -> list[int]:
    pids = []
    for index in range(count):
        own = fds[index * FDS_OF_A_PROC : (index + 1) * FDS_OF_A_PROC]
        if (pid := os.fork()) == 0:
            for fd in {*fds, answering}.difference(own):
                os.close(fd)
            run_and_exit(functools.partial(start, index, own))
        pids.append(pid)
    return pids


def _child(
    request: ForkProcs | ForkServer, environ: dict[bytes, bytes], index: int, fds: Sequence[int]
) -> None:
    os.setsid()
    link, stdout, stderr, *board = fds
    for fd, target in ((stdout, 1), (stderr, 2)):
        os.dup2(fd, target)
        os.close(fd)
    os.set_inheritable(link, False)
    if isinstance(request, ForkServer):
        serve(socket.socket(fileno=link), environ)
    else:
        _bind(request.bindings[index])
        proc_main(socket.socket(fileno=link), board[0], lambda: request.setup.apply(environ))


def _bind(binding: Binding) -> None:
    try:
        of_nodes = {cpu for node in binding.cpu_nodes for cpu in _linux.cpus_of_numa_node(node)}
        if cpus := [set(each) for each in (binding.cpus, of_nodes) if each]:
            _linux.bind_to_cpus(set.intersection(*cpus))
        if binding.memory_nodes:
            _linux.bind_to_memory(binding.memory_nodes)
    except OSError as error:
        print(f"proc_bind asks for what this host lacks: {binding}: {error}", file=sys.stderr)
        os._exit(1)
