"""G8: busy is not dead."""

import ctypes
import os
import signal
import time

import pytest
import trio
from core_actors import hold_the_gil
from core_support import descendants, spawned

from monarch_trio import HostMesh, MeshFailure, Settings

LIVENESS = 1


async def test_g8_a_proc_and_a_controller_that_block_for_several_periods_are_not_lost():
    settings = Settings(liveness=LIVENESS, grace=0.1, terminate=0.1, first_cause=0.1)
    async with (
        HostMesh.local(settings=settings) as here,
        HostMesh.local(hosts=1) as linked,
        spawned(here, count=2) as near,
        spawned(linked) as far,
    ):
        debugged = await near.slice(gpus=1).run.call_one(os.getpid)
        async with (
            near.slice(gpus=0).run.stream(hold_the_gil, 3 * LIVENESS) as first,
            far.run.stream(hold_the_gil, 3 * LIVENESS) as second,
        ):
            os.kill(debugged, signal.SIGSTOP)
            hold_the_gil(3 * LIVENESS)
            os.kill(debugged, signal.SIGCONT)
            assert [await anext(first), await anext(second)] == [None, None]
        assert (await near.rank.call()).values() == [0, 1]
        assert await far.echo.call_one(1) == 1


async def test_g8_a_death_is_known_from_the_system_even_if_a_child_keeps_its_descriptors():
    def fork_a_holder():
        if ctypes.PyDLL(None).fork() == 0:  # as C code would, so no hook closes anything
            time.sleep(600)
        return os.getpid()

    async def kill_an_idle_proc():
        async with spawned(hosts) as probe:
            os.kill(await probe.run.call_one(fork_a_holder), signal.SIGKILL)
            await trio.sleep_forever()

    # No deadline is near enough to be what notices.
    patient = Settings(liveness=1e6, grace=1e6, patience=1e6, cleanup=1e6, terminate=1e6)
    async with HostMesh.local(settings=patient) as hosts:
        with pytest.raises(MeshFailure, match="SIGKILL"):
            await kill_an_idle_proc()


async def test_an_idle_mesh_does_not_wake():
    async def any_wakes_in_half_a_second():
        before = [each.num_ctx_switches() for each in processes]
        await trio.sleep(0.5)
        return [each.num_ctx_switches() for each in processes] != before

    others = descendants()
    async with HostMesh.local() as hosts, spawned(hosts, count=2) as mesh:
        await mesh.echo.call(None)
        processes = descendants() - others
        with trio.fail_after(30):
            while await any_wakes_in_half_a_second():
                pass
