"""Messages between a node and its daemon, and between daemons, that carry or route others."""

import enum

from .base import Cause, Message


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
