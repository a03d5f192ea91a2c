"""The handle to a mesh of hosts, and the blocks that open one."""

from __future__ import annotations

import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Self

import msgspec
import trio

from .._runtime.blocks import own_in_block
from .._runtime.context import current, current_node
from .._runtime.controller import Controller, open_controller
from .._runtime.handles import adopting_node
from .._runtime.node import Node
from .._runtime.owned_hosts import AttachedHosts, Home, Ticket
from .._runtime.owned_procs import OwnedProcs, run_bootstrap
from .._runtime.ownership import Owned
from .._runtime.system import controller_platform
from .._settings import Settings
from .._shape import Extent, Region
from .._supervision import Policy, Restart
from .._wire import messages as wire
from .._workspace.description import Workspace, WorkspaceChanges
from .handle import Launch, OwnedHandle, running_base
from .proc_mesh import ProcMesh
from .proc_options import BootstrapCommand, Commands, bindings_for, command_for

if TYPE_CHECKING:
    from .._network.keys import Key

_MOST_PROCS_ON_A_HOST = 4096


class HostMesh(OwnedHandle):
    """Machines on which procs can be spawned. Open one with `local` or `attach`."""

    def __init__(
        self,
        node: Node,
        mesh_id: int,
        hosts: tuple[wire.HostInfo, ...],
        region: Region,
        python: str | None,
        logs: wire.Logs,
        owned: Owned | None = None,
    ) -> None:
        self._node = node
        self._id = mesh_id
        self._hosts_when_made = hosts
        self._region = region
        self._python = python
        self._logs = logs
        self._owned = owned
        self._whole = owned

    @classmethod
    def local(
        cls,
        hosts: int | None = None,
        *,
        stream_logs: bool = True,
        fold_logs: bool = False,
        settings: Settings | None = None,
    ) -> AbstractAsyncContextManager[HostMesh]:
        """Open this machine: as one host with no dimensions, or as so many linked by websockets.

        Args:
            stream_logs: Show what procs print on this process's stdout and stderr.
            fold_logs: Show a line that several ranks print once, with a count.
            settings: Deadlines and limits.
        """
        if hosts is None:
            return open_hosts(
                lambda node: Home(node, node.outermost), stream_logs, fold_logs, settings
            )
        count = Extent(("hosts",), (hosts,)).nelements

        def create(node: Controller) -> AttachedHosts:
            from .._network.keys import Key

            key = node.extensions.setdefault(Key, Key.ephemeral())
            return AttachedHosts(node, "local", [key] * count)

        return open_hosts(create, stream_logs, fold_logs, settings)

    @classmethod
    def attach(
        cls,
        urls: Sequence[str],
        *,
        key: str | os.PathLike[str] | Key,
        ca: str | os.PathLike[str] | None = None,
        stream_logs: bool = True,
        fold_logs: bool = False,
        settings: Settings | None = None,
    ) -> AbstractAsyncContextManager[HostMesh]:
        """Attach to running daemons, as a mesh with the dimension ``hosts``.

        Leaving the block frees what this controller started there; the daemons stay.

        Args:
            urls: ``wss://host:port``, or ``ws://`` for no TLS. No scheme means ``wss://``.
            key: The file that ``monarch-trio keygen`` wrote.
            ca: The certificate file with which to verify a proxy that ends TLS.

        Raises:
            ConnectionError: On entry, naming the address that failed and why.
        """
        from .._network.address import Address
        from .._network.keys import Key

        if isinstance(urls, str) or not (addresses := [Address.parse(url) for url in urls]):
            raise ValueError(f"attach() takes a list of at least one URL, not {urls!r}")
        secret = (key if isinstance(key, Key) else Key.load(key)).to_bytes()
        trusted = None if ca is None else read_certificates(ca)
        tickets = [Ticket(str(address), secret, trusted) for address in addresses]
        return open_hosts(
            lambda node: AttachedHosts(node, "attached", tickets), stream_logs, fold_logs, settings
        )

    @property
    def _hosts(self) -> tuple[wire.HostInfo, ...]:
        return getattr(self._whole, "hosts", self._hosts_when_made)

    @property
    def name(self) -> str:
        """The machine's name, for a mesh of one host."""
        return self._only_host().name

    @property
    def address(self) -> str:
        """The host name or IP address at which other hosts reach a mesh of one host."""
        return self._only_host().address

    @property
    def labels(self) -> dict[str, str]:
        """The labels that the daemon was given, for a mesh of one host."""
        return dict(self._only_host().labels)

    @property
    def is_fake_in_process(self) -> bool:
        """Whether procs here are tasks of this process, as for `LocalAllocator` or a simulation."""
        return self._node.platform.in_process

    def _only_host(self) -> wire.HostInfo:
        if len(self) > 1:
            raise ValueError(f"this is a fact of one host; slice the mesh {self.extent} first")
        return self._hosts[self._region.ranks[0]]

    def _view(self, region: Region, python: str | None) -> Self:
        view = type(self)(self._node, self._id, self._hosts, region, python, self._logs)
        view._whole = self._whole
        return view

    def _with_region(self, region: Region) -> Self:
        return self._view(region, self._python)

    def with_python_executable(self, path: str | os.PathLike[str]) -> Self:
        """Return a view whose procs, and theirs in turn, run on another Python.

        It must be of the same minor version, and have this package installed.
        """
        return self._view(self._region, BootstrapCommand(path).program)

    async def reattach(self) -> None:
        """Reach again, or start again, the hosts that were lost, for new procs to be spawned on.

        The block outlives such a loss only if a supervisor has dealt with it. If the mesh has a
        workspace, that is synced again.

        Raises:
            ConnectionError: One of them is still away.
        """
        await trio.lowlevel.checkpoint()
        if isinstance(whole := self._base(), AttachedHosts):
            try:
                await whole.attach_missing()
            finally:
                if mirror := self._node.extensions.get(Workspace, {}).get(whole):
                    await mirror.serve_newcomers(self)

    async def sync_workspace(
        self, workspace: Workspace, conda: bool = False, auto_reload: bool = False
    ) -> WorkspaceChanges:
        """Copy what has changed in some folders to every host, and let procs import from there.

        If this is cancelled, each file is its old self or its new, and the next sync does the rest.

        Args:
            conda: Ship the active conda environment too, for the procs that start afterwards.
            auto_reload: Have running procs reload the modules that changed, and their importers.

        Raises:
            ActorError: A host could not write a file, or a module raised as it was reloaded.
        """
        from .._workspace.sync import mirror_of

        if not isinstance(workspace, Workspace):
            raise TypeError(f"expected Workspace([folder, ...]), got {workspace!r}")
        owned = self._require_ownership("sync")
        self._base()
        return await mirror_of(owned).sync(self, workspace, conda, auto_reload)

    async def shutdown(self) -> None:
        """Stop the mesh and end its daemons. This refuses while another controller is attached."""
        owned = self._require_ownership("shut down")
        owned.check_running()
        if isinstance(owned, AttachedHosts):
            if shared := [f"{host.name} ({host.url})" for host in await owned.shared_hosts()]:
                raise RuntimeError(f"another controller is attached to {', '.join(shared)}")
            owned.shut_down = True
        await self.stop()

    def spawn_procs(
        self,
        per_host: Mapping[str, int] | None = None,
        bootstrap: Callable[[], object | Awaitable[object]] | None = None,
        name: str | None = None,
        proc_bind: Sequence[Mapping[str, str]] | None = None,
        bootstrap_command: Commands = None,
        preload: Sequence[str] | None = None,
    ) -> Launch[ProcMesh]:
        """Prepare to start procs on every host. Their mesh has the hosts' dimensions first.

        Args:
            per_host: The dimensions of one host's procs, such as ``{"gpus": 8}``. Default: one.
            bootstrap: A function, sync or async, that each proc runs before its actors.
            name: Shows in errors and before the procs' output.
            proc_bind: For each proc of a host, a dict with some of the keys ``cpus`` (or
                ``physcpubind``), ``cpunodebind`` and ``membind``, such as ``{"cpus": "0-3"}``.
            bootstrap_command: A `BootstrapCommand`, or a function from the `Point` to one.
            preload: Modules to import once, before the procs are forked. The default is torch, if
                this process has imported it and there is no ``bootstrap``.
        """
        inner = Extent.of({} if per_host is None else per_host)
        extent = Extent(self.extent.labels + inner.labels, self.extent.sizes + inner.sizes)
        return self._spawn_procs(extent, bootstrap, name, proc_bind, bootstrap_command, preload)

    def _spawn_procs(
        self,
        extent: Extent,
        bootstrap: Callable[[], object | Awaitable[object]] | None,
        name: str | None,
        proc_bind: Sequence[Mapping[str, str]] | None,
        bootstrap_command: Commands,
        preload: Sequence[str] | None,
        own: Callable[..., OwnedProcs] = OwnedProcs,
    ) -> Launch[ProcMesh]:
        """The ranks of ``extent`` are dealt to the hosts in equal runs."""
        node, per_host = self._node, extent.nelements // len(self)
        self._base()
        if per_host > _MOST_PROCS_ON_A_HOST:
            raise ValueError(f"{extent} is more than {_MOST_PROCS_ON_A_HOST} procs on one host")
        if bootstrap is not None and not callable(bootstrap):
            raise TypeError(f"bootstrap must be a function, not {bootstrap!r}")
        if isinstance(preload, str) or not all(isinstance(each, str) for each in preload or ()):
            raise TypeError(f"preload takes a list of module names, not {preload!r}")
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a str, not {name!r}")
        bindings = bindings_for(proc_bind, per_host)
        specs = [
            wire.ProcSpec(
                rank,
                wire.pack_point(point := extent.point(rank)),
                command_for(bootstrap_command, point, self._python),
                bindings[rank % per_host],
            )
            for rank in range(extent.nelements)
        ]
        code = node.codec.encode_code((run_bootstrap, (bootstrap,)), "the bootstrap function")
        plain = preload is None and bootstrap is None
        likely = ("torch",) if plain and "torch" in sys.modules else ()

        def create(policy: Policy | None) -> tuple[Owned, ProcMesh]:
            node.check_usable()
            hosts = [self._hosts[rank] for rank in self._region.ranks]
            placement = wire.Placement(node.new_id(), tuple(h.id for h in hosts), per_host)
            order = wire.SpawnProcs(
                0,
                placement,
                name or "procs",
                specs,
                tuple(preload or ()),
                likely,
                node.origin(),
                self._python,
                isinstance(policy, Restart),
                self._logs,
            )
            orders = {host.id: _order_for(order, at, host) for at, host in enumerate(hosts)}
            owned = own(node, extent, orders, code, self._base(), policy)
            region = Region.whole(extent)
            return owned, ProcMesh(self, order.name, placement, region, order.restartable, owned)

        return Launch(create)

    def _base(self) -> Owned | None:
        return running_base(self._node, self._id, self._whole, "this host mesh")

    def _key(self) -> tuple[object, ...]:
        return self.extent, *(self._hosts[rank].id for rank in self._region.ranks)

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, HostMesh) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __repr__(self) -> str:
        return f"<HostMesh {self.extent}>"

    def __reduce__(self) -> tuple[Any, ...]:
        facts = self._id, self._hosts, self._region, self._python, self._logs
        return _load, (self._node.identity.home, *facts)

    @classmethod
    def _accepts_(cls, value: object) -> bool:
        return isinstance(value, cls)


