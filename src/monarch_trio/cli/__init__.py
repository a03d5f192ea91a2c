"""The ``monarch-trio`` command."""

import click

from .host import host, keygen
from .run import run


@click.group(commands=[host, keygen, run])
@click.version_option(package_name="monarch-trio")
def main() -> None:
    """Actor meshes for Trio."""
