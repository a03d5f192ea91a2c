"""Each side's way from the death of a proc to a reply from its replacement.

Both give a mesh of one actor, and a function that waits for that reply and returns its pid.
"""

import contextlib
import threading


@contextlib.asynccontextmanager
async def ours(hosts, cls):
    from monarch_trio import MeshFailure, Restart

    async def replacement_pid():
        with contextlib.suppress(MeshFailure):  # this call may be in flight at the death
            return await actor.pid.call_one()
        return await actor.pid.call_one()

    async with (
        hosts.spawn_procs({"gpus": 1}) as procs,
        procs.spawn("bench", cls).supervised(Restart(1)) as actor,
    ):
        yield actor, replacement_pid


@contextlib.asynccontextmanager
async def monarch(hosts, cls):
    """Monarch restarts nothing, so its user spawns again as soon as the hook hears of the death."""
    import monarch.actor

    noticed, meshes = threading.Event(), []
    monarch.actor.unhandled_fault_hook = lambda _: noticed.set()

    def spawn():
        meshes.append(hosts.spawn_procs({"gpus": 1}))
        return meshes[-1].spawn("bench", cls)

    async def replacement_pid():
        actor.pid.broadcast()  # a message that bounces may tell it sooner
        noticed.wait()
        return spawn().pid.call_one().get()

    actor = spawn()
    try:
        yield actor, replacement_pid
    finally:
        meshes[-1].stop().get()
