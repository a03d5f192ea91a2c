"""Counts what processes hold before and after some work, with the garbage collector off."""

import collections
import contextlib
import gc
import os

import trio
from core_actors import Probe, ThreadProbe

from monarch_trio import ActorError, HostMesh, Port, open_port, send


class Cargo:
    pass


def census():
    objects = gc.get_objects()
    tables = (each for each in objects if type(each) in (dict, set, list, collections.deque))
    cargo = sum(type(each) is Cargo for each in objects)
    return cargo, len(objects), sum(map(len, tables)), len(os.listdir("/proc/self/fd"))


def refuse(cargo):
    raise ValueError


async def ask(other):
    await other.echo.call(Cargo())


async def calls(procs, mesh):
    await mesh.echo.call(Cargo())
    await mesh.echo.choose([Cargo(), bytes(100_000)])
    await mesh.echo.cast(Cargo())
    with contextlib.suppress(ActorError):
        await mesh.run.choose(refuse, Cargo())
    with contextlib.suppress(TypeError):
        await mesh.echo.call(Cargo(), "one too many")
    async with mesh.echo.stream(Cargo()), mesh.slice(gpus=0).echo.stream(Cargo()):
        pass
    with trio.move_on_after(1e-5):
        await mesh.echo.call(Cargo())
    port, receiver = open_port()
    async with receiver:
        await send(mesh.echo, [Cargo()], {}, port)
        await mesh.run.call(Port.send_nowait, port, Cargo())
        for _ in range(2 * len(mesh)):
            await receiver.receive()


async def spawns(procs, mesh):
    async with (
        procs.host_mesh.spawn_procs() as more,
        more.spawn("far", Probe) as far,
        procs.spawn("near", ThreadProbe) as near,
    ):
        await near.run.call(ask, far)
        await mesh.run.call(ask, far)


async def measure(work, cls, rounds):
    """Print, for each process, the cargo left and the growth of everything else."""
    readings = []
    async with (
        HostMesh.local() as hosts,
        hosts.spawn_procs({"gpus": 2}, gc.disable) as procs,
        procs.spawn("probes", cls) as mesh,
    ):
        gc.disable()
        for count in (5, rounds):
            for _ in range(count):
                await work(procs, mesh)
            if work is spawns:  # a mesh has cycles, as Trio's own tasks do
                await mesh.run.call(gc.collect)
                gc.collect()
            await mesh.rank.call()
            readings.append([census(), *(await mesh.run.call(census)).values()])
    for before, after in zip(*readings, strict=True):
        print(after[0], *(new - old for old, new in zip(before[1:], after[1:], strict=True)))
