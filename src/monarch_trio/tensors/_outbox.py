"""Gathers instructions into batches, and sends those in order without making the issuer wait."""

import contextlib
import pickle
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, TypeVar

import trio

from .._shape import Extent, MeshAlgebra, Region

M = TypeVar("M", bound=MeshAlgebra)

BATCH = 256
"""Enough instructions to hide a message's cost, and few enough that the ranks start early."""

BACKLOG = 16_384
"""The batches that may wait in the controller, which is a few hundred MiB."""


def view(mesh: M, region: Region) -> M:
    """The part of `mesh` that `region` covers, counting the ranks of `mesh` from 0."""
    ranks = mesh.region.ranks
    return mesh._with_region(Region(region.extent, [ranks[rank] for rank in region.ranks]))


def flat_region(ranks: Sequence[int]) -> Region:
    return Region(Extent(("ranks",), (len(ranks),)), ranks)


class Outbox:
    """Every rank gets its instructions in one common order, so collectives always match."""

    def __init__(self, workers: Any) -> None:
        self._workers = workers
        self._instructions: deque[tuple[Any, ...]] = deque()
        self._backlog: deque[tuple[Any, bytes]] = deque()
        self._sent = 0
        self._sending = trio.StrictFIFOLock()
        self._thread = threading.get_ident()
        self._token = trio.lowlevel.current_trio_token()
        self._due = trio.Event()
        self._is_due = False
        self._is_closed = False

    def put(self, instruction: tuple[Any, ...]) -> None:
        self.check_room()
        self.put_later(instruction)
        if len(self._instructions) >= BATCH and threading.get_ident() == self._thread:
            self.flush()

    def put_alone(self, instruction: tuple[Any, ...], region: Region) -> None:
        """Address exactly `region`, so that `current_rank` gives the position in it."""
        self.check_room()
        self._seal()
        self._backlog.append((view(self._workers, region), pickle.dumps([instruction], 5)))
        self._wake()

    def put_later(self, instruction: tuple[Any, ...]) -> None:
        """Safe in a finalizer, and in any thread."""
        if not self._is_closed:
            self._instructions.append(instruction)
            self._wake()

    def check_open(self) -> None:
        if self._is_closed:
            raise trio.ClosedResourceError(
                "this device mesh is closed: its tensors ended with its open_device_mesh() block"
            )

    def check_room(self) -> None:
        self.check_open()
        if len(self._backlog) >= BACKLOG:
            raise trio.WouldBlock(
                "the controller is millions of ops ahead of the ranks:"
                " `await mesh.synchronize()` now and then, or fetch something"
            )

    def _wake(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._token.run_sync_soon(lambda: self._due.set())

    def _seal(self) -> None:
        # Finalizers may append meanwhile.
        batch = [self._instructions.popleft() for _ in range(len(self._instructions))]
        if batch:
            ranks = sorted(set().union(*{instruction[0] for instruction in batch}))
            everyone = len(ranks) == len(self._workers)
            workers = self._workers if everyone else view(self._workers, flat_region(ranks))
            self._backlog.append((workers, pickle.dumps(batch, 5)))

    def flush(self) -> None:
        """Send as much as there is room for."""
        self._seal()
        with contextlib.suppress(trio.WouldBlock):
            while self._backlog and not self._sending.locked():
                workers, batch = self._backlog[0]
                workers.run.broadcast(batch)
                self._pop()

    def _pop(self) -> None:
        self._backlog.popleft()
        self._sent += 1

    async def drain(self) -> None:
        """Wait until all that has been put is on its way. Not always a checkpoint."""
        self.check_open()
        self.flush()
        if self._backlog:
            goal = self._sent + len(self._backlog)
            async with self._sending:
                while self._sent < goal:
                    self.check_open()
                    workers, batch = self._backlog[0]
                    await workers.run.cast(batch)
                    self._pop()

    async def pump(self) -> None:
        """Send what is left over whenever the issuing task lets go of the loop, until closed."""
        with contextlib.suppress(trio.ClosedResourceError):
            while True:
                await self._due.wait()
                self._due, self._is_due = trio.Event(), False
                await self.drain()

    def close(self) -> None:
        self._is_closed = True
        self._instructions.clear()
