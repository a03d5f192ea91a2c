"""Starts real procs, by choosing or starting the fork server that suits them."""

import functools
import itertools
import os
import pickle
import signal
import socket
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import trio

from .. import _linux
from .._nurseries import open_hidden_nursery
from .._runtime.system import HOST_ARGUMENTS, ROLE_VARIABLE
from .._wire.messages import Command, Origin, ProcSpec, SpawnProcs, host_of
from .forkserver import PROCS_IN_A_BATCH, PYTHON_VERSION, ForkProcs, ForkServer, Setup, send_request
from .process import ChildProcess
from .reaper import Reaper
from .seam import LaunchError, Process

_IDLE_SERVERS = 4
_LOG_TAIL = 4000
_SERVER_FD = 3
# Read as a process starts, so that setting them in a fork would do nothing.
_READ_AT_START = (b"PYTHON", b"LD_", b"MALLOC_", b"GLIBC_", b"LANG", b"LC_")
# Changes with every test, and no import depends on it.
_VOLATILE = b"PYTEST_CURRENT_TEST"


def _start_up_part(environ: dict[bytes, bytes]) -> frozenset[tuple[bytes, bytes]]:
    return frozenset(item for item in environ.items() if item[0].startswith(_READ_AT_START))


def server_sockets() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


class _Server:
    def __init__(self, sock: socket.socket, log: int | None = None) -> None:
        self.socket = sock
        self.log = log
        self.pid = 0
        self.users = 0
        self.ready = trio.Event()
        self.error: LaunchError | None = None

    async def ask(self, request: object, fds: Sequence[int] = ()) -> Any:
        try:
            send_request(self.socket, request, fds)
            await trio.lowlevel.wait_readable(self.socket)
            return pickle.loads(self.socket.recv(1 << 16))
        except (OSError, EOFError, trio.ClosedResourceError):
            raise self._obituary() from None

    def _obituary(self) -> LaunchError:
        text = ""
        if self.log is not None:
            start = max(0, os.fstat(self.log).st_size - _LOG_TAIL)
            text = os.pread(self.log, _LOG_TAIL, start).decode(errors="replace").strip()
        last_line = text.rpartition("\n")[2]
        return LaunchError(f"its interpreter exited{': ' * bool(text)}{last_line}", text)

    def close(self) -> None:
        if self.socket.fileno() >= 0:
            trio.lowlevel.notify_closing(self.socket)
            self.socket.close()
        if self.log is not None:
            os.close(self.log)
            self.log = None


