"""Everything that nodes and daemons say to each other.

A *node* is the controller or a proc. Its address is ``host/name``, and a daemon's is just
``host``. Ids are unique across a controller's nodes and across restarts, so a late message can
never be mistaken for a new one. A ``payload`` is opaque here: daemons never decode it.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import msgspec

from ..._shape import Extent, Point, Region
from .base import *
from .base import Message
from .relays import *
from .to_daemons import *
from .to_nodes import *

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
