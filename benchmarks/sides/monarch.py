"""Monarch as a `Side`, each job done in the fastest way that we found in its API.

A lone reply comes sooner from the blocking ``Future.get()`` than from ``await``, so workloads run
here without an event loop. Many replies come soonest through ``asyncio.gather``.
"""

import asyncio
import time
from contextlib import asynccontextmanager

import monarch.actor

Actor = monarch.actor.Actor
endpoint = monarch.actor.endpoint


def run(main, *args):
    # Everything in this module blocks instead of yielding, so one step runs the whole workload.
    for suspension in main(*args).__await__():
        raise RuntimeError(f"the workload awaited {suspension!r}, which needs an event loop")


@asynccontextmanager
async def local_hosts():
    try:
        yield monarch.actor.this_host()
    finally:
        monarch.actor.shutdown_context().get()


@asynccontextmanager
async def actors(hosts, cls, count):
    procs = hosts.spawn_procs({"gpus": count})
    try:
        yield procs.spawn("bench", cls)
    finally:
        procs.stop().get()


async def reply(call):
    return call.get()


async def call_all_at_once(endpoint, arguments):
    async def gather():
        return await asyncio.gather(*[endpoint.call_one(each).as_asyncio() for each in arguments])

    return asyncio.run(gather())


async def cast_each(endpoint, arguments):
    for argument in arguments:
        endpoint.broadcast(argument)


async def sleep(seconds):
    time.sleep(seconds)  # noqa: ASYNC251
