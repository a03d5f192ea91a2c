"""Actors and programs that the tests of the simulation share. As a script it prints a trace."""

import contextlib
import random
import sys
import time

import trio

from monarch_trio import Actor, MeshFailure, Restart, context, current_rank, endpoint
from monarch_trio.testing import DropConnection, KillProc, Simulation


class Log(Actor):
    def __init__(self):
        self.entries = []

    @endpoint
    async def add(self, entry):
        self.entries.append(entry)
        return len(self.entries)

    @endpoint
    async def read(self):
        return self.entries

    @endpoint
    async def wait_for_ever(self):
        await trio.Event().wait()


class Writer(Actor):
    @endpoint
    def write_now(self, log):
        context().run(log.add.call, None)

    @endpoint
    def write(self, log, count):
        for number in range(count):
            time.sleep(random.random())
            context().run(log.add.call, (current_rank().rank, number))


@contextlib.asynccontextmanager
async def open_logs(hosts, policy=None):
    launch = hosts.spawn_procs({"gpus": 2})
    async with (
        launch.supervised(policy) if policy else launch as procs,
        procs.spawn("logs", Log) as logs,
    ):
        yield logs


async def count_to(hosts, last):
    async with open_logs(hosts) as logs:
        for number in range(last):
            await logs.add.cast(number)
        return (await logs.read.call()).values()


async def write_from_threads(hosts):
    async with (
        hosts.spawn_procs({"gpus": 2}).supervised(Restart(1)) as procs,
        procs.spawn("logs", Log) as logs,
        procs.spawn("writers", Writer) as writers,
    ):
        with contextlib.suppress(Exception):
            await writers.write.call(logs, 3)
        while True:
            with contextlib.suppress(MeshFailure):
                return (await logs.read.call()).values()


def trace(seed):
    faults = [DropConnection(0, 1, at=150), KillProc(2, at=220)]
    simulation = Simulation(seed=seed, faults=faults)
    result = simulation.run(write_from_threads)
    return f"{simulation.timeline()}\n{simulation.statistics()}\n{result}"


if __name__ == "__main__":
    print(*map(trace, range(int(sys.argv[1]))), sep="\n")
