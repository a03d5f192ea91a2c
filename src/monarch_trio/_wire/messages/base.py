"""What messages are made of: addresses, causes, and the facts of hosts."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

import msgspec

from ..reports import ErrorReport


class Record(msgspec.Struct, array_like=True, gc=False, frozen=True):
    pass


class Message(msgspec.Struct, array_like=True, gc=False, tag=True):
    pass


def host_of(address: str) -> str:
    return address.partition("/")[0]


def by_host(addresses: Iterable[str]) -> dict[str, list[str]]:
    hosts: dict[str, list[str]] = {}
    for address in addresses:
        hosts.setdefault(host_of(address), []).append(address)
    return hosts


class Placement(Record, frozen=True):
    """Where the procs of one mesh are. Every address follows from it."""

    id: int
    hosts: tuple[str, ...]
    per_host: int

    def address(self, rank: int) -> str:
        return f"{self.hosts[rank // self.per_host]}/{self.id:x}.{rank}"


def controller_placement(home: str) -> Placement:
    return Placement(0, (home,), 1)


class Cause(Record, frozen=True):
    """Why an actor, a port, a proc or a host is no longer there."""

    id: int
    kind: Literal["stopped", "raised", "exited", "overdue", "lost"]
    summary: str
    host: str | None = None
    pid: int | None = None
    exit_code: int | None = None
    signal: int | None = None
    stderr: str = ""
    error: ErrorReport | None = None
    story: tuple[str, ...] = ()  # the failures through which this one climbed, first cause first


Logs: TypeAlias = Literal["off", "stream", "fold"]


class HostInfo(Record, frozen=True):
    id: str
    name: str
    address: str
    url: str = ""  # at which other daemons reach it
    labels: dict[str, str] = {}
    local: bool = True  # started by the controller, whose environment its procs therefore get
    pinned: bool = False  # at ``url`` the daemon ends TLS itself, whatever the controller dialled


class Origin(Record, frozen=True):
    """What procs inherit from the controller. Bytes, since the system's names need not be text."""

    cwd: bytes
    path: tuple[bytes, ...]
    environ: dict[bytes, bytes] | None  # None on other machines, which keep their own
