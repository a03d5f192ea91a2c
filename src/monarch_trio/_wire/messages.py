"""Everything that nodes and daemons say to each other.

A *node* is the controller or a proc. Its address is ``host/name``, and a daemon's is just
``host``. Ids are unique across a controller's nodes and across restarts, so a late message can
never be mistaken for a new one. A ``payload`` is opaque here: daemons never decode it.
"""

import enum
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeAlias

import msgspec

from .._shape import Extent, Point, Region
from .reports import ErrorReport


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


# Answers. Each node that a request went to gives exactly one, unless it dies first.


class Reply(Message):
    id: int
    payload: bytes = b""


class Raised(Message):
    id: int
    error: ErrorReport


class Refused(Message):
    id: int
    cause: Cause


class Deadlocked(Message):
    id: int
    chain: list[str]


class Dropped(Message):
    id: int


Answer: TypeAlias = Reply | Raised | Refused | Deadlocked | Dropped


# To an actor.


class Kinship(enum.IntEnum):
    """How a sender is related to the mesh that it calls. A draining mesh refuses strangers."""

    STRANGER = 0
    FAMILY = 1  # one of the mesh's ranks, or an actor that one of them owns
    TALLIED = 2  # a rank that is handling a message: the drain goes on while these come


class Call(Message):
    id: int  # 0 for a cast
    mesh: int
    owner: str
    endpoint: str
    payload: bytes
    region: bytes
    receipt: int  # the sender, if it wants a Receipt once this is taken from the queue, or 0
    together: bool  # several ranks got this, so each must start it, cancelled or not
    kinship: Kinship
    chain: list[tuple[int, str]]  # the requests that wait for this one, and who made them


class Cancel(Message):
    id: int
    mesh: int


class Spawn(Message):
    id: int
    mesh: int
    name: str
    payload: bytes
    region: bytes
    threaded: bool
    lineage: tuple[int, ...]  # the meshes of the owner, the owner's owner and so on
    restartable: bool


class Drain(Message):
    """Refuse strangers, and answer with the tally of messages once the queue is empty."""

    id: int
    mesh: int


class Stop(Message):
    id: int  # 0 if no answer is wanted
    mesh: int
    abandon: bool
    hold: bool = False  # a successor will come, so keep new messages for it


# From an actor to its owner.


class Failed(Message):
    mesh: int
    cause: Cause


class Inquire(Message):
    """A restarted proc has a message for an actor that it lacks. A Spawn or a Stop must come."""

    mesh: int


# To a port.


class Hold(Message):
    """A sender has been handed the port."""

    port: int
    sender: int


class Deliver(Message):
    port: int
    sender: int
    point: bytes
    receipt: int
    payload: bytes
    error: bool = False  # the payload is an exception for the receiver to raise


class Leave(Message):
    """A sender is done with the port. With a cause, it ended without closing the port."""

    port: int
    sender: int
    closed: bool
    cause: Cause | None = None


# To whoever sends to an actor or a port.


class Receipt(Message):
    destination: int
    sender: int


class Gone(Message):
    destination: int
    cause: Cause


# To any node.


class Flush(Message):
    """Answer behind everything that you have sent to me."""

    id: int


class Invoke(Message):
    """Run a function on the node's loop, outside any actor, and answer with its result."""

    id: int
    payload: bytes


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


class Welcome(Message):
    """The first message from a daemon to a proc."""

    placement: Placement
    name: str
    point: bytes
    host: HostInfo
    home: str
    settings: dict[str, Any]
    python: str | None
    logs: Logs
    restartable: bool
    restarted: bool
    origin: Origin


class StopProc(Message):
    abandon: bool


class Output(Message):
    mesh_name: str
    rank: str
    stream: Literal["stdout", "stderr"]
    lines: list[str]
    fold: bool


# To a daemon.


class Command(Record, frozen=True):
    program: str | None = None  # None is the daemon's own Python
    args: tuple[str, ...] | None = None
    env: dict[str, str] = {}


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


# Between a node and its daemon, and between daemons.


class Role(enum.IntEnum):
    """What daemons may do with a relayed frame, since they do not look inside."""

    PLAIN = 0
    BARRIER = 1  # stays behind everything from its source to its target, whatever the lane
    GATHER = 2  # a request whose replies the caller needs all at once
    REPLY = 3  # may be held until its host's other replies to that request are in
    LAST_WORD = 4  # an answer that cannot wait


class Relay(Message):
    """A frame for some nodes, or the daemon, of one other host."""

    source: str
    targets: list[str]
    frame: bytes
    lane: int = 0  # frames keep their order within a lane while bulk data is on its way
    role: Role = Role.PLAIN
    request: int = 0  # its answers and its cancellation use this as their lane
    bulk: int = 0  # between daemons: the transfer that this frame must wait for


class Batch(Message):
    """Frames that are taken in at once: a host's replies, or a call with its cancellation."""

    target: str
    sources: list[str]
    frames: list[bytes]


class Connect(Message):
    """``source`` starts to talk to ``targets``, which share a host, and hears of their deaths.

    On one machine a link travels with this, and the daemon passes it on.
    """

    source: str
    targets: list[str]


class Reprieve(enum.IntEnum):
    """Why a dead proc may come back at the same address."""

    NONE = 0
    TENANT = 1  # an actor mesh on it is to be restarted
    MESH = 2  # its own mesh is


class Died(Message):
    """Sent by a daemon in the name of the dead, behind their last words."""

    source: str
    targets: list[str]
    cause: Cause
    reprieve: Reprieve


class Lost(Message):
    """A whole host is out of reach. To the home daemon: give that host up."""

    host: str
    cause: Cause


class Locate(Message):
    host: str


class Located(Message):
    host: str
    name: str
    url: str | None  # None: that host is about to dial you
    ca: str | None = None
    direct: bool = False


_ANY_MESSAGE: Any = functools.reduce(operator.or_, Message.__subclasses__())

pack = msgspec.msgpack.Encoder().encode
unpack: Callable[[bytes], Any] = msgspec.msgpack.Decoder(_ANY_MESSAGE).decode


def pack_region(region: Region) -> bytes:
    ranks = region.ranks
    steps = (ranks.start, ranks.stop, ranks.step) if isinstance(ranks, range) else None
    return pack((region.extent.labels, region.extent.sizes, steps, None if steps else ranks))


@functools.lru_cache(maxsize=64)
def unpack_region(data: bytes) -> Region:
    labels, sizes, steps, ranks = msgspec.msgpack.decode(data)
    return Region(Extent(tuple(labels), tuple(sizes)), range(*steps) if steps else tuple(ranks))


def pack_point(point: Point) -> bytes:
    return pack((point.rank, point.extent.labels, point.extent.sizes))


@functools.lru_cache(maxsize=64)
def unpack_point(data: bytes) -> Point:
    rank, labels, sizes = msgspec.msgpack.decode(data)
    return Point(rank, Extent(tuple(labels), tuple(sizes)))
