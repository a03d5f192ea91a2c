"""monarch_trio as a `Side`."""

from contextlib import asynccontextmanager

import trio

import monarch_trio

Actor = monarch_trio.Actor
endpoint = monarch_trio.endpoint
local_hosts = monarch_trio.HostMesh.local
run = trio.run
sleep = trio.sleep


@asynccontextmanager
async def actors(hosts, cls, count):
    async with hosts.spawn_procs({"gpus": count}) as procs, procs.spawn("bench", cls) as mesh:
        yield mesh


def reply(call):
    return call


async def call_all_at_once(endpoint, arguments):
    results = [None] * len(arguments)

    async def call(index, argument):
        results[index] = await endpoint.call_one(argument)

    async with trio.open_nursery() as nursery:
        for index, argument in enumerate(arguments):
            nursery.start_soon(call, index, argument)
    return results


async def cast_each(endpoint, arguments):
    for argument in arguments:
        await endpoint.cast(argument)
