"""``monarch-trio run``: launch a torchrun script."""

import signal
import sys
from contextlib import AbstractAsyncContextManager
from pathlib import Path

import click
import trio

from .. import HostMesh, MeshFailure, hosts_from_config
from .._nurseries import open_hidden_nursery
from ..spmd._script import Job, Script


async def _run_job(job: Job, machines: AbstractAsyncContextManager[HostMesh]) -> int:
    status = 0

    async def pass_on_signals(task_status: trio.TaskStatus[None]) -> None:
        nonlocal status
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            task_status.started()
            job.interrupt(signal.Signals(await anext(signals)))
            number = await anext(signals)
        # Whoever asks twice does not want to wait for the script.
        status = 128 + number
        nursery.cancel_scope.cancel()

    async with machines as hosts, open_hidden_nursery() as nursery:
        await nursery.start(pass_on_signals)
        status = await job.run(hosts)
        nursery.cancel_scope.cancel()
    return status


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--hosts", metavar="NAME", help="A table of monarch.toml to run on.  [default: this machine]"
)
@click.option(
    "--nproc-per-node",
    "--nproc_per_node",
    type=click.IntRange(min=1),
    default=1,
    show_default=True,
    help="The number of ranks on each host.",
)
@click.option(
    "--max-restarts",
    "--max_restarts",
    type=click.IntRange(min=0),
    default=0,
    show_default=True,
    help="How often to start all ranks again after one has failed.",
)
@click.option("-m", "--module", is_flag=True, help="SCRIPT is a module, as for python -m.")
@click.option(
    "--fresh",
    is_flag=True,
    help="Start a new interpreter for each rank, for a script that must act before torch loads.",
)
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(
    hosts: str | None,
    nproc_per_node: int,
    max_restarts: int,
    module: bool,
    fresh: bool,
    script: str,
    arguments: tuple[str, ...],
) -> None:
    """Run a torchrun SCRIPT, unchanged, and exit with its status."""
    if not module and not Path(script).is_file():
        raise click.BadParameter(f"no file {script!r}; for a module, use -m", param_hint="SCRIPT")
    job = Job(Script(script, arguments, module, fresh), nproc_per_node, max_restarts)
    try:
        machines = HostMesh.local() if hosts is None else hosts_from_config(hosts)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--hosts") from None
    try:
        sys.exit(trio.run(_run_job, job, machines))
    except (ConnectionError, MeshFailure) as error:
        raise click.ClickException(str(error)) from None
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
