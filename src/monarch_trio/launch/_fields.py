"""Checks of the launchers' options, which are the same for Python and for the config file."""

from typing import Annotated, Any

import attrs
import msgspec
from msgspec import Meta

from .._network.address import Address

Text = Annotated[str, Meta(pattern=r"\A[^\x00]*\Z")]
Name = Annotated[str, Meta(pattern=r"\A[^\x00]+\Z")]
Count = Annotated[int, Meta(ge=1)]
Names = Annotated[list[Name], Meta(min_length=1)]
Variable = Annotated[str, Meta(pattern=r"\A[A-Za-z_][A-Za-z0-9_]*\Z")]


def option(kind: object, description: str, **field: Any) -> Any:
    """An attrs field that takes only values of one kind, and None if that is its default."""

    def check(_: object, attribute: "attrs.Attribute[Any]", value: object) -> None:
        try:
            if value is not None or attribute.default is not None:
                msgspec.convert(value, kind)
        except msgspec.ValidationError:
            raise ValueError(f"{attribute.name!r} must be {description}, not {value!r}") from None

    return attrs.field(validator=check, **field)


def flag(default: bool) -> Any:
    return option(bool, "true or false", default=default)


def name(**field: Any) -> Any:
    return option(Name, "a string that is not empty", **field)


def count(default: int | None = None) -> Any:
    return option(Count, "a whole number from 1 up", default=default)


def arguments() -> Any:
    return option(list[Text], "a list of strings, one for each argument", default=())


def address_of(host: str, port: int) -> Address:
    """Raise `ValueError` unless ``host`` is a bare host name or IP address."""
    address = Address.parse(f"[{host}]:{port}" if host.count(":") > 1 else f"{host}:{port}")
    if address.path != "/":
        raise ValueError(f"{host!r} is not a host name or an IP address")
    return address
