"""The commands that make a key and serve a host."""

import contextlib
import os
from collections.abc import Mapping

import click
import trio

from .._host.daemon import Daemon
from .._host.keeper import run_host
from .._network.address import Address
from .._network.keys import Key, KeyFileError
from .options import DIALABLE, LABEL, URL, key_option


@click.command()
@click.argument("path", type=click.Path(dir_okay=False))
def keygen(path: str) -> None:
    """Write a new key file, which is all that a cluster needs.

    Whoever can read it can run code on the hosts that use it.
    """
    try:
        Key.generate().save(path)
    except (OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None


listen_option = click.option(
    "--listen",
    type=URL,
    default="127.0.0.1",
    show_default=True,
    help="Where to serve: wss://0.0.0.0:7470, or ws:// for no TLS. Port 0 picks one.",
)


async def listen_or_exit(
    daemon: Daemon,
    address: Address,
    key: Key,
    advertise: Address | None = None,
    labels: Mapping[str, str] = {},
) -> None:
    try:
        click.echo(await daemon.listen(address, key, advertise, labels))
    except (OSError, KeyFileError) as error:
        click.ClickException(getattr(error, "strerror", None) or str(error)).show()
        os._exit(1)


@click.command()
@listen_option
@key_option
@click.option(
    "--advertise",
    type=DIALABLE,
    help="Where other hosts reach this one. Port 0 is the port that it serves on.  "
    "[default: the URL that the controller used]",
)
@click.option("--label", "labels", type=LABEL, multiple=True, help="May be given several times.")
@click.option(
    "--tethered",
    type=click.FloatRange(min=0),
    metavar="SECONDS",
    help="For launchers: exit when standard input, a pipe, is closed; when the controller leaves; "
    "or when none has come for this long.",
)
def host(
    listen: Address,
    key: Key,
    advertise: Address | None,
    labels: tuple[tuple[str, str], ...],
    tethered: float | None,
) -> None:
    """Run a host daemon. Its first line of output is the URL that it serves on."""
    tether = [] if tethered is None else [os.dup(0)]  # the daemon's own 0 is /dev/null

    async def start(daemon: Daemon) -> None:
        await listen_or_exit(daemon, listen, key, advertise, dict(labels))
        if tethered is not None:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_stop_at_end_of_file, daemon, tether[0])
                await daemon.stop_after_one_controller(due_within=tethered)

    run_host(start, private_fds=tether)


async def _stop_at_end_of_file(daemon: Daemon, fd: int) -> None:
    with contextlib.suppress(OSError, trio.BrokenResourceError):
        async for _ in trio.lowlevel.FdStream(fd):
            pass
    daemon.stop()
