"""Keeps the hosts of one mesh up to date. Any step may be cancelled: the next sync mends it."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import trio

from .._nurseries import open_hidden_nursery
from .._runtime.outcomes import Subject
from .._runtime.owned_hosts import Home
from .._runtime.ownership import Owned
from .._shape import Extent, Region
from .._wire import messages as wire
from . import folder
from .conda import Environment
from .copiers import WHAT, Copiers, ask_daemons, host_infos, open_copiers
from .description import Workspace, WorkspaceChanges
from .folder import CODE
from .ignore import Rules
from .reload import adopt
from .scan import File, Scanner

if TYPE_CHECKING:
    from .._mesh.host_mesh import HostMesh


def mirror_of(owned: Owned) -> Mirror:
    if isinstance(owned, Home) and owned.base is not None:
        owned = owned.base  # nested blocks on this machine have one daemon, and so one workspace
    mirrors = owned.node.extensions.setdefault(Workspace, weakref.WeakKeyDictionary())
    mirror: Mirror = mirrors.setdefault(owned, Mirror())
    return mirror


class Mirror:
    def __init__(self) -> None:
        self._turn = trio.Lock()
        self._scanner = Scanner(Rules())
        self._sent: dict[str, File] = {}
        """What hosts may hold."""
        self._reported: dict[str, File] = {}
        """What the user last heard that they hold."""
        self._untold: set[str] = set()
        """The changes that running procs may not have heard of."""
        self._may_be_stale = False
        self._path: list[str] = []
        self._version = 0
        self._workspace: Workspace | None = None
        self._conda = False
        self._served: set[str] = set()

    async def sync(
        self, hosts: HostMesh, workspace: Workspace, conda: bool, auto_reload: bool
    ) -> WorkspaceChanges:
        async with self._turn:
            shipped = await self._update(_living(hosts), workspace, conda, auto_reload)
            before, self._reported = self._reported, self._sent
            added, modified, removed = map(_as_shown, _compare(before, self._sent))
            return WorkspaceChanges(added, modified, removed, shipped)

    async def serve_newcomers(self, hosts: HostMesh) -> None:
        """Repeat the last sync, if a host has been attached since."""
        async with self._turn:
            whole = hosts._base()
            if self._workspace and whole and not self._served.issuperset(whole.living()):
                await self._update(_living(hosts), self._workspace, self._conda, False)

    async def _update(
        self, hosts: HostMesh, workspace: Workspace, conda: bool, auto_reload: bool
    ) -> bool:
        """Return whether the conda environment was shipped."""
        dirs = {f"{CODE}/{name}": source for source, name in workspace.dirs.items()}
        environment = await Environment.active() if conda else None
        folders, shipped = await self._copy(hosts, dirs, environment)
        own_path = tuple(map(os.fsdecode, hosts._node.origin().path))
        path = _import_path(own_path, dirs, self._sent)

        def use(host: str, request_id: int) -> wire.UseWorkspace:
            entries = tuple(f"{folders[host]}/{entry}" for entry in path)
            conda = environment.on(folders[host]) if environment else None
            return wire.UseWorkspace(request_id, entries, self._version, conda)

        running = await ask_daemons(hosts, use)
        self._workspace, self._conda, self._served = workspace, conda or self._conda, set(running)
        if self._untold or path != self._path or (auto_reload and self._may_be_stale):
            self._may_be_stale = True
            originals = {
                str(spelling): copy
                for copy, source in dirs.items()
                for spelling in (source, source.resolve())
            }
            news = path, originals, self._untold, auto_reload
            await _tell_procs(hosts, running, folders, adopt, *news)
            self._untold, self._path, self._may_be_stale = set(), path, not auto_reload
        return shipped

    async def _copy(
        self, hosts: HostMesh, dirs: Mapping[str, Path], environment: Environment | None
    ) -> tuple[dict[str, str], bool]:
        files: dict[str, File] = {}
        scanned = trio.Event()

        async def scan() -> None:
            files.update(await trio.to_thread.run_sync(self._scanner.scan, dirs))
            scanned.set()

        async with open_hidden_nursery() as nursery, open_copiers(hosts) as copiers:
            nursery.start_soon(scan)
            marks = {path: file.mark for path, file in self._sent.items()}
            lacking = await copiers.run(folder.survey, marks)
            await scanned.wait()
            await self._send(copiers, files, lacking)
            shipped = environment is not None and await environment.ship(copiers, _home(hosts))
        return copiers.folders, shipped

    async def _send(
        self, copiers: Copiers, files: dict[str, File], lacking: list[list[str]]
    ) -> None:
        added, modified, removed = _compare(self._sent, files)
        news = {*added, *modified}
        self._version += bool(news or removed)
        self._untold.update(news, removed)
        self._sent = self._sent | files
        hosts_by_need: dict[frozenset[str], list[int]] = {}
        for index, paths in enumerate(lacking):
            need = frozenset(news.union(path for path in paths if path in files))
            hosts_by_need.setdefault(need, []).append(index)
        for need, indices in hosts_by_need.items():
            wanted = {path: files[path] for path in sorted(need)}
            await copiers.only(indices).send(wanted, removed, self._scanner)
        self._sent = files


def _compare(
    before: Mapping[str, File], after: Mapping[str, File]
) -> tuple[list[str], list[str], list[str]]:
    """Return the paths that were added, modified and removed."""
    added, modified = [], []
    for path, file in after.items():
        if (earlier := before.get(path)) is None:
            added.append(path)
        elif earlier.mark != file.mark:
            modified.append(path)
    return added, modified, [path for path in before if path not in after]


def _as_shown(paths: list[str]) -> list[str]:
    return sorted(path.removeprefix(f"{CODE}/") for path in paths)


def _import_path(
    own_path: Sequence[str], dirs: Mapping[str, Path], files: Mapping[str, File]
) -> list[str]:
    """The copies of what is on our own path, those that are not packages, and then their parent."""
    ours = [Path(entry).resolve() for entry in own_path]
    sources = {copy: source.resolve() for copy, source in dirs.items()}
    path = [
        str(Path(copy, entry.relative_to(source)))
        for entry in ours
        for copy, source in sources.items()
        if entry.is_relative_to(source)
    ]
    path += (copy for copy in dirs if f"{copy}/__init__.py" not in files)
    return [*dict.fromkeys(path), CODE]


def _living(hosts: HostMesh) -> HostMesh:
    """All of the mesh, of which ``hosts`` may be a slice, but what is lost."""
    whole = hosts._base()
    assert whole is not None
    if not whole.dead:
        return hosts._view(Region.whole(whole.extent), None)
    if not (ranks := sorted(whole.ranks[host] for host in whole.living())):
        raise ConnectionError(f"every host of {whole} is lost")
    return hosts._view(Region(Extent(("hosts",), (len(ranks),)), tuple(ranks)), None)


def _home(hosts: HostMesh) -> HostMesh:
    node = hosts._node
    region = Region.whole(Extent((), ()))
    return type(hosts)(node, 0, (node.identity.host,), region, None, hosts._logs)


async def _tell_procs(hosts: HostMesh, running: Mapping[str, list[str]], *call: object) -> None:
    """Run a function in procs. One that dies meanwhile is its owner's concern."""
    node, infos = hosts._node, host_infos(hosts)
    ranks = {address: at for at, info in enumerate(infos) for address in running[info.id]}
    payload, blob = node.codec.encode_code((folder.on_own_folder, call), WHAT)
    request = node.ask(ranks, functools.partial(wire.Invoke, payload=payload), blob)
    await request.wait_for_all()
    subject = Subject(f"reloading for {WHAT}", "host", WHAT, hosts.extent, ranks)
    for answered in request.answers:
        if isinstance(answered[1], wire.Raised) and (error := subject.error(answered)):
            raise error
