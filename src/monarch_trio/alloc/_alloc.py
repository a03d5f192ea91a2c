"""Room for procs, on hosts that an allocator has opened."""

from __future__ import annotations

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence

import attrs

from .._mesh.handle import Launch
from .._mesh.host_mesh import HostMesh
from .._mesh.proc_mesh import ProcMesh
from .._mesh.proc_options import BootstrapCommand
from .._shape import Extent
from ._events import Journal, JournalledProcs, ProcEvent, Reader
from ._spec import AllocConstraints, AllocSpec


@attrs.define
class Grant:
    """What an alloc and its reshaped forms share."""

    spec: AllocSpec
    hosts: HostMesh
    name: str
    command: BootstrapCommand | None
    journal: Journal
    is_used: bool = False


class Alloc:
    """Room for one proc mesh. Get one from an allocator's ``allocate``."""

    def __init__(self, grant: Grant, extent: Extent) -> None:
        self._grant = grant
        self._extent = extent

    @property
    def extent(self) -> Extent:
        """The dimensions that the proc mesh gets."""
        return self._extent

    @property
    def constraints(self) -> AllocConstraints:
        """Those of the spec."""
        return self._grant.spec.constraints

    def reshape(self, dims: Mapping[str, int]) -> Alloc:
        """Return this alloc under other dimensions. Each rank keeps its host.

        Raises:
            ValueError: They hold another number of procs.
        """
        self._check_unused()
        old, new = self._extent, Extent.of(dims)
        if new.nelements != old.nelements:
            raise ValueError(
                f"cannot reshape {old}, which is {old.nelements} procs, to {new}, "
                f"which is {new.nelements}"
            )
        return Alloc(self._grant, new)

    def spawn_procs(
        self,
        *,
        bootstrap: Callable[[], object | Awaitable[object]] | None = None,
        name: str | None = None,
        proc_bind: Sequence[Mapping[str, str]] | None = None,
        preload: Sequence[str] | None = None,
    ) -> Launch[ProcMesh]:
        """Prepare to start the procs, as `HostMesh.spawn_procs` does.

        Raises:
            RuntimeError: This has been called before, here or on a reshaped form.
        """
        self._check_unused()
        grant = self._grant
        flat = grant.hosts.flatten("hosts")
        names = [flat.slice(hosts=rank).name for rank in range(len(flat))]
        own = functools.partial(JournalledProcs, grant.journal, names)
        launch = grant.hosts._spawn_procs(
            self._extent, bootstrap, name or grant.name, proc_bind, grant.command, preload, own
        )
        grant.is_used = True
        return launch

    def events(self) -> AsyncIterator[ProcEvent]:
        """Yield the procs' events from the first on, until the procs or the alloc have ended."""
        return Reader(self._grant.journal)

    def _check_unused(self) -> None:
        if self._grant.is_used:
            raise RuntimeError("this alloc has been used for a proc mesh already; allocate another")

    def __repr__(self) -> str:
        return f"<Alloc {self._grant.name!r} {self._extent}>"
