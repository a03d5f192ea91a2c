"""The commands of a pool: its system, and its workers."""

import contextlib
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import click
import trio

from .._host.daemon import Daemon
from .._host.keeper import run_host
from .._network.address import Address
from .._network.keys import Key
from ..pool._registry import Registry
from ..pool._server import serve
from ..pool._worker import Seat, WorkerOptions, preload_torch, run_worker
from .host import listen_option, listen_or_exit
from .options import DIALABLE, LABEL, URL, key_option


def _seconds(_: click.Context, __: click.Parameter, value: float) -> float:
    if not 0 < value < math.inf:
        raise click.BadParameter(f"{value} is not a time above 0")
    return value


_exit_with_option = click.option(
    "--exit-with",
    type=click.IntRange(1, 1 << 22),
    multiple=True,
    metavar="PID",
    help="Exit when this process does.",
)


@click.command()
@listen_option
@key_option
@click.option(
    "--world-eviction-timeout-in-sec",
    "eviction_timeout",
    default=10.0,
    callback=_seconds,
    show_default=True,
    help="How long a world stays unhealthy before it is evicted, and is then still listed.",
)
@_exit_with_option
def system(listen: Address, key: Key, eviction_timeout: float, exit_with: tuple[int, ...]) -> None:
    """Run the registry of a pool. Its first line of output is the URL that it serves on."""

    async def start(daemon: Daemon) -> None:
        async with trio.open_nursery() as nursery:
            daemon.duty = Registry(nursery, eviction_timeout)
            await listen_or_exit(daemon, listen, key)
            await trio.sleep_forever()

    run_host(start, depends_on=exit_with)


def _worker_options(command: Callable[..., None]) -> Callable[..., None]:
    @key_option
    @click.option(
        "--supervision-update-interval-in-sec",
        "liveness",
        default=5.0,
        callback=_seconds,
        show_default=True,
        help="The system counts a worker as lost when it has not heard from it for this long.",
    )
    @click.option(
        "--listen",
        type=URL,
        help="Where to serve.  [default: a free port, at the address that leads to the system]",
    )
    @click.option("--advertise", type=DIALABLE, help="Where others reach it, if through a forward.")
    @click.option(
        "--preload/--no-preload",
        default=True,
        show_default=True,
        help="Import torch now, if it is installed, so that procs need not.",
    )
    @functools.wraps(command)
    def wrapper(
        key: Key, liveness: float, listen: Address | None, advertise: Address | None, **rest: Any
    ) -> None:
        options = WorkerOptions(key=key, listen=listen, advertise=advertise, liveness=liveness)
        command(options=options, **rest)

    return wrapper


@click.command()
@click.option("--world-id", required=True, help="The name of the world.")
@click.option("--proc-id", required=True, help="The world's name and the rank, as in 'W[0]'.")
@click.option("--bootstrap-addr", type=URL, required=True, help="The URL of the system.")
@click.option(
    "--world-size",
    type=click.IntRange(min=1),
    help="How many procs the world has.  [default: one more than the highest rank that has joined]",
)
@click.option(
    "--extra-proc-labels", "labels", type=LABEL, multiple=True, help="May be given several times."
)
@_exit_with_option
@_worker_options
def worker(
    world_id: str,
    proc_id: str,
    bootstrap_addr: Address,
    world_size: int | None,
    labels: tuple[tuple[str, str], ...],
    exit_with: tuple[int, ...],
    preload: bool,
    options: WorkerOptions,
) -> None:
    """Serve as one proc of a world. It prints its own URL once it has joined."""
    try:
        seat = Seat.parse(world_id, proc_id, world_size, dict(labels))
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    if preload:
        preload_torch()
    run_worker(
        seat,
        bootstrap_addr,
        options,
        on_joined=click.echo,
        on_error=lambda text: click.ClickException(text).show(),
        depends_on=exit_with,
    )


@click.command()
@click.argument("rd", type=click.IntRange(min=0))
@click.argument("wr", type=click.IntRange(min=0))
@_worker_options
def worker_server(rd: int, wr: int, preload: bool, options: WorkerOptions) -> None:
    """Run workers, one after another, as JSON lines on the descriptor RD say. Answer on WR."""
    try:
        os.read(rd, 0)
        os.write(wr, b"")
        for fd in (rd, wr):
            os.set_blocking(fd, True)  # or a pause between lines would pass for their end
    except OSError as error:
        raise click.UsageError(f"cannot read {rd} and write {wr}: {error.strerror}") from None
    if preload:
        preload_torch()
    with (
        contextlib.suppress(ConnectionError),  # nobody is left to answer
        open(rd, "rb", closefd=False) as requests,
        open(wr, "wb", closefd=False) as responses,
    ):
        serve(requests, responses, options, [fd for fd in {rd, wr} if fd > 2])
