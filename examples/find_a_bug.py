"""A parameter server that loses an update if its proc dies at the wrong moment, and the fix.

The search needs Hypothesis, which comes with ``pip install "monarch-trio[testing]"``.
"""

import contextlib
import sys

import trio

from monarch_trio import Actor, HostMesh, MeshFailure, Restart, endpoint
from monarch_trio.testing import KillProc, explore

WORKERS, STEPS = 2, 3


class Store(Actor):
    """Stands for storage that outlives the server."""

    def __init__(self) -> None:
        self.entries: dict[str, object] = {}

    @endpoint
    async def put(self, entries: dict[str, object]) -> None:
        self.entries |= entries

    @endpoint
    async def get(self) -> dict[str, object]:
        return self.entries


class Server(Actor):
    """Workers repeat a push that failed, so it remembers which updates it has applied."""

    def __init__(self, store: Store) -> None:
        self.store = store

    async def __setup__(self) -> None:
        saved = await self.store.get.call_one()
        self.weight = saved.get("weight", 0)
        self.applied = saved.get("applied", [])

    @endpoint
    async def push(self, update: str, gradient: int) -> None:
        if update not in self.applied:
            self.applied.append(update)
            self.weight += gradient
            await self.save()

    @endpoint
    async def pull(self) -> int:
        return self.weight

    async def save(self) -> None:
        await self.store.put.call_one({"applied": self.applied})
        await self.store.put.call_one({"weight": self.weight})


class FixedServer(Server):
    async def save(self) -> None:
        await self.store.put.call_one({"applied": self.applied, "weight": self.weight})


async def insist(call, *args):
    while True:
        with contextlib.suppress(MeshFailure):
            return await call(*args)


async def work(server: Server, worker: int) -> None:
    for step in range(STEPS):
        await insist(server.push.call_one, f"worker {worker} step {step}", 1)


async def train(hosts: HostMesh, server_class: type[Server]) -> None:
    async with (
        hosts.slice(hosts=0).spawn_procs(name="store") as storage,
        storage.spawn("store", Store) as store,
        hosts.slice(hosts=1).spawn_procs(name="server").supervised(Restart(5)) as procs,
        procs.spawn("server", server_class, store) as server,
    ):
        async with trio.open_nursery() as nursery:
            for worker in range(WORKERS):
                nursery.start_soon(work, server, worker)
        weight = await insist(server.pull.call_one)
    assert weight == WORKERS * STEPS, f"{WORKERS * STEPS} updates of 1 made a weight of {weight}"


async def buggy(hosts: HostMesh) -> None:
    await train(hosts, Server)


async def fixed(hosts: HostMesh) -> None:
    await train(hosts, FixedServer)


def main() -> None:
    try:
        explore(buggy, kinds=[KillProc])
    except AssertionError as error:
        print(f"Found a bug: {error}", *error.__notes__, sep="\n")
    else:
        sys.exit("The search missed the bug.")
    explore(fixed, kinds=[KillProc])
    print("\nThe fixed server passes the same search.")


if __name__ == "__main__":
    main()
