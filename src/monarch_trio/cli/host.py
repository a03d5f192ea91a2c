"""The commands that make a key and serve a host."""

import os

import click

from .._host.daemon import Daemon
from .._host.keeper import run_host
from .._network.address import Address
from .._network.keys import Key
from .options import LABEL, URL, key_option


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


@click.command()
@click.option(
    "--listen",
    type=URL,
    default="127.0.0.1",
    show_default=True,
    help="Where to serve: wss://0.0.0.0:7470, or ws:// for no TLS. Port 0 picks one.",
)
@key_option
@click.option(
    "--advertise",
    type=URL,
    help="Where other hosts reach this one.  [default: the URL that the controller used]",
)
@click.option("--label", "labels", type=LABEL, multiple=True, help="May be given several times.")
def host(
    listen: Address, key: Key, advertise: Address | None, labels: tuple[tuple[str, str], ...]
) -> None:
    """Run a host daemon. Its first line of output is the URL that it serves on."""

    async def start(daemon: Daemon) -> None:
        try:
            click.echo(await daemon.listen(listen, key, advertise, dict(labels)))
        except OSError as error:
            click.ClickException(error.strerror or str(error)).show()
            os._exit(1)

    run_host(start)