def _load(home: str, *facts: Any) -> HostMesh:
    return HostMesh(adopting_node(home, "mesh"), *facts)


def read_certificates(path: str | os.PathLike[str]) -> str:
    with open(os.path.expanduser(path), encoding="utf-8-sig", errors="replace") as file:
        if "-----BEGIN" not in (text := file.read()):
            raise ValueError(f"the `ca` file {path} holds no certificate in PEM form")
    return text


def _order_for(order: wire.SpawnProcs, index: int, host: wire.HostInfo) -> wire.SpawnProcs:
    count, origin = order.placement.per_host, order.origin
    if not host.local:
        origin = msgspec.structs.replace(origin, environ=None)
    procs = order.procs[index * count : (index + 1) * count]
    return msgspec.structs.replace(order, procs=procs, origin=origin)


def shared_controller(settings: Settings | None) -> Controller | None:
    """The runtime of an enclosing block, if a new block with these settings can use it."""
    if not isinstance(settings, Settings | None):
        raise TypeError(f"settings must be a Settings, not {settings!r}")
    if (found := current.get(None)) is not None and found._sender.cell is None:
        node = found._sender.node
        usable = isinstance(node, Controller) and not node.closed and node.on_loop_thread()
        if usable and settings in (None, node.settings):
            assert isinstance(node, Controller)
            return node
    return None


def join_controller(settings: Settings | None) -> AbstractAsyncContextManager[Controller]:
    """Share the runtime of an enclosing block, so that the meshes of both can know each other."""
    if (node := shared_controller(settings)) is not None:
        return nullcontext(node)
    return open_controller(controller_platform.get(), settings or Settings())


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def open_hosts(
    create: Callable[[Controller], Home | AttachedHosts],
    stream_logs: bool,
    fold_logs: bool,
    settings: Settings | None,
) -> AsyncIterator[HostMesh]:
    logs: wire.Logs = ("fold" if fold_logs else "stream") if stream_logs else "off"
    async with join_controller(settings) as node:
        owned = create(node)
        async with own_in_block(owned):
            region = Region.whole(owned.extent)
            yield HostMesh(node, owned.id, owned.hosts, region, None, logs, owned)


def this_host() -> HostMesh:
    """Return the machine on which this code runs, as a mesh with no dimensions."""
    node = current_node()
    identity, region = node.identity, Region.whole(Extent((), ()))
    return HostMesh(node, 0, (identity.host,), region, identity.python, identity.logs)
