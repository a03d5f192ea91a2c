"""The context of an actor, and the meshes that it owns or is handed."""

import os
import socket

import pytest
import trio
from core_actors import Mortal, Probe
from core_support import drain, on_both_engines, procs_on, spawned
from shared_hosts import on_hosts

from monarch_trio import (
    ActorError,
    HostMesh,
    context,
    current_actor_name,
    current_rank,
    current_size,
    open_port,
    this_host,
    this_proc,
)

NEED_A_CONTEXT = [
    context,
    current_rank,
    current_size,
    current_actor_name,
    this_host,
    this_proc,
    open_port,
]


async def test_there_is_a_context_only_inside_a_block():
    def check_that_there_is_none():
        for function in NEED_A_CONTEXT:
            with pytest.raises(RuntimeError, match="only inside an actor or an `async with"):
                function()

    check_that_there_is_none()
    async with HostMesh.local() as hosts:
        assert (current_rank(), current_size(), current_actor_name()) == ({}, {}, "controller")
        assert this_host() == hosts == this_proc().host_mesh
        assert hosts.name == socket.gethostname()
        with pytest.raises(RuntimeError, match="only inside a running actor"):
            _ = context().nursery
    check_that_there_is_none()


@on_both_engines
@on_hosts
async def test_a_message_has_its_rank_in_the_slice_and_the_actor_its_rank_at_spawn(one_host, cls):
    def look():
        here = context()
        return here.message_rank, current_size(), here.actor_instance.rank, current_actor_name()

    class Early(cls):
        def __init__(self):
            self.notes = look()

    async with (
        procs_on(one_host, 4) as procs,
        procs.slice(gpus=slice(1, 4)).spawn("three", Early) as mesh,
    ):
        last = mesh.rename(gpus="tp").slice(tp=slice(2, 3))
        assert await last.recall.call_one() == ({"gpus": 2}, {"gpus": 3}, {"gpus": 2}, "three")
        assert await last.run.call_one(look) == ({"tp": 0}, {"tp": 1}, {"gpus": 2}, "three")


@on_hosts
async def test_a_background_task_outlives_its_message_and_is_outside_it(one_host):
    async def report(port):
        async with port:
            await port.send(("background", current_rank()))

    async def start(port):
        async def child():
            await port.send(("child", current_rank()))

        async with trio.open_nursery() as nursery:
            nursery.start_soon(child)
        context().nursery.start_soon(report, port)

    async with spawned(one_host, count=2) as mesh:
        port, receiver = open_port()
        await mesh.slice(gpus=1).run.call(start, port)
        assert await drain(receiver) == [("child", {}), ("background", {"gpus": 1})]


@on_both_engines
@on_hosts
async def test_this_proc_spawns_in_the_controller_and_in_a_proc(one_host, cls):
    async def pid_of_a_neighbour():
        async with this_proc().spawn("neighbour", cls) as neighbour:
            return await neighbour.run.call_one(os.getpid)

    async with this_proc().spawn("local", cls) as local, spawned(one_host, count=2) as far:
        assert await local.run.call_one(os.getpid) == os.getpid()
        assert (await far.run.call(local.run.call_one, os.getpid)).values() == [os.getpid()] * 2
        assert await far.run.call(pid_of_a_neighbour) == await far.run.call(os.getpid)


@on_hosts
async def test_an_actors_getattr_is_not_asked_for_hooks(one_host):
    class Proxy(Probe):
        def __getattr__(self, name):
            return {"known": 1}[name]

    async with spawned(one_host, Proxy) as proxy:
        assert await proxy.act.call_one(getattr, "known") == 1


async def test_meshes_travel_and_can_call_and_spawn_but_not_stop(hosts):
    async def use(hosts, procs, peer, echo):
        async with (
            hosts.spawn_procs({"n": 2}) as new,
            new.spawn("on new procs", Probe) as first,
            procs.spawn("on old procs", Probe) as second,
        ):
            sizes = [len(await each.rank.call()) for each in (first, second, peer)]
        return sizes, await echo.choose("endpoint"), (hosts, procs, peer)

    async with procs_on(hosts, 3) as procs, procs.spawn("probes", Probe) as mesh:
        user, sent = mesh.slice(gpus=0), (hosts, procs, mesh.slice(gpus=slice(1, 3)))
        result = await user.run.call_one(use, *sent, sent[2].echo)
        assert result == ([2, 3, 2], "endpoint", sent)
        for each in (*result[2], user, procs.slice()):
            with pytest.raises(RuntimeError, match="only the owner"):
                await each.stop()
            with pytest.raises(RuntimeError, match="only the owner"):
                each.cancel()
        with pytest.raises(ActorError, match="only the owner"):
            await user.run.call(lambda procs: procs.stop(), procs)


async def test_an_actor_owns_what_it_starts_without_a_nursery(hosts):
    async def start_child(port):
        procs = await this_host().spawn_procs().start()
        return await procs.spawn("child", Mortal, port).start()

    port, receiver = open_port()
    async with spawned(hosts) as parent:
        child = await parent.run.call_one(start_child, port)
        await child.note.cast("reached")
    assert await drain(receiver) == [("child", None, ["reached"])]


async def test_a_nursery_waits_for_its_mesh_as_for_any_task(hosts):
    port, receiver = open_port()
    async with trio.open_nursery() as nursery:
        procs = await procs_on(hosts).start(nursery)
        mesh = await procs.spawn("owned", Mortal, port).start(nursery)
        await mesh.note.cast(1)
        assert len(nursery.child_tasks) == 2
        await procs.stop()
    assert await drain(receiver) == [("owned", None, [1])]
