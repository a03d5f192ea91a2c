"""What the processes share in place of an operating system."""

import contextlib
import functools
import itertools
import random
import socket
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import trio

from .._host.daemon import Daemon
from .._network.memory import MemoryInternet
from .._nurseries import open_hidden_nursery
from .._runtime.controller import Controller, open_controller
from .._runtime.platform import Worker
from .._runtime.system import ThreadWorker
from .._settings import Settings
from .blobs import MemoryBlobs
from .links import MemoryLink
from .process import TaskProcess
from .seams import TaskControllerPlatform, TaskLauncher

W = TypeVar("W", bound="World")


class World:
    """This one has real threads and no delays. A simulation overrides the hooks."""

    def __init__(self, nursery: trio.Nursery, rng: random.Random, internet: MemoryInternet) -> None:
        self.nursery = nursery
        self.rng = rng
        self.internet = internet
        self._thread = threading.get_ident()
        self._token = trio.lowlevel.current_trio_token()
        self.processes: dict[TaskProcess, None] = {}
        """All whose tasks have not ended, oldest first."""
        self.new_pid = itertools.count(1001).__next__

    def random_id(self) -> int:
        # Of one length, in text and on the wire.
        return 1 << 61 | self.rng.getrandbits(60)

    def start_controller(self, machine: str) -> TaskControllerPlatform:
        """The process holds the controller's links and threads. Its tasks are the caller's."""
        process = TaskProcess(self, "controller", machine, None)
        process.start(trio.sleep_forever)
        return TaskControllerPlatform(process)

    def start_daemon(
        self, machine: str, start: Callable[[Daemon], Awaitable[object]], parent: TaskProcess | None
    ) -> TaskProcess:
        process = TaskProcess(self, "daemon", machine, parent)
        network = self.internet.machine(machine)

        async def serve_host() -> None:
            async with open_hidden_nursery() as nursery:
                launcher, blobs = TaskLauncher(process), MemoryBlobs()
                daemon = Daemon(machine, launcher, blobs, lambda: network, self.random_id, nursery)
                nursery.start_soon(start, daemon)
                await daemon.wait_until_stopped()
                nursery.cancel_scope.cancel()

        process.start(serve_host)
        return process

    def close(self) -> None:
        for process in list(self.processes):
            process.kill()

    # Hooks

    def start_thread(self, process: TaskProcess, name: str) -> Worker:
        return ThreadWorker(name)

    def soon(self, callback: Callable[[], object]) -> None:
        """From any thread: call back on the loop, as a process notices that it has work."""
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(callback)

    def on_loop(self, function: Callable[[], object]) -> None:
        """From any thread: call a function on the loop, and wait for it."""
        if threading.get_ident() == self._thread:
            function()
        else:
            trio.from_thread.run_sync(function, trio_token=self._token)

    async def pause(self) -> None:
        """Take the time that starting a process takes."""
        await trio.lowlevel.checkpoint()

    def frames_to_read(self, arrived: int) -> int:
        return arrived

    def on_send(self, link: MemoryLink, frame: bytes, attachment: object) -> None:
        pass

    def on_delivery(self, link: MemoryLink, frame: bytes) -> None:
        pass

    def on_start(self, process: TaskProcess) -> None:
        pass

    def on_exit(self, process: TaskProcess) -> None:
        pass


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_world(make: Callable[[trio.Nursery], W]) -> AsyncIterator[W]:
    """Leaving the block kills the processes, and waits for the work that their threads are at."""
    async with open_hidden_nursery() as nursery:
        world = make(nursery)
        try:
            yield world
        finally:
            world.close()


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_in_process_controller(settings: Settings) -> AsyncIterator[Controller]:
    """Open a controller whose daemons and procs are tasks. `HostMesh.local` inside it joins it."""
    rng = random.Random()
    internet = MemoryInternet(rng, jitter=0)
    async with open_world(lambda nursery: World(nursery, rng, internet)) as world:
        make_platform = functools.partial(world.start_controller, socket.gethostname())
        async with open_controller(make_platform, settings) as controller:
            yield controller
