"""The mesh that tensors live on, and the block that owns it."""

from __future__ import annotations

import contextlib
import operator
import uuid
from collections.abc import AsyncIterator
from typing import NoReturn, Self, TypeVar, final

import torch
import trio
from torch import Tensor

from .. import MeshFailure, ProcMesh, spmd
from .._errors import logger
from .._nurseries import open_hidden_nursery
from .._shape import MeshAlgebra, Region
from ..spmd._group import DeviceType
from ._active import activate
from ._dispatch import dispatch, upload
from ._engine import Engine
from ._layout import CPU, Layout
from ._outbox import view
from ._parcels import Dress, join, split
from ._routes import Dims, labels_of
from ._tensor import DistributedTensor, issue
from ._worker import Worker

T = TypeVar("T")


@final
class DeviceMesh(MeshAlgebra):
    """A grid of procs that hold the shards of distributed tensors. See `open_device_mesh`."""

    __slots__ = ("_engine", "_region")

    def __init__(self, engine: Engine, region: Region) -> None:
        self._engine = engine
        self._region = region

    def _with_region(self, region: Region) -> Self:
        return type(self)(self._engine, region)

    @property
    def procs(self) -> ProcMesh:
        """The procs of this mesh, in its shape."""
        return view(self._engine.procs, self._region)

    @property
    def device(self) -> torch.device:
        """What to pass as ``device=`` for each rank's own GPU; the CPU if the ranks have none."""
        return self._engine.device

    def activate(self) -> contextlib.AbstractContextManager[None]:
        """Make new tensors on this mesh, inside a ``with`` block and in this Trio task alone."""
        return activate(self, dispatch)

    def rank(self, dims: Dims) -> DistributedTensor:
        """Return each rank's position along one dimension or several, as an int64 scalar."""
        layout = Layout((), (), 0, torch.int64, CPU)
        operands = self._region, self._labels(dims)
        return issue(self, "rank()", "coordinate", *operands, outputs=[layout])[0]

    def manual_seed(self, seed: int, *, differ_by: Dims = ()) -> None:
        """Call ``torch.manual_seed`` on each rank, with `seed` plus its position in `differ_by`."""
        operands = self._region, self._labels(differ_by), operator.index(seed)
        issue(self, "manual_seed()", "seed", *operands)

    def replicate(self, value: T) -> T:
        """Return a copy of `value`, such as a module, with its local tensors on every rank."""
        snapshot, tensors = split(value, Tensor, "replicate() argument")
        if any(isinstance(tensor, DistributedTensor) for tensor in tensors):
            raise TypeError("replicate() got a tensor that is distributed already: use to_mesh()")
        with no_mesh.activate():
            copies = map(Dress.put_on, map(Dress.of, tensors), upload(tensors, self))
            replica: T = join(snapshot, list(copies))
        return replica

    async def synchronize(self) -> None:
        """Wait until these ranks have run every op so far, and raise any error not yet raised."""
        errors = await self._engine.untold_errors(self._region)
        if len(errors) > 1:
            raise ExceptionGroup("independent ops failed on a device mesh", errors)
        if errors:
            raise errors.pop()

    def _labels(self, dims: Dims) -> tuple[str, ...]:
        labels = labels_of(dims)
        self.size(labels)  # which checks them
        return labels

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DeviceMesh):
            return NotImplemented
        return self._engine is other._engine and self._region == other._region

    def __hash__(self) -> int:
        return hash((self._engine, self._region))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a DeviceMesh cannot leave the process that opened it: send mesh.procs")

    def __repr__(self) -> str:
        return f"<DeviceMesh {self.extent} on ranks {self._region.ranks} of {self._engine.key}>"


@final
class _NoMesh:
    def activate(self) -> contextlib.AbstractContextManager[None]:
        """Make ordinary local tensors inside a ``with`` block, whatever mesh is active."""
        return activate(None, dispatch)


no_mesh = _NoMesh()


@contextlib.asynccontextmanager
async def open_device_mesh(
    procs: ProcMesh, *, device_type: DeviceType | None = None
) -> AsyncIterator[DeviceMesh]:
    """Let `procs` hold distributed tensors for the length of a block.

    The block makes them a process group, as `spmd.open_process_group` does with this
    `device_type`. A normal exit waits for every op, and raises the errors that nobody fetched.
    """
    key = f"tensors_{uuid.uuid4().hex[:8]}"
    async with (
        spmd.open_process_group(procs, device_type=device_type),
        procs.spawn(key, Worker, key) as workers,
        open_hidden_nursery() as nursery,
    ):
        kind = (await workers.device_type.call()).values()[0]
        engine = Engine(key, procs, workers, CPU if kind == "cpu" else torch.device(kind, 0))
        mesh = DeviceMesh(engine, Region.whole(procs.extent))
        nursery.start_soon(engine.outbox.pump)
        try:
            yield mesh
            await mesh.synchronize()
        except BaseException as error:
            await _leave_early(mesh, error)
            raise
        finally:
            engine.outbox.close()
            nursery.cancel_scope.cancel()


async def _leave_early(mesh: DeviceMesh, error: BaseException) -> None:
    engine = mesh._engine
    grace = engine.procs._node.settings.grace
    # A dead rank is for the block of its mesh to report.
    with contextlib.suppress(MeshFailure, trio.ClosedResourceError):
        try:
            if isinstance(error, Exception):
                with trio.move_on_after(grace):
                    for untold in await engine.untold_errors(mesh.region):
                        logger.error("%s", untold)
        finally:
            # Merely abandoned, the ranks would stop at different ops, and some in a collective.
            with trio.move_on_after(grace, shield=True):
                await engine.halt()
