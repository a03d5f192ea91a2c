"""The real runtime and daemon logic, with tasks for processes."""

import os
import signal
import sys
import threading

import psutil
import pytest
import trio
import trio.testing

from monarch_trio import Actor, HostMesh, MeshFailure, Restart, Settings, current_rank, endpoint
from monarch_trio._inprocess import open_in_process_controller


class Worker(Actor):
    @endpoint
    async def where(self) -> tuple[int, int]:
        return current_rank().rank, os.getpid()

    @endpoint
    async def echo(self, data: bytes) -> bytes:
        return data

    @endpoint
    async def resist(self) -> None:
        with trio.CancelScope(shield=True):
            await trio.sleep_forever()


class Threaded(Actor):
    @endpoint
    def thread(self) -> int:
        return threading.get_ident()

    @endpoint
    def leave(self, status: int) -> None:
        sys.exit(status)


@pytest.mark.parametrize("count", [None, 2])
@pytest.mark.parametrize("virtual", [False, True])
def test_a_mesh_answers_from_this_process_on_either_clock(count, virtual):
    async def main():
        children = set(psutil.Process().children())
        async with (
            open_in_process_controller(Settings()),
            HostMesh.local(count) as hosts,
            hosts.spawn_procs({"gpus": 2}) as procs,
            procs.spawn("workers", Worker) as workers,
        ):
            places = (await workers.where.call()).values()
            assert places == [(rank, os.getpid()) for rank in range(len(procs))]
            data = os.urandom(1 << 20)
            assert (await workers.echo.call(data)).values() == [data] * len(procs)
            assert set(psutil.Process().children()) <= children

    trio.run(main, clock=trio.testing.MockClock(autojump_threshold=0) if virtual else None)


async def test_def_actors_get_real_threads_and_can_exit_their_proc():
    async with (
        open_in_process_controller(Settings()),
        HostMesh.local() as hosts,
        hosts.spawn_procs({"gpus": 2}).supervised(Restart(1)) as procs,
        procs.spawn("threaded", Threaded) as actors,
    ):
        threads = {threading.get_ident(), *(await actors.thread.call()).values()}
        assert len(threads) == 3
        with pytest.raises(MeshFailure) as caught:
            await actors.slice(gpus=1).leave.call_one(3)
        assert caught.value.exit_code == 3
        assert len(await actors.thread.call()) == 2


async def test_no_shield_is_proof_against_the_end_of_a_proc(autojump_clock):
    async def abandon_an_actor():
        async with HostMesh.local() as hosts, hosts.spawn_procs() as procs:
            with trio.move_on_after(1):
                async with procs.spawn("worker", Worker) as worker:
                    await worker.resist.call_one()
            await trio.sleep_forever()

    async with open_in_process_controller(Settings()):
        with pytest.raises(MeshFailure) as caught:
            await abandon_an_actor()
    assert caught.value.signal == signal.SIGTERM
