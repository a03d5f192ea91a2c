"""Messages for the controller and procs, and for the actors and ports in them."""

import enum
from typing import Any, Literal, TypeAlias

from ..reports import ErrorReport
from .base import Cause, HostInfo, Logs, Message, Origin, Placement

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
