"""The ``monarch-trio`` command."""

import click

from .admin import stacks, status
from .host import host, keygen
from .pool import system, worker, worker_server
from .run import run


@click.group(commands=[host, keygen, run, stacks, status, system, worker, worker_server])
@click.version_option(package_name="monarch-trio")
def main() -> None:
    """Actor meshes for Trio."""
