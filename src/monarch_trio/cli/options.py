"""The kinds of value that several commands take."""

import itertools
import select
import sys
from collections.abc import Callable
from typing import Any

import click

from .._network.address import Address
from .._network.keys import LARGEST_FILE, PATH_VARIABLE, Key
from .._settings import Settings


class _Parsed(click.ParamType):  # type: ignore[type-arg]  # older releases take no argument
    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except (ValueError, OSError) as error:
            self.fail(str(error), param, ctx)


def _dialable(text: str) -> Address:
    if (address := Address.parse(text)).host in ("0.0.0.0", "::"):
        raise ValueError(f"no other host can dial {address}")
    return address


def _label(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise ValueError(f"{text!r} is not of the form name=value")
    return name, value


def _sealed_key() -> Key:
    from .._network.sealing import Recipient

    recipient = Recipient()
    click.echo(f"\n{recipient.request}")  # a wrapper may have printed half a line
    # The input of a launcher whose machine is lost never ends.
    has_come, _, _ = select.select([sys.stdin], [], [], Settings().launch)
    return recipient.unseal(sys.stdin.buffer.readline(LARGEST_FILE) if has_come else b"")


def _key(path: str) -> Key:
    if path == "sealed:-":
        return _sealed_key()
    if path != "-":
        return Key.load(path)
    # A NUL ends the key too, so that a launcher can keep the stream open.
    data = iter(lambda: sys.stdin.buffer.read(1).strip(b"\0"), b"")
    return Key.from_bytes(b"".join(itertools.islice(data, LARGEST_FILE)), origin="standard input")


URL = _Parsed("url", Address.parse)
DIALABLE = _Parsed("url", _dialable)
LABEL = _Parsed("name=value", _label)

key_option = click.option(
    "--key",
    type=_Parsed("path", _key),
    required=True,
    envvar=PATH_VARIABLE,
    show_envvar=True,
    help="The file that `monarch-trio keygen` wrote, or - for standard input.",
)
