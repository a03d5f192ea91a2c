"""The ``monarch-trio`` command."""

import click

from .host import host, keygen


@click.group(commands=[host, keygen])
@click.version_option(package_name="monarch-trio")
def main() -> None:
    """Actor meshes for Trio."""
