"""Actors for small messages."""

import os

from . import Actor, endpoint


class Adder(Actor):
    def __init__(self) -> None:
        self.total = 0

    @endpoint
    async def pid(self) -> int:
        return os.getpid()

    @endpoint
    async def successor(self, number: int) -> int:
        return number + 1

    @endpoint
    async def add(self, number: int) -> None:
        self.total += number

    @endpoint
    async def take_total(self) -> int:
        total, self.total = self.total, 0
        return total


class SyncAdder(Actor):
    @endpoint
    def successor(self, number: int) -> int:
        return number + 1
