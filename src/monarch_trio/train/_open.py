"""The block that owns a run."""

import contextlib
import math
import os
import secrets
import sys
from collections.abc import AsyncIterator, Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, TypeVarTuple

from .. import HostMesh, Restart
from .._nurseries import open_hidden_nursery
from .._runtime.interface import Interface, is_async
from ..pool import PoolDeviceMeshProvider
from ..spmd._group import DeviceType
from ._actors import Harness
from ._attempt import Plan
from ._errors import whole_number
from ._folder import Checkpoints
from ._logs import Logs
from ._metrics import Reductions
from ._progress import Progress
from ._run import Run
from ._signals import exiting_on_sigterm
from ._trainer import Trainer

TrainerT = TypeVar("TrainerT", bound=Trainer)
Arguments = TypeVarTuple("Arguments")

_DEFAULT_RESTART = Restart(3, within=600)


def _harnessed(cls: Any) -> type[Harness]:
    if not (isinstance(cls, type) and issubclass(cls, Trainer)):
        raise TypeError(f"expected a subclass of Trainer, got {cls!r}")
    if cls.step is Trainer.step:
        raise TypeError(f"{cls.__name__} has no step() method")
    waiting = [name for name, method in Interface.of(cls).methods.items() if method.is_async]
    waiting += [
        name for name in ("step", "__setup__", "__cleanup__") if is_async(getattr(cls, name, len))
    ]
    if waiting:
        raise TypeError(
            f"{cls.__name__}.{waiting[0]}() is async, but a trainer lives on a thread of its own: "
            "make it a plain def, and reach other actors with context().run"
        )
    if taken := [name for name in Interface.of(Harness).methods if hasattr(cls, name)]:
        raise TypeError(f"{cls.__name__}.{taken[0]} has a name that the run needs: rename it")
    return type(cls.__name__, (Harness, cls), {"__module__": cls.__module__})


def _path(path: str | os.PathLike[str] | None) -> Path | None:
    return None if path is None else Path(path).expanduser().absolute()


@contextlib.asynccontextmanager
async def open_training(
    hosts: HostMesh | PoolDeviceMeshProvider,
    trainer: Callable[[*Arguments], TrainerT],
    /,
    *arguments: *Arguments,
    per_host: Mapping[str, int] | None = None,
    checkpoints: Checkpoints | None = None,
    restart: Restart = _DEFAULT_RESTART,
    step_deadline: float | None = 600.0,
    host_patience: float | None = 30.0,
    seed: int | None = None,
    reduce: Reductions | None = None,
    progress: bool = True,
    metrics: str | os.PathLike[str] | None = None,
    tensorboard: str | os.PathLike[str] | None = None,
    device_type: DeviceType | None = None,
    proc_options: Mapping[str, Any] | None = None,
) -> AsyncIterator[Run[TrainerT]]:
    """Start ``trainer(*arguments)`` on every rank, resuming from the latest checkpoint if any.

    Leaving the block saves the current step, unless an `Exception` is the reason. After Ctrl-C,
    SIGTERM or cancellation, that takes at most ``checkpoints.deadline`` seconds.

    Args:
        hosts: Or a provider, from which each start and restart leases a world.
        per_host: The procs on each host, as for ``spawn_procs``.
        checkpoints: Without them, a recovery starts again from the first step.
        restart: How many lost procs, lost hosts and missed deadlines the run survives.
        step_deadline: The seconds that one step may take on any rank.
        host_patience: The seconds to wait for a lost host before going on without it, or for a
            provider's next world before raising `TimeoutError`.
        seed: Decides each rank's random numbers. By default it is drawn at random.
        reduce: For a metric that is not to be averaged over the ranks, a function such as `sum`.
        progress: Whether to show progress on standard error.
        metrics: A JSON Lines file. The default is ``metrics.jsonl`` beside the checkpoints.
        tensorboard: A folder for TensorBoard's files.
        device_type: As for ``open_process_group``.
        proc_options: Further arguments for ``spawn_procs``, such as ``preload``.
    """
    if not isinstance(hosts, HostMesh | PoolDeviceMeshProvider):
        raise TypeError(f"expected a HostMesh or a PoolDeviceMeshProvider, got {hosts!r}")
    if isinstance(hosts, PoolDeviceMeshProvider):
        if per_host is not None:
            raise TypeError("a provider has a shape of its own, so leave per_host out")
        device_type = device_type or hosts.device_type
    if not isinstance(checkpoints, Checkpoints | None):
        raise TypeError(f"expected Checkpoints(folder, every=...), got {checkpoints!r}")
    if not isinstance(restart, Restart):
        raise TypeError(f"expected Restart(max_restarts, within), got {restart!r}")
    for name, seconds in (("step_deadline", step_deadline), ("host_patience", host_patience)):
        if seconds is not None and not seconds > 0:
            raise ValueError(f"{name} must be above 0, or None, got {seconds!r}")
    for name, reduction in (reduce or {}).items():
        if not callable(reduction):
            raise TypeError(f"reduce[{name!r}] must be a function such as sum, got {reduction!r}")
    plan = Plan(
        hosts=hosts,
        host_patience=host_patience,
        per_host=per_host,
        proc_options=proc_options or {},
        device_type=device_type,
        harness=_harnessed(trainer),
        arguments=arguments,
        checkpoints=checkpoints,
        step_deadline=step_deadline or math.inf,
    )
    seed = secrets.randbits(63) if seed is None else whole_number("seed", seed, least=0)
    if metrics is None and checkpoints is not None:
        metrics = checkpoints.folder / "metrics.jsonl"
    logs = Logs(_path(metrics), _path(tensorboard))
    bar = Progress(sys.stderr if progress else None)
    run: Run[TrainerT] = Run(plan, restart, seed, reduce or {}, logs, bar)
    with exiting_on_sigterm(), logs.opened(), bar.opened():
        async with open_hidden_nursery() as nursery:
            nursery.start_soon(run._keeper.keep)
            try:
                await run._open(trainer)  # type: ignore[arg-type]
                yield run
                await run._close()
            except BaseException as reason:
                # After an error, such as from a check for NaN, the state is not worth keeping.
                await run._salvage(trusted=not isinstance(reason, Exception))
                raise
            finally:
                run._keeper.abandon()
