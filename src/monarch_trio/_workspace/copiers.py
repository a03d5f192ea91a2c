"""One proc on each host for the length of a sync, and the sending of files to them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import pickle
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import trio

from .._errors import MeshFailure
from .._host.workspace import COPIERS
from .._shape import Extent, Region
from .._wire import messages as wire
from . import folder
from .folder import Mark, Piece
from .scan import File, Scanner, open_source

if TYPE_CHECKING:
    from .._mesh.host_mesh import HostMesh
    from .._mesh.proc_mesh import ProcMesh

WHAT = "sync_workspace()"

_BATCH_BYTES = 16 << 20
_BYTES_FOR_A_PIECE = 64


def host_infos(hosts: HostMesh) -> list[wire.HostInfo]:
    return [hosts._hosts[rank] for rank in hosts.region.ranks]


async def ask_daemons(hosts: HostMesh, make: Callable[[str, int], wire.Message]) -> dict[str, Any]:
    """Send each daemon ``make(host, request id)``, and return their answers by host."""
    infos = {info.id: (at, info) for at, info in enumerate(host_infos(hosts))}
    request = hosts._node.ask_each({host: functools.partial(make, host) for host in infos})
    await request.wait_for_all()
    answers = {}
    for host, answer, _ in request.answers:
        at, info = infos[host]
        if isinstance(answer, wire.Refused):
            raise MeshFailure("host", WHAT, [hosts.extent.point(at)], answer.cause)
        assert isinstance(answer, wire.Reply)
        answers[host] = pickle.loads(answer.payload)
        if isinstance(answers[host], OSError):
            raise OSError(f"host {info.name} can have no workspace: {answers[host]}")
    return answers


@contextlib.asynccontextmanager
async def open_copiers(hosts: HostMesh) -> AsyncIterator[Copiers]:
    folders = await ask_daemons(hosts, lambda _, request_id: wire.OpenWorkspace(request_id))
    async with hosts.spawn_procs(name=COPIERS, preload=[]) as procs:
        try:
            yield Copiers(procs, folders)
        finally:
            procs.kill()  # they keep nothing, and every step of theirs may be cut short


class Copiers:
    def __init__(self, procs: ProcMesh, folders: dict[str, str]) -> None:
        self._procs = procs
        self.folders = folders

    async def run(self, function: Callable[..., Any], *args: object) -> list[Any]:
        """Call ``function(folder, *args)`` on each host."""
        results = await self._procs._invoke(
            WHAT, folder.on_own_folder, self.folders, function, *args
        )
        return results.values()

    def only(self, indices: Sequence[int]) -> Copiers:
        if len(indices) == len(self._procs):
            return self
        ranks = tuple(self._procs.region.ranks[index] for index in indices)
        region = Region(Extent(("hosts",), (len(ranks),)), ranks)
        return Copiers(self._procs._with_region(region), self.folders)

    async def send(
        self, files: Mapping[str, File], removed: Sequence[str], scanner: Scanner
    ) -> None:
        """Have each host take these files and delete others. A file is read once for all."""
        arrived: dict[int, tuple[str, Mark]] = {}
        limit = min(_BATCH_BYTES, self._procs._node.settings.max_message // 2)
        with contextlib.closing(_pieces(files, arrived, scanner, limit // 2)) as pieces:
            while batch := await trio.to_thread.run_sync(_take, pieces, limit // 2):
                await self.run(folder.receive, batch)
        if arrived or removed:
            await self.run(folder.commit, arrived, removed)


def _take(pieces: Iterable[Piece], enough: int) -> list[Piece]:
    batch = []
    for piece in pieces:
        batch.append(piece)
        if (enough := enough - len(piece[1]) - _BYTES_FOR_A_PIECE) <= 0:
            break
    return batch


def _pieces(
    files: Mapping[str, File], arrived: dict[int, tuple[str, Mark]], scanner: Scanner, size: int
) -> Generator[Piece, None, None]:
    for number, (path, file) in enumerate(files.items()):
        digest = hashlib.sha256()
        with contextlib.suppress(FileNotFoundError), open_source(file.source, file.mark[0]) as data:
            while True:
                digest.update(chunk := data.read(size))
                yield number, chunk
                if len(chunk) < size:
                    break
            arrived[number] = path, file.mark
        if digest.digest() != file.digest:
            scanner.distrust(path)
