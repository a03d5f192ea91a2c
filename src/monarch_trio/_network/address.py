"""Where a daemon listens."""

import ipaddress
import re
from typing import Self

import attrs

DEFAULT_PORT = 7470

_PARTS = re.compile(
    r"(?:(?P<scheme>[^:/]*)://)?(?P<host>\[[^\]]*\]|[^:/]*)(?::(?P<port>[^/]*))?(?P<path>.*)",
    re.DOTALL,
)
_HOST_NAME = re.compile(r"(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?", re.ASCII)
_PATH = re.compile(r"(?:/[\w.~%!$&'()*+,;=:-]*)*", re.ASCII)


@attrs.frozen
class Address:
    """A ``ws://`` or ``wss://`` URL. The path means something to proxies only."""

    host: str
    port: int = DEFAULT_PORT
    secure: bool = True
    path: str = "/"

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read ``[ws[s]://]host[:port][/path]``, or raise `ValueError`."""
        if "@" in text or "?" in text:
            # The text is not repeated, since these are the places where people put secrets.
            raise ValueError("an address takes no user name, password or query")
        parts = _PARTS.fullmatch(text.strip())
        assert parts is not None
        try:
            secure, port = _is_secure(parts["scheme"]), _port(parts["port"])
            return cls(_host(parts["host"]), port, secure, _path(parts["path"]))
        except ValueError as error:
            raise ValueError(f"{text!r} is not an address: {error}") from None

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def __str__(self) -> str:
        path = "" if self.path == "/" else self.path
        return f"{'wss' if self.secure else 'ws'}://{self.authority}{path}"


def _is_secure(scheme: str | None) -> bool:
    if scheme is not None and scheme.lower() not in ("ws", "wss"):
        raise ValueError("the scheme must be wss:// or ws://")
    return scheme is None or scheme.lower() == "wss"


def _host(text: str) -> str:
    if text.startswith("[") and text.endswith("]"):
        return str(ipaddress.IPv6Address(text[1:-1]))
    if not _HOST_NAME.fullmatch(text):
        raise ValueError("it needs a host name or an IP address")
    return text.lower()


def _port(text: str | None) -> int:
    if text is None:
        return DEFAULT_PORT
    if ":" in text:
        raise ValueError(f"an IPv6 address goes in brackets, as in [::1]:{DEFAULT_PORT}")
    if not re.fullmatch("[0-9]{1,5}", text) or int(text) > 65535:
        raise ValueError("the port must be a number from 0 to 65535")
    return int(text)


def _path(text: str) -> str:
    if not _PATH.fullmatch(text):
        raise ValueError(f"{text!r} is not a path")
    return text or "/"
