"""Everything that nodes and daemons say to each other.

A *node* is the controller or a proc. Its address is ``host/name``, and a daemon's is just
``host``. Ids are unique across a controller's nodes and across restarts, so a late message can
never be mistaken for a new one. A ``payload`` is opaque here: daemons never decode it.
"""

import enum
import functools
from typing import Literal, TypeAlias

import msgspec

from .._shape import Extent, Point, Region
from .reports import ErrorReport


class Record(msgspec.Struct, array_like=True, gc=False):
    pass


class Message(Record, tag=True):
    pass


def host_of(address: str) -> str:
    return address.partition("/")[0]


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
    TALLIED = 2  # a cast between ranks, which the drain counts to learn when all are done


class Call(Message):
    id: int  # 0 for a cast
    mesh: int
    endpoint: str
    payload: bytes
    region: bytes
    receipt: int  # the account that wants a Receipt once this is taken from the queue, or 0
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
    lineage: list[int]  # the meshes of the owner, the owner's owner and so on
    restartable: bool


class Drain(Message):
    """Refuse strangers, and answer with the tally of casts once the queue so far is handled."""

    id: int
    mesh: int


class Stop(Message):
    mesh: int
    abandon: bool


# From an actor to its owner.


class Failed(Message):
    mesh: int
    cause: Cause


class Ended(Message):
    mesh: int


# To a port.


class Hold(Message):
    """An actor has been handed the port."""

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
    account: int


class Gone(Message):
    destination: int
    cause: Cause


# To any node.


class Flush(Message):
    """Answer behind everything that you have sent to me."""

    id: int


class Died(Message):
    """Sent by a daemon in the name of the dead, behind their last words."""

    cause: Cause


class Bootstrap(Message):
    id: int
    payload: bytes


class StopProc(Message):
    abandon: bool


class Output(Message):
    mesh_name: str
    rank: str
    stream: Literal["stdout", "stderr"]
    lines: list[str]
    receipt: int


# To a daemon.


class Origin(Record, frozen=True):
    """What procs inherit from the controller."""

    cwd: str
    path: tuple[str, ...]
    environ: dict[bytes, bytes] | None  # None on other machines, which keep their own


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
    label: str
    command: Command
    binding: Binding


class SpawnProcs(Message):
    id: int
    placement: Placement
    name: str
    procs: list[ProcSpec]
    preload: tuple[str, ...]
    optional_preload: tuple[str, ...]
    origin: Origin | None  # None repeats the last one


class ReapProcs(Message):
    """Abandon whatever is left of a mesh, and answer when all of it is gone."""

    id: int
    mesh: int


class Expire(Message):
    """Kill a proc if one of these tokens stays on its board for so long. No tokens: kill it."""

    proc: str
    tokens: list[int]
    seconds: float
    what: str


class Exiting(Message):
    pass


# Between a node and its daemon, and between daemons.


class Role(enum.IntEnum):
    """What daemons may do with a relayed frame, since they do not look inside."""

    PLAIN = 0
    BARRIER = 1  # stays behind everything from its source to its target, whatever the lane
    GATHER = 2  # a request whose replies the caller needs all at once
    REPLY = 3  # may be held until its host's other replies to that request are in
    LAST_WORD = 4  # an answer that cannot wait


class Relay(Message):
    source: str
    targets: list[str]
    frame: bytes
    lane: int = 0  # frames keep their order within a lane while bulk data is on its way
    role: Role = Role.PLAIN
    request: int = 0
    bulk: int = 0  # between daemons: the transfer that this frame must wait for


class Connect(Message):
    """``source`` starts to talk to ``targets``, and hears of their deaths.

    On one machine a link travels with this, and the daemon passes it on.
    """

    source: str
    targets: list[str]


AnyMessage: TypeAlias = (
    Answer
    | Call
    | Cancel
    | Spawn
    | Drain
    | Stop
    | Failed
    | Ended
    | Hold
    | Deliver
    | Leave
    | Receipt
    | Gone
    | Flush
    | Died
    | Bootstrap
    | StopProc
    | Output
    | SpawnProcs
    | ReapProcs
    | Expire
    | Exiting
    | Relay
    | Connect
)

pack = msgspec.msgpack.Encoder().encode
unpack = msgspec.msgpack.Decoder(AnyMessage).decode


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


def unpack_point(data: bytes) -> Point:
    rank, labels, sizes = msgspec.msgpack.decode(data)
    return Point(rank, Extent(tuple(labels), tuple(sizes)))
