"""Messages that ask something of a daemon."""

from typing import Any

import msgspec

from .base import Cause, Logs, Message, Origin, Placement, Record


class Command(Record, frozen=True):
    program: str | None = None  # None is the daemon's own Python
    args: tuple[str, ...] | None = None
    env: dict[str, str] = msgspec.field(default_factory=dict)


class Binding(Record, frozen=True):
    cpus: tuple[int, ...] = ()
    cpu_nodes: tuple[int, ...] = ()
    memory_nodes: tuple[int, ...] = ()


class ProcSpec(Record, frozen=True):
    rank: int
    point: bytes
    command: Command
    binding: Binding


class SpawnProcs(Message):
    """Start a mesh's procs on one host, or start some of them again."""

    id: int
    placement: Placement
    name: str
    procs: list[ProcSpec]
    preload: tuple[str, ...]
    optional_preload: tuple[str, ...]
    origin: Origin
    python: str | None
    restartable: bool
    logs: Logs


class ReapProcs(Message):
    """Abandon whatever is left of a mesh, and answer when all of it is gone."""

    id: int
    mesh: int
    hold: bool = False  # the procs will be started again
    kill: bool = False


class Protect(Message):
    """These procs are worth restarting while the actor mesh ``tenant`` is on them."""

    id: int
    procs: list[str]
    tenant: int
    wanted: bool


class Condemn(Message):
    """Kill a proc, and give this as the cause of its death."""

    proc: str
    cause: Cause


class Retire(Message):
    """These dead procs will not be restarted after all."""

    procs: list[str]


EXITING = -1
"""The token on the board of a proc that has stopped its actors and is running atexit."""


class Expire(Message):
    """Kill a proc if ``token`` is on its board in so many seconds.

    A proc's *board* is memory that its daemon can read, even if the proc holds the GIL for ever.
    It shows a mesh's id while that actor is at work, and the negated id while it cleans up. The
    answer says whether the actor was doing either.
    """

    id: int  # 0 if no answer is wanted
    proc: str
    token: int
    seconds: float
    what: str


class Hello(Message):
    """The first message from a controller to its own daemon, and a daemon's greeting."""

    home: str
    source: str
    target: str
    settings: dict[str, Any]
    url: str = ""


class Listen(Message):
    """The first message to a daemon that is to serve on loopback. It answers with its URL."""

    key: bytes


class Attach(Message):
    id: int
    host: str
    url: str
    key: bytes
    ca: str | None
    direct: bool


class Census(Message):
    """Answer with the facts of each of this controller's procs."""

    id: int


class DumpStacks(Message):
    """Answer with what `faulthandler` writes for each of these procs."""

    id: int
    procs: list[str]


class CountControllers(Message):
    id: int


class Consult(Message):
    """For a daemon's duty in a pool, which defines the payload. It is also a worker's greeting."""

    id: int
    payload: bytes


class Conda(Record, frozen=True):
    prefix: str
    python: str | None  # None if procs keep the daemon's Python


class OpenWorkspace(Message):
    """Answer with the folder of this controller's workspace, or with an `OSError`."""

    id: int


class UseWorkspace(Message):
    """Start procs with this import path from now on, and answer with those that are running."""

    id: int
    path: tuple[str, ...]
    version: int
    conda: Conda | None  # None keeps the last one


class Release(Message):
    """Reap all that this controller started here, answer, and hang up."""

    id: int
    shutdown: bool
