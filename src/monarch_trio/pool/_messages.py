"""What workers and controllers say to a system, inside the daemons' `Consult`."""

from typing import TypeAlias

import msgspec

from .._wire.messages import Record
from ._worlds import WorldSnapshot


class Enlist(Record, frozen=True):
    """A worker's greeting. After it, each of its frames says whether it is occupied."""

    world_id: str
    rank: int
    world_size: int | None
    url: str
    direct: bool  # nothing lies in between, so a refused connection proves the worker gone
    labels: dict[str, str]


class ListWorlds(Record, frozen=True, tag=True):
    pass


class LeaseWorlds(Record, frozen=True, tag=True):
    """All or none, and for as long as the asker stays attached to the system."""

    count: int
    size: int
    labels: dict[str, str]
    shunned: list[int]
    seconds: float


Question: TypeAlias = ListWorlds | LeaseWorlds


class Grant(Record, frozen=True):
    serial: int
    workers: list[Enlist]


class Verdict(Record, frozen=True):
    """The answer to either question."""

    grants: list[Grant]
    worlds: list[WorldSnapshot]  # only if nothing was granted


read_greeting = msgspec.msgpack.Decoder(Enlist).decode
read_question = msgspec.msgpack.Decoder(Question).decode
read_verdict = msgspec.msgpack.Decoder(Verdict).decode
