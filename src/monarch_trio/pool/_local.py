"""A system and its worlds on this machine, for the length of a block."""

from __future__ import annotations

import contextlib
import itertools
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import TYPE_CHECKING

import trio

from .. import _linux
from .._network.keys import Key
from .._nurseries import open_hidden_nursery
from .._settings import Settings
from .._shape import Extent
from ._provider import PoolDeviceMeshProvider
from ._system import System, check_labels
from ._worker import check_world_id

if TYPE_CHECKING:
    from ..spmd._group import DeviceType


class _Command:
    """A ``monarch-trio`` command whose daemon exits, at the latest, when this process does."""

    def __init__(self, arguments: Sequence[str], key: Key, env: Mapping[str, str]) -> None:
        self._name = arguments[0]
        options = "--key=-", f"--exit-with={os.getpid()}"
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "monarch_trio", *arguments, *options],
            env={**os.environ, **env},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # Ctrl-C is for the controller alone
        )
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        with self._process.stdin as stdin, self._process.stdout as stdout:
            self._output = trio.lowlevel.FdStream(os.dup(stdout.fileno()))
            stdin.write(key.to_bytes())
        self._reading = trio.Lock()

    async def url(self) -> str:
        async with self._reading:
            line = await self._output.receive_some()
        if not line:
            raise ConnectionError(f"a local {self._name} exited as it started; see its stderr")
        return line.decode().strip()

    def kill(self) -> None:
        """The daemon outlives its keeper only to kill everything below it."""
        self._process.kill()

    async def wait(self) -> None:
        async with self._reading:
            if self._process.poll() is None:
                await _linux.wait_for_exit(self._process.pid)
                self._process.wait()
            with contextlib.suppress(trio.ClosedResourceError), contextlib.closing(self._output):
                async for _ in self._output:  # until the daemon and its fork server are gone
                    pass


async def _end(commands: Sequence[_Command]) -> None:
    for command in commands:
        command.kill()
    # What is left of each only kills its procs and says goodbye, which has a deadline.
    with trio.CancelScope(shield=True):
        for command in commands:
            await command.wait()


class LocalBootstrap:
    """A pool on this machine, from `local_bootstrap`."""

    system: System
    provider: PoolDeviceMeshProvider

    def __init__(self, provider: PoolDeviceMeshProvider, key: Key, preload: bool) -> None:
        self.system = provider.system
        self.provider = provider
        self._key = key
        self._preload = preload
        self._worlds: dict[str, list[_Command]] = {}
        self._names = (f"world_{number}" for number in itertools.count())
        self._closed = False

    def get_mesh_worlds(self) -> list[str]:
        """Return the names of the worlds that have been spawned and not killed."""
        return list(self._worlds)

    async def spawn_mesh(
        self, world: str | None = None, *, labels: Mapping[str, str] | None = None
    ) -> str:
        """Start the workers of one more world, and return its name once it is live."""
        await trio.lowlevel.checkpoint()
        if self._closed:
            raise trio.ClosedResourceError("the block of this local bootstrap has ended")
        if world is None:
            world = next(name for name in self._names if name not in self._worlds)
        check_world_id(world)
        if world in self._worlds:
            raise ValueError(f"world {world} is running already")
        labels = check_labels(labels)
        if bad := [name for name in labels if not name or "=" in name]:
            raise ValueError(f"{bad[0]!r} cannot be the name of a label")
        workers = self._worlds[world] = []
        try:
            for rank in range(self.provider.extent.nelements):
                workers.append(self._start_worker(world, rank, labels))
            for worker in workers:
                await worker.url()
        except BaseException:
            if self._worlds.get(world) is workers:
                await self._kill(world)
            raise
        return world

    def _start_worker(self, world: str, rank: int, labels: Mapping[str, str]) -> _Command:
        size = self.provider.extent.nelements
        arguments = [
            "worker",
            f"--world-id={world}",
            f"--proc-id={world}[{rank}]",
            f"--world-size={size}",
            f"--bootstrap-addr={self.system.url}",
            "--preload" if self._preload else "--no-preload",
            *(f"--extra-proc-labels={name}={value}" for name, value in labels.items()),
        ]
        return _Command(arguments, self._key, _share_of_machine(rank, size))

    async def kill_mesh(self, world: str) -> None:
        """Kill a world's workers and their procs, and wait until they are gone."""
        await trio.lowlevel.checkpoint()
        if world not in self._worlds:
            raise ValueError(f"there is no world {world!r}; there are {self.get_mesh_worlds()}")
        await self._kill(world)

    async def _kill(self, *worlds: str) -> None:
        await _end([worker for world in worlds for worker in self._worlds.pop(world)])

    async def _close(self) -> None:
        self._closed = True
        await self._kill(*self._worlds)


def _share_of_machine(rank: int, size: int) -> dict[str, str]:
    threads = max(1, len(_linux.usable_cpus()) // size)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = [str(index) for index in range(size)] if visible is None else visible.split(",")
    return {
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads)),
        "CUDA_VISIBLE_DEVICES": "".join(gpus[rank : rank + 1]),
    }


@contextlib.asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def local_bootstrap(
    meshes: int = 1,
    hosts: int = 1,
    gpus: int = 1,
    *,
    preload: bool = True,
    device_type: DeviceType | None = None,
    settings: Settings | None = None,
) -> AsyncIterator[LocalBootstrap]:
    """Run a system on loopback, with `meshes` live worlds of ``hosts * gpus`` workers each.

    Args:
        preload: Have workers import torch as they start, so that their procs need not.
        device_type: As for ``open_device_mesh``. The rank of a worker decides its GPU.
        settings: Deadlines and limits.
    """
    Extent(("hosts", "gpus"), (hosts, gpus))  # refuse bad sizes before anything is started
    if meshes < 0:
        raise ValueError(f"meshes must be at least 0, got {meshes!r}")
    key = Key.ephemeral()
    async with contextlib.AsyncExitStack() as stack:
        command = _Command(["system", "--listen=ws://127.0.0.1:0"], key, {})
        stack.push_async_callback(_end, [command])
        system = System(await command.url(), key=key, settings=settings)
        provider = PoolDeviceMeshProvider(hosts, gpus, system, device_type=device_type)
        bootstrap = LocalBootstrap(provider, key, preload)
        stack.push_async_callback(bootstrap._close)
        async with open_hidden_nursery() as nursery:
            for _ in range(meshes):
                nursery.start_soon(bootstrap.spawn_mesh)
        await stack.enter_async_context(system._join_controller())
        yield bootstrap
