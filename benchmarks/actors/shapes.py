"""Actors for messages of many sizes and shapes. None of them needs torch."""

import zlib
from dataclasses import dataclass

from ..sides import current_side
from . import Actor, endpoint


@dataclass
class Tree:
    value: int
    children: list["Tree"]

    @classmethod
    def grow(cls, depth: int, width: int) -> "Tree":
        return cls(depth, [cls.grow(depth - 1, width) for _ in range(width if depth else 0)])

    def total(self) -> int:
        return self.value + sum(child.total() for child in self.children)


class Digester(Actor):
    @endpoint
    async def checksum(self, data: bytes) -> int:
        return zlib.crc32(data)

    @endpoint
    async def sum_tree(self, tree: Tree) -> int:
        return tree.total()

    @endpoint
    async def sum_floats(self, numbers: list[float]) -> float:
        return sum(numbers)

    @endpoint
    async def sum_values(self, counts: dict[str, int]) -> int:
        return sum(counts.values())

    @endpoint
    async def sum_tensors(self, state: dict) -> float:
        return sum(tensor.sum().item() for tensor in state.values())


class Sender(Actor):
    @endpoint
    async def send(self, adder, count: int) -> int:
        """Return once the adder has handled them all."""
        await current_side().cast_each(adder.add, range(count))
        return await adder.successor.call_one(count)
