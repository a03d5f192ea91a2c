"""Actors for the tests of hosts. Procs import this module, so it is kept light."""

import hashlib
import os
import sys
from pathlib import Path

import trio

from monarch_trio import Actor, HostMesh, Port, current_rank, endpoint


def digest(data):
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def read_mappings():
    return Path("/proc/self/maps").read_text().splitlines()


class Probe(Actor):
    def __init__(self, farewell: Path | None = None) -> None:
        self.notes = []
        self.farewell = farewell
        self.released = trio.Event()

    async def __cleanup__(self, exc):
        if self.farewell is not None:
            await trio.sleep(0.3)  # long enough for a kill to come first
            self.farewell.write_text("cleaned up")

    @endpoint
    async def pid(self) -> int:
        return os.getpid()

    @endpoint
    async def run(self, function, *args):
        result = function(*args)
        return await result if hasattr(result, "__await__") else result

    @endpoint
    async def note(self, number: int, ballast=b"") -> int:
        self.notes.append((number, digest(ballast)))
        return number

    @endpoint
    async def noted(self) -> list[tuple[int, str]]:
        return self.notes

    @endpoint
    async def echo(self, value):
        return value

    @endpoint
    async def ask(self, peer: "Probe", value):
        return await peer.echo.call_one(value)

    @endpoint
    async def tell(self, peer: "Probe", adverb: str) -> None:
        await getattr(peer.echo, adverb)(None)

    @endpoint
    async def bounce(self, peer: "Probe", size: int) -> int:
        return len(await peer.echo.call_one(bytes(size)))

    @endpoint(concurrent=True)
    async def note_all(self, peers: "Probe", count: int) -> None:
        for number in range(count):
            await peers.note.cast(100 * current_rank().rank + number)
        await peers.echo.call(None)

    @endpoint
    async def place_of(self, array) -> str:
        """The inode and the name of the file in whose mapping an array lies."""
        for line in read_mappings():
            span, *_, place = line.split(maxsplit=4)
            start, end = (int(each, 16) for each in span.split("-"))
            if start <= array.ctypes.data < end:
                return place
        return ""

    @endpoint
    async def count(self, port: Port[int], stop: int) -> None:
        async with port:
            for number in range(stop):
                await port.send(number)

    @endpoint
    async def linger(self, port: Port[str]) -> None:
        await port.send("started")
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await port.send("cancelled")

    @endpoint(concurrent=True)
    async def answer_unless_last(self) -> str:
        point = current_rank()
        if point.rank == point.extent.nelements - 1:
            await self.released.wait()
        return "the answer"

    @endpoint
    async def release(self) -> None:
        self.released.set()

    @endpoint
    async def say(self, *lines: str, error: bool = False) -> None:
        for line in lines:
            print(line.format(**current_rank()), file=sys.stderr if error else sys.stdout)

    @endpoint
    async def spawn_on(self, hosts: HostMesh) -> "Probe":
        procs = await hosts.spawn_procs(preload=[]).start()
        return await procs.spawn("children", Probe).start()
