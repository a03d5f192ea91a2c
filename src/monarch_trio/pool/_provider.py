"""Leasing worlds, as host meshes and as device meshes."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import TYPE_CHECKING

import trio

from .._errors import logger
from .._mesh.host_mesh import HostMesh, open_hosts
from .._runtime.controller import Controller
from .._runtime.owned_hosts import AttachedHosts, Ticket
from .._shape import Extent
from .._workspace.description import Workspace
from ._messages import Grant, LeaseWorlds
from ._system import System, check_labels
from ._worlds import WorldSnapshot

if TYPE_CHECKING:
    from ..spmd._group import DeviceType
    from ..tensors import DeviceMesh

_MOST_WORLDS_SHOWN = 20


class PoolDeviceMeshProvider:
    """Leases worlds of ``hosts * gpus`` procs from a system, each to one block at a time.

    Args:
        labels: Take only worlds whose procs all have these.
        workspace: Synced to each world as it is leased.
        device_type: As for ``open_device_mesh``.
        stream_logs: Show what procs print on this process's stdout and stderr.
    """

    def __init__(
        self,
        hosts: int,
        gpus: int,
        system: System,
        *,
        labels: Mapping[str, str] | None = None,
        workspace: Workspace | None = None,
        device_type: DeviceType | None = None,
        stream_logs: bool = True,
    ) -> None:
        if not isinstance(system, System):
            raise TypeError(f"expected System(url, key=...), got {system!r}")
        self.extent = Extent(("hosts", "gpus"), (hosts, gpus))
        self.system = system
        self._labels = check_labels(labels)
        self._workspace = workspace
        self.device_type = device_type
        self._stream_logs = stream_logs

    def __repr__(self) -> str:
        return f"<PoolDeviceMeshProvider {self.extent} from {self.system.url}>"

    @contextlib.asynccontextmanager
    async def new_mesh(self, timeout_in_sec: float | None = None) -> AsyncIterator[DeviceMesh]:
        """Wait for a free live world, and lease it for the length of a block.

        If it loses a proc, the block ends with `MeshFailure`. Actors go on ``mesh.procs``.

        Args:
            timeout_in_sec: How long to wait for a world to be free. Starting it comes on top.

        Raises:
            TimeoutError: None was free in time. The text lists the system's worlds.
            ConnectionError: The system cannot be reached.
        """
        async with self.new_meshes(1, timeout_in_sec) as [mesh]:
            yield mesh

    @contextlib.asynccontextmanager
    async def new_meshes(
        self, count: int, timeout_in_sec: float | None = None
    ) -> AsyncIterator[list[DeviceMesh]]:
        """Like `new_mesh`, for several under one deadline. None is held until all are free."""
        from ..tensors import open_device_mesh

        async with (
            self._lease(count, timeout_in_sec) as worlds,
            contextlib.AsyncExitStack() as stack,
        ):
            meshes = []
            for name, hosts in worlds.items():
                procs = await stack.enter_async_context(hosts.spawn_procs(name=name))
                opening = open_device_mesh(procs, device_type=self.device_type)
                meshes.append(await stack.enter_async_context(opening))
            yield meshes

    @contextlib.asynccontextmanager
    async def new_hosts(self, timeout_in_sec: float | None = None) -> AsyncIterator[HostMesh]:
        """Like `new_mesh`, but give the workers with no procs on them yet. This needs no torch."""
        async with self._lease(1, timeout_in_sec) as worlds:
            yield next(iter(worlds.values()))

    @contextlib.asynccontextmanager
    async def _lease(self, count: int, seconds: float | None) -> AsyncIterator[dict[str, HostMesh]]:
        if operator.index(count) < 1:
            raise ValueError(f"count must be at least 1, got {count!r}")
        if seconds is not None and not seconds >= 0:
            raise ValueError(f"timeout_in_sec must be at least 0, or None, got {seconds!r}")
        async with self.system._join_controller() as node:
            search = _Search(self, node, count, math.inf if seconds is None else seconds)
            while True:
                async with contextlib.AsyncExitStack() as stack:
                    if worlds := await search.attempt(stack):
                        await self._furnish(worlds.values())
                        yield worlds
                        return

    async def _furnish(self, worlds: Iterable[HostMesh]) -> None:
        if self._workspace is not None:
            for hosts in worlds:
                await hosts.sync_workspace(self._workspace)


class _Search:
    """The system learns of a death late, so it may offer a world that cannot be reached."""

    def __init__(
        self, provider: PoolDeviceMeshProvider, node: Controller, count: int, seconds: float
    ) -> None:
        self._provider = provider
        self._node = node
        self._count = count
        self._seconds = seconds
        self._deadline = trio.current_time() + seconds
        self._shunned: dict[int, str] = {}

    async def attempt(self, stack: contextlib.AsyncExitStack) -> dict[str, HostMesh]:
        """Return worlds that ``stack`` holds, or none if another attempt is due."""
        provider = self._provider
        ask = await stack.enter_async_context(provider.system._attach(self._node))
        left = max(0.0, self._deadline - trio.current_time())
        seconds = min(left, self._node.settings.liveness) if self._shunned else left
        size = provider.extent.nelements
        wish = LeaseWorlds(int(self._count), size, provider._labels, list(self._shunned), seconds)
        verdict = await ask(wish)
        if verdict.grants:
            return await self._attach_all(verdict.grants, stack)
        if seconds == left:
            raise TimeoutError(self._complaint(verdict.worlds))
        self._shunned.clear()  # those that are still live were out of reach only for a moment
        return {}

    async def _attach_all(
        self, grants: list[Grant], stack: contextlib.AsyncExitStack
    ) -> dict[str, HostMesh]:
        worlds = {}
        for grant in grants:
            name = grant.workers[0].world_id
            try:
                worlds[name] = await stack.enter_async_context(self._attach(name, grant))
            except ConnectionError as error:
                logger.warning("passing over world %s: %s", name, error)
                self._shunned[grant.serial] = f"{name} was passed over: {error}"
                return {}
        return worlds

    def _attach(self, name: str, grant: Grant) -> contextlib.AbstractAsyncContextManager[HostMesh]:
        provider = self._provider
        key = provider.system._key
        tickets = [Ticket(worker.url, key, direct=worker.direct) for worker in grant.workers]
        owned = AttachedHosts(self._node, name, tickets)
        owned.extent = provider.extent
        return open_hosts(lambda _: owned, provider._stream_logs, False, None)

    def _complaint(self, worlds: list[WorldSnapshot]) -> str:
        provider = self._provider
        wanted = "a free live world" if self._count == 1 else f"{self._count} free live worlds"
        labels = f" labelled {provider._labels}" if provider._labels else ""
        seen = [str(world) for world in worlds[:_MOST_WORLDS_SHOWN]]
        if len(worlds) > len(seen):
            seen.append(f"{len(worlds) - len(seen)} more")
        return "; ".join(
            [
                f"waited {self._seconds:g} s for {wanted} of {provider.extent.nelements} procs"
                f"{labels}, and {provider.system.url} has {', '.join(seen) or 'no worlds'}",
                *self._shunned.values(),
            ]
        )
