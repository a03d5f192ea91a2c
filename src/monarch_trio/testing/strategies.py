"""Hypothesis strategies. Each shrinks towards the smallest and mildest case."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hypothesis import strategies as st

from .._shape import Extent
from ._faults import (
    CrashHost,
    DropConnection,
    Fault,
    Hold,
    KillController,
    KillProc,
    Machine,
    Partition,
    Slow,
)

if TYPE_CHECKING:
    import torch

__all__ = ["extents", "fault_plans", "payloads", "seeds", "slices", "tensors"]

_LABELS = ("gpus", "dp", "tp", "pp", "shards", "replicas")
_USUAL_KINDS = (KillProc, DropConnection, Slow, Hold, Partition, CrashHost)
# Either side of the default lease, which decides between a delay and a lost host.
_SECONDS = st.sampled_from((0.01, 0.5, 3.0, 7.0, 12.0, math.inf))
_DTYPES = ("float32", "int64", "bool", "uint8", "float64", "float16", "bfloat16", "complex64")


def seeds() -> st.SearchStrategy[int]:
    """Seeds for `Simulation`."""
    return st.integers(0, 2**16 - 1)


def extents(*, max_dims: int = 3, max_ranks: int = 16) -> st.SearchStrategy[Extent]:
    """Extents for ``spawn_procs``. None has a dimension called ``hosts``."""
    if not 0 <= max_dims <= len(_LABELS) or max_ranks < 1:
        raise ValueError(f"max_dims is from 0 to {len(_LABELS)}, and max_ranks at least 1")

    @st.composite
    def extent(draw: st.DrawFn) -> Extent:
        labels = draw(st.lists(st.sampled_from(_LABELS), max_size=max_dims, unique=True))
        sizes: list[int] = []
        for _ in labels:
            sizes.append(draw(st.integers(1, max_ranks // math.prod(sizes))))
        return Extent(labels, sizes)

    return extent()


def slices(extent: Mapping[str, int]) -> st.SearchStrategy[dict[str, int | slice]]:
    """Arguments for ``mesh.slice(**selection)`` that select at least one rank of an extent."""

    def selections(size: int) -> st.SearchStrategy[int | slice]:
        steps = st.integers(1, size)
        spans = st.integers(0, size - 1).flatmap(
            lambda start: st.builds(slice, st.just(start), st.integers(start + 1, size), steps)
        )
        return st.integers(-size, size - 1) | spans

    return st.fixed_dictionaries({}, optional={k: selections(size) for k, size in extent.items()})


def payloads(*, max_leaves: int = 20, bulk: bool = False) -> st.SearchStrategy[Any]:
    """Nested values that equal their copies, among them some that codecs tend to spoil.

    There are huge integers, lone surrogates, tuples and sets. With ``bulk`` there are also bytes
    long enough to travel as bulk data, which Hypothesis is slow to print.
    """
    atoms = st.one_of(
        st.none(),
        st.booleans(),
        st.integers(),
        st.integers(2**63, 2**130),
        st.floats(allow_nan=False),
        st.text(st.characters(exclude_categories=())),
        st.binary(),
    )
    long = st.integers(65 << 10, 256 << 10).map(bytes) if bulk else st.nothing()
    return st.recursive(
        atoms | st.frozensets(atoms) | st.sets(atoms) | long,
        lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(atoms, inner),
        max_leaves=max_leaves,
    )


def tensors(
    *, dtypes: Sequence[torch.dtype] | None = None, max_dims: int = 3, max_side: int = 5
) -> st.SearchStrategy[torch.Tensor]:
    """CPU tensors with no NaN: empty and 0-d too, and transposed, strided, expanded, conjugate."""
    import torch

    views = (
        lambda base: base,
        lambda base: base.permute(tuple(reversed(range(base.ndim)))),
        lambda base: base[1::2] if base.ndim else base,
        lambda base: base.expand(2, *base.shape),
        lambda base: base.conj(),
    )

    def make(shape: list[int], dtype: torch.dtype, seed: int, view: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(seed)
        kind = torch.complex64 if dtype.is_complex else torch.float32
        values = torch.rand(shape, dtype=kind, generator=generator) * 100
        base = values > 50 if dtype is torch.bool else values.to(dtype)
        made: torch.Tensor = views[view](base)
        return made

    return st.builds(
        make,
        st.lists(st.integers(0, max_side), max_size=max_dims),
        st.sampled_from(dtypes or [getattr(torch, name) for name in _DTYPES]),
        seeds(),
        st.integers(0, len(views) - 1),
    )


def fault_plans(
    hosts: int | None = 2,
    *,
    steps: int = 200,
    kinds: Iterable[type[Fault]] | None = None,
    max_faults: int = 3,
) -> st.SearchStrategy[list[Fault]]:
    """Lists of faults for a `Simulation` of so many hosts, in the order in which they strike.

    Args:
        steps: The latest step. `Simulation.statistics` tells how many a program takes.
        kinds: The classes to draw from. The default is all that apply but `KillController`.
    """
    makers = _makers(hosts, st.integers(0, steps))
    chosen = [kind for kind in _USUAL_KINDS if kind in makers] if kinds is None else list(kinds)
    if unfit := [kind for kind in chosen if kind not in makers]:
        raise ValueError(f"{unfit[0]!r} is not a class of fault that applies with hosts={hosts}")
    plans = st.lists(st.one_of([makers[kind] for kind in chosen]), max_size=max_faults)
    return plans.map(lambda plan: sorted(plan, key=lambda fault: fault.at))


def _makers(
    hosts: int | None, at: st.SearchStrategy[int]
) -> dict[type[Fault], st.SearchStrategy[Fault]]:
    makers: dict[type[Fault], st.SearchStrategy[Fault]] = {
        KillProc: st.builds(KillProc, st.integers(0, max(63, 8 * (hosts or 0))), at=at),
        KillController: st.builds(KillController, at=at),
    }
    if not hosts:
        return makers
    machines: list[Machine] = ["controller", *range(hosts)]
    pairs = st.sampled_from(list(itertools.permutations(machines, 2)))

    def between(kind: type[Any], **options: st.SearchStrategy[Any]) -> st.SearchStrategy[Fault]:
        return st.builds(lambda pair, **drawn: kind(*pair, **drawn), pairs, at=at, **options)

    return makers | {
        CrashHost: st.builds(
            CrashHost, st.integers(0, hosts - 1), at=at, seconds=_SECONDS, silently=st.booleans()
        ),
        DropConnection: between(DropConnection, silently=st.booleans()),
        Partition: between(Partition, seconds=_SECONDS),
        Hold: between(Hold, seconds=_SECONDS),
        Slow: between(
            Slow,
            seconds=_SECONDS,
            latency=st.sampled_from((0.01, 0.2, 1.0)),
            bandwidth=st.sampled_from((math.inf, 1e6, 1e4)),
        ),
    }
