"""The default process group of a proc mesh, for the length of a block."""

from __future__ import annotations

import contextlib
import datetime
import functools
import gc
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Literal, TypeAlias, cast

import attrs

from .. import Actor, ProcMesh, current_rank, endpoint, this_proc
from .._runtime.owned_actors import OwnedActors
from ._rendezvous import setup_torch_elastic_env

if TYPE_CHECKING:
    import torch
    from torch.distributed.device_mesh import DeviceMesh

DeviceType: TypeAlias = Literal["cpu", "cuda"]

# Gloo stays at hand beside NCCL, for objects, CPU tensors and checkpoints.
_BACKENDS = {"cpu": "gloo", "cuda": "cpu:gloo,cuda:nccl"}


@attrs.frozen
class _Membership:
    device: torch.device
    mesh: DeviceMesh


# Torch has one default group for each process, and so there is one of these.
_membership: _Membership | None = None


def _choose_device(device_type: DeviceType | None) -> torch.device:
    import torch

    if device_type == "cpu" or (device_type is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    if (count := torch.cuda.device_count()) == 1:
        return torch.device("cuda", 0)  # as when CUDA_VISIBLE_DEVICES gives each proc its own
    index, procs = _place_on_machine()
    if index >= count:
        raise RuntimeError(
            f"this host has {count} GPUs for {procs} procs: spawn fewer, or pass device_type='cpu'"
        )
    return torch.device("cuda", index)


def _place_on_machine() -> tuple[int, int]:
    """Which of its machine's procs this is, and how many they are."""
    # Not LOCAL_RANK, or groups on two slices of one host would both begin at its first GPU.
    proc, point = this_proc(), current_rank()
    procs = proc._placement.per_host
    if procs == 1 and "gpus" in point:  # each worker of a pool counts as a host
        return point["gpus"], point.extent["gpus"]
    return proc.region.ranks[0] % procs, procs


def _enter(device: torch.device) -> None:
    import torch

    if device.type == "cuda":
        torch.cuda.set_device(device)


class _Member(Actor):
    """Holds this proc's place in the group. Without async endpoints, it has a thread to block."""

    def __init__(self, device_type: DeviceType | None) -> None:
        import torch.distributed as dist

        if dist.is_initialized():
            raise RuntimeError("this proc is already in a process group, and torch allows one")
        self._device = _choose_device(device_type)

    async def __setup__(self) -> None:
        _enter(self._device)  # for the actors that live on the loop

    @endpoint
    def device_type(self) -> str:
        return self._device.type

    @endpoint
    def join(self, timeout: float | None) -> None:
        """Unlike a constructor, a cancelled call starts on all ranks or none, so none is stuck."""
        import torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh

        global _membership
        device = self._device
        _enter(device)
        limit = None if timeout is None else datetime.timedelta(seconds=timeout)
        dist.init_process_group(_BACKENDS[device.type], timeout=limit)
        extent = current_rank().extent
        sizes, labels = extent.sizes or (1,), extent.labels or None
        _membership = _Membership(
            device, init_device_mesh(device.type, sizes, mesh_dim_names=labels)
        )

    def __cleanup__(self, exc: BaseException | None) -> None:
        import torch.distributed as dist

        global _membership
        _membership = None
        # Torch can deadlock when a DDP model outlives its group, as one in a cycle would.
        gc.collect()
        if dist.is_initialized():
            dist.destroy_process_group()


@contextlib.asynccontextmanager
async def open_process_group(
    procs: ProcMesh,
    *,
    device_type: DeviceType | None = None,
    timeout: float | None = None,  # noqa: ASYNC109
) -> AsyncIterator[None]:
    """Make `procs` the default ``torch.distributed`` group, and destroy it when the block ends.

    Spawn the actors that use the group inside the block, so that they end first. If `procs` has
    the policy ``Restart(..., all_ranks=True)``, the group is formed again before they restart.

    Args:
        device_type: ``"cuda"`` gives each rank a GPU and NCCL, and ``"cpu"`` gloo alone. The
            default is ``"cuda"`` where there are GPUs.
        timeout: The seconds after which a collective fails. The default is torch's.
    """
    if device_type is not None and device_type not in _BACKENDS:
        raise ValueError(f"device_type must be 'cpu', 'cuda' or None, got {device_type!r}")
    await setup_torch_elastic_env(procs)
    async with procs.spawn("process_group", _Member, device_type) as members:
        if device_type is None:
            await _check_alike(members)
        await members.join.call(timeout)
        rejoin = functools.partial(_rejoin, procs, members, timeout)
        cast(OwnedActors, members._owned).after_restart = rejoin
        yield


async def _check_alike(members: _Member) -> None:
    """Ranks with different backends would wait for each other for ever."""
    kinds = (await members.device_type.call()).values()
    if len(set(kinds)) > 1:
        raise RuntimeError(
            f"only {kinds.count('cuda')} of {len(kinds)} ranks see a GPU: "
            "spawn fewer, or pass device_type='cpu'"
        )


async def _rejoin(procs: ProcMesh, members: _Member, seconds: float | None) -> None:
    if not ((owned := procs._base()) and owned.restarts_all_ranks):
        raise RuntimeError(
            "a process group cannot take back single ranks; "
            "have the owner of its procs open it, and give them Restart(..., all_ranks=True)"
        )
    await setup_torch_elastic_env(procs)
    await members.join.call(seconds)


def _current() -> _Membership:
    if _membership is None:
        raise RuntimeError(
            "this process is in no process group: call this in an actor "
            "whose procs are inside an open_process_group() block"
        )
    # CUDA's current device belongs to the thread, and many actors have their own.
    _enter(_membership.device)
    return _membership


def current_device() -> torch.device:
    """Return this rank's device, and make it the calling thread's current one."""
    return _current().device


def current_device_mesh() -> DeviceMesh:
    """Return the group as a torch ``DeviceMesh`` with the proc mesh's dimensions and names.

    Like `current_device`, this makes the rank's device the calling thread's current one.
    """
    return _current().mesh
