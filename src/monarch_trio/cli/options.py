"""The kinds of value that several commands take."""

from collections.abc import Callable
from typing import Any

import click

from .._network.address import Address
from .._network.keys import Key


class _Parsed(click.ParamType):
    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value)
        except (ValueError, OSError) as error:
            self.fail(str(error), param, ctx)


def _label(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise ValueError(f"{text!r} is not of the form name=value")
    return name, value


URL = _Parsed("url", Address.parse)
LABEL = _Parsed("name=value", _label)

key_option = click.option(
    "--key",
    type=_Parsed("path", Key.load),
    required=True,
    help="The file that `monarch-trio keygen` wrote.",
)