class ForkingLauncher:
    def __init__(self, base_socket: socket.socket, base_pid: int, nursery: trio.Nursery) -> None:
        """The *base* is a server that was forked from the daemon before that ran any loop."""
        self._nursery = nursery
        self._reaper = Reaper()
        self._environ = dict(os.environb)
        self._servers: dict[Hashable, _Server] = {}
        self._base_key = (None, None, _start_up_part(self._environ))
        base = self._servers[self._base_key] = _Server(base_socket)
        base.ready.set()
        self._register(self._base_key, base, base_pid)

    async def launch(
        self, order: SpawnProcs, on_started: Callable[[ProcSpec, Process], None]
    ) -> None:
        origin = order.origin
        groups: dict[Hashable, tuple[Setup, list[ProcSpec]]] = {}
        for spec in order.procs:
            command, threads = spec.command, _threads(order, spec)
            key = command.program, command.args, frozenset(command.env.items()), threads
            if key not in groups:
                environ = self._environ_for(origin, command, threads)
                # The user's modules may have changed by the time that another controller comes.
                tenant = host_of(order.placement.address(spec.rank)) if order.preload else ""
                setup = Setup(
                    environ, origin.cwd, origin.path, order.preload, order.optional_preload, tenant
                )
                groups[key] = setup, []
            groups[key][1].append(spec)
        try:
            async with open_hidden_nursery() as nursery:
                for setup, specs in groups.values():
                    # A server of its own for each rank would save nothing.
                    shared = len(specs) > 1 or len(groups) == 1
                    nursery.start_soon(self._launch_group, setup, specs, shared, on_started)
        except (OSError, ExceptionGroup) as error:
            first = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
            if not isinstance(first, OSError | LaunchError):
                raise
            raise LaunchError(str(first), getattr(first, "stderr", "")) from None

    def _environ_for(self, origin: Origin, command: Command, threads: int) -> dict[bytes, bytes]:
        own = {os.fsencode(name): os.fsencode(value) for name, value in command.env.items()}
        return {b"OMP_NUM_THREADS": b"%d" % threads, **(origin.environ or self._environ), **own}

    async def _launch_group(
        self,
        setup: Setup,
        specs: list[ProcSpec],
        shared: bool,
        on_started: Callable[[ProcSpec, Process], None],
    ) -> None:
        server = self._server_for(specs[0].command, setup, shared)
        server.users += 1
        try:
            await server.ready.wait()
            if server.error is not None:
                raise server.error
            for start in range(0, len(specs), PROCS_IN_A_BATCH):
                batch = specs[start : start + PROCS_IN_A_BATCH]
                await self._fork_procs(
                    server, setup._replace(optional_preload=()), batch, on_started
                )
        finally:
            server.users -= 1
            self._retire_idle_servers()

    async def _fork_procs(
        self,
        server: _Server,
        setup: Setup,
        specs: list[ProcSpec],
        on_started: Callable[[ProcSpec, Process], None],
    ) -> None:
        processes: list[ChildProcess] = []
        try:
            async with self._reaper.lock:
                processes += (ChildProcess(self._reaper) for _ in specs)
                fds = list(itertools.chain.from_iterable(each.child_fds for each in processes))
                pids = await self._fork(server, ForkProcs(setup, [s.binding for s in specs]), fds)
            for spec, process, pid in zip(specs, processes, pids, strict=True):
                process.pid = pid
                on_started(spec, process)
        finally:
            for process in processes:
                for fd in process.child_fds:
                    os.close(fd)
                if not process.pid:
                    process.link.close()
                    process.close_pipes()

    async def _fork(self, server: _Server, request: object, fds: list[int]) -> list[int]:
        # Forking is quick, and children that we did not hear of would be taken for orphans.
        with trio.CancelScope(shield=True):
            pids: list[int] = await server.ask(request, fds)
        if not pids:
            raise LaunchError("the system refused to fork")
        self._reaper.children.update(pids)
        return pids

    # Servers

    def _server_for(self, command: Command, setup: Setup, shared: bool) -> _Server:
        key: Hashable = (command.program, command.args, _start_up_part(setup.environ))
        forkable = key == self._base_key
        if shared and (setup.preload or setup.optional_preload):
            environ = frozenset(item for item in setup.environ.items() if item[0] != _VOLATILE)
            key = (key, environ, *setup[1:])
        else:
            if command.args is not None:  # a wrapper may read any variable
                key = (key, frozenset(command.env.items()))
            setup = Setup(setup.environ, setup.cwd, (), (), ())
        server = self._servers.pop(key, None)
        if server is None:
            ours, theirs = server_sockets()
            server = _Server(ours, _linux.anonymous_file(0))
            start = functools.partial(self._start_server, key, server, theirs, command, setup)
            self._nursery.start_soon(start, self._servers.get(self._base_key) if forkable else None)
        self._servers[key] = server  # the most recently used come last
        return server

    async def _start_server(
        self,
        key: Hashable,
        server: _Server,
        theirs: socket.socket,
        command: Command,
        setup: Setup,
        base: _Server | None,
    ) -> None:
        assert server.log is not None
        server.users += 1
        try:
            with theirs:
                async with self._reaper.lock:
                    fds = [theirs.fileno(), server.log, server.log]
                    if base is not None and base is not server and base.ready.is_set():
                        pid = (await self._fork(base, ForkServer(), fds))[0]
                    else:
                        pid = _run_command(command, setup, fds)
                    self._register(key, server, pid)
            if (version := await server.ask(setup)) != PYTHON_VERSION:
                raise LaunchError(
                    f"it is Python {version}, and code travels from Python {PYTHON_VERSION}; "
                    "use one minor version"
                )
        except (LaunchError, OSError, ValueError) as error:
            server.error = error if isinstance(error, LaunchError) else LaunchError(str(error))
            self._retire(key, server)
        server.users -= 1
        server.ready.set()
        if not server.pid:
            server.close()

    def _register(self, key: Hashable, server: _Server, pid: int) -> None:
        server.pid = pid
        self._reaper.children.add(pid)
        self._nursery.start_soon(self._bury_server, key, server)

    async def _bury_server(self, key: Hashable, server: _Server) -> None:
        try:
            await self._reaper.reap(server.pid)
            self._retire(key, server)
            await server.ready.wait()
        finally:
            server.close()

    def _retire(self, key: Hashable, server: _Server) -> None:
        if self._servers.get(key) is server:
            del self._servers[key]
        self._reaper.signal(server.pid, signal.SIGKILL)

    def _retire_idle_servers(self) -> None:
        idle = [key for key, each in self._servers.items() if not each.users]
        for key in [each for each in idle if each != self._base_key][:-_IDLE_SERVERS]:
            self._retire(key, self._servers[key])


def _threads(order: SpawnProcs, spec: ProcSpec) -> int:
    """A fair share of the cores."""
    placement = order.placement
    on_one_machine = order.origin.environ is not None
    procs = placement.per_host * (len(placement.hosts) if on_one_machine else 1)
    return len(spec.binding.cpus) or max(1, len(_linux.usable_cpus()) // procs)


def _run_command(command: Command, setup: Setup, fds: Sequence[int]) -> int:
    program = command.program or sys.executable
    return os.posix_spawnp(
        program,
        [program, *(HOST_ARGUMENTS if command.args is None else command.args)],
        {**setup.environ, ROLE_VARIABLE.encode(): b"server %d" % _SERVER_FD},
        file_actions=[
            (os.POSIX_SPAWN_DUP2, fd, target)
            for fd, target in zip(fds, (_SERVER_FD, 1, 2), strict=True)
        ],
        setpgroup=0,  # out of reach of Ctrl-C. Conda's Pythons lack setsid here
    )
