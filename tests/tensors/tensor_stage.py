"""One device mesh for all the tests of a file, since starting one takes longer than a test."""

import concurrent.futures
import contextlib
import functools
import inspect
import queue

import torch
import trio

from monarch_trio import HostMesh, Settings
from monarch_trio.tensors import fetch_shard, no_mesh, open_device_mesh

SIZES = {"dp": 2, "tp": 3}


class Stage:
    """Runs async functions on a Trio loop in another thread, which outlives each test."""

    def __init__(self):
        self._jobs = queue.SimpleQueue()

    async def serve(self):
        async with (
            HostMesh.local(settings=Settings(grace=1)) as self.hosts,
            self.hosts.spawn_procs(SIZES) as procs,
            open_device_mesh(procs, device_type="cpu") as self.mesh,
        ):
            while job := await trio.to_thread.run_sync(self._jobs.get, abandon_on_cancel=True):
                await self._perform(*job)

    async def _perform(self, function, outcome):
        try:
            with trio.fail_after(60):
                try:
                    result = await function()
                finally:
                    await self.mesh.synchronize()
        except trio.Cancelled:
            raise
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(result)

    def run(self, function, /, *args, **kwargs):
        """Call `function` with the mesh active. An error that it leaves on the ranks is raised."""

        async def job():
            with self.mesh.activate():
                return await function(self.mesh, *args, **kwargs)

        outcome = concurrent.futures.Future()
        self._jobs.put((job, outcome))
        done, _ = concurrent.futures.wait([outcome, self.serving], return_when="FIRST_COMPLETED")
        return (outcome if outcome in done else self.serving).result()

    def close(self):
        self._jobs.put(None)
        self.serving.result()


@contextlib.contextmanager
def open_stage():
    stage = Stage()
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        stage.serving = pool.submit(trio.run, stage.serve)
        with contextlib.closing(stage):
            yield stage


def staged(test):
    """Run an async test on the stage. Its first parameter is the active mesh."""

    def run(stage, **kwargs):
        stage.run(test, **kwargs)

    mesh, *others = inspect.signature(test).parameters.values()
    functools.update_wrapper(run, test)
    del run.__wrapped__
    run.__signature__ = inspect.Signature([mesh.replace(name="stage"), *others])
    return run


def points(mesh):
    return [mesh.extent.point(rank) for rank in range(len(mesh))]


async def every_shard(value, mesh=None):
    return [await fetch_shard(value, **point) for point in points(mesh or value.mesh)]


async def lists(tensor):
    return [shard.tolist() for shard in await every_shard(tensor)]


def fail_where(condition):
    """Ones, except that the op fails on the ranks where `condition` is 1."""
    return torch.ones(1).index_select(0, condition.long().view(1))


def assert_same(actual, expected):
    with no_mesh.activate():
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
