"""Distributed tensors on each side: a block with an active mesh, which gives a way to fetch."""

from contextlib import asynccontextmanager


@asynccontextmanager
async def ours(hosts, count):
    from monarch_trio.tensors import fetch_shard, open_device_mesh

    async with hosts.spawn_procs({"gpus": count}) as procs, open_device_mesh(procs) as mesh:
        with mesh.activate():
            yield fetch_shard


@asynccontextmanager
async def monarch(hosts, count):
    from monarch import fetch_shard

    async def fetch(tensor):
        return fetch_shard(tensor).get()

    procs = hosts.spawn_procs({"gpus": count})
    try:
        with procs.activate():
            yield fetch
    finally:
        procs.stop().get()
