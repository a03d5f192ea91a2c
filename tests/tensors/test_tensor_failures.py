"""Errors on the ranks, the end of the block, and memory."""

import contextlib
import gc
import itertools
import os
import signal
import sys
import time
import weakref

import psutil
import pytest
import torch
import torch.distributed as dist
import trio
from tensor_stage import fail_where, lists, staged

from monarch_trio import ActorError, MeshFailure, current_rank
from monarch_trio.tensors import _outbox, fetch_shard, no_mesh, open_device_mesh, remote


async def failed_ranks(tensor):
    failed = []
    for rank in range(len(tensor.mesh)):
        try:
            await fetch_shard(tensor, **tensor.mesh.extent.point(rank))
        except ActorError:
            failed.append(rank)
    return failed


@staged
async def test_a_fetch_names_the_rank_the_traceback_and_the_line(mesh):
    x = torch.ones(2)[mesh.rank("tp").view(1)]
    line = sys._getframe().f_lineno - 1
    with pytest.raises(ActorError) as caught:
        await fetch_shard(x.sin() + 1, dp=1, tp=2)
    error = caught.value
    assert error.point == {"dp": 1, "tp": 2}
    assert isinstance(error.exception, IndexError)
    assert "out of bounds" in error.remote_traceback
    assert f"aten.index.Tensor, issued at {__file__}:{line} (`x = torch.ones(2)[" in str(error)


@staged
async def test_a_failure_poisons_only_what_depends_on_it(mesh):
    unrelated = torch.ones(1)
    bad = fail_where(mesh.rank(["dp", "tp"]) == 4)
    assert await failed_ranks((bad + unrelated).split(1)[0]) == [4]
    assert await lists(unrelated + 1) == [[2]] * 6


@staged
async def test_a_failed_write_poisons_every_view_of_its_target(mesh):
    base = torch.zeros(2, 1)
    earlier, copy = base[1], base.clone()
    base[0].add_(fail_where(mesh.rank("dp")))
    for alias in (base, earlier, base.T):
        assert await failed_ranks(alias) == [3, 4, 5]
    assert await failed_ranks(copy) == []


MOVES = {
    "reduce": (lambda x: x.reduce("tp"), [3, 4, 5]),
    "reduce in place": (lambda x: x.reduce_("dp"), [1, 4]),
    "gather": (lambda x: x.reduce(["dp", "tp"], "stack"), [0, 1, 2, 3, 4, 5]),
    "scatter": (lambda x: x.expand(2).reduce("dp", scatter=True), [1, 4]),
    "send": (lambda x: x.slice_mesh(dp=1).to_mesh(x.mesh.slice(dp=0)), [1]),
    "broadcast": (lambda x: x.slice_mesh(tp=1).to_mesh(x.mesh), [3, 4, 5]),
    "broadcast of a good shard": (lambda x: x.slice_mesh(tp=0).to_mesh(x.mesh), []),
}


@pytest.mark.parametrize("name", MOVES)
@staged
async def test_a_collective_spreads_the_poison_and_does_not_hang(mesh, name):
    move, expected = MOVES[name]
    bad = fail_where(mesh.rank(["dp", "tp"]) == 4)
    with pytest.raises(ActorError):
        await mesh.synchronize()
    assert await failed_ranks(move(bad)) == expected
    assert await failed_ranks(move(torch.ones(1))) == []


@staged
async def test_poison_from_another_rank_names_that_rank(mesh):
    total = fail_where(mesh.rank("tp") == 2).reduce("tp")
    with pytest.raises(ActorError, match="index_select") as caught:
        await fetch_shard(total, dp=0, tp=0)
    assert caught.value.point == {"dp": 0, "tp": 2}


@staged
async def test_errors_that_nobody_fetched_are_raised_once_for_each_line(mesh):
    for _ in range(3):
        fail_where(mesh.rank("dp"))
    torch.ones(1, dtype=torch.int64) // 0
    with pytest.RaisesGroup(
        pytest.RaisesExc(ActorError, match="index_select"),
        pytest.RaisesExc(ActorError, match="ZeroDivisionError"),
    ):
        await mesh.synchronize()
    await mesh.synchronize()


@contextlib.asynccontextmanager
async def own_mesh(procs):
    async with open_device_mesh(procs, device_type="cpu") as mesh:
        with mesh.activate():
            yield mesh


@pytest.fixture
def on_own_procs(stage):
    async def run(_, test):
        with no_mesh.activate():
            async with stage.hosts.spawn_procs({"gpus": 2}) as procs:
                await test(procs)

    return lambda test: stage.run(run, test)


def test_the_end_of_the_block_raises_what_nobody_fetched(on_own_procs):
    @on_own_procs
    async def _(procs):
        with pytest.raises(ActorError, match="rank gpus=1/2"):
            async with own_mesh(procs) as mesh:
                kept = fail_where(mesh.rank("gpus"))
        with pytest.raises(trio.ClosedResourceError, match="closed"):
            kept + 1
        with pytest.raises(trio.ClosedResourceError, match="closed"):
            await fetch_shard(kept)
        async with own_mesh(procs) as mesh:
            assert await lists(torch.ones(()).reduce("gpus")) == [2, 2]


def test_an_exception_leaves_the_block_as_it_is_and_other_errors_are_logged(on_own_procs, caplog):
    async def raise_after_a_failure(procs):
        async with own_mesh(procs) as mesh:
            fail_where(mesh.rank("gpus"))
            raise KeyError("mine")

    @on_own_procs
    async def _(procs):
        with pytest.raises(KeyError, match="mine"):
            await raise_after_a_failure(procs)

    assert "index_select" in caplog.text


@pytest.mark.parametrize("slow_rank", [0, 1])
def test_cancelling_amid_collectives_leaves_the_procs_usable(on_own_procs, slow_rank):
    @on_own_procs
    async def _(procs):
        with trio.CancelScope() as scope:
            async with own_mesh(procs):
                x = torch.ones(())
                remote(lambda: time.sleep(0.2 * (current_rank().rank == slow_rank))).broadcast()
                for _ in range(2000):
                    x.reduce_("gpus", "max")
                await trio.lowlevel.checkpoint()
                scope.cancel()
        async with own_mesh(procs):
            assert await lists(torch.ones(()).reduce("gpus")) == [2, 2]


def test_cancelling_at_any_step_of_the_opening_leaves_the_procs_usable(on_own_procs):
    class Saboteur(trio.abc.Instrument):
        def __init__(self, scope, steps):
            self.scope, self.steps, self.task = scope, steps, trio.lowlevel.current_task()

        def before_task_step(self, task):
            self.steps -= task is self.task
            if not self.steps:
                self.scope.cancel()

    @on_own_procs
    async def _(procs):
        for steps in itertools.count(1):
            with trio.CancelScope() as scope:
                trio.lowlevel.add_instrument(saboteur := Saboteur(scope, steps))
                async with own_mesh(procs):
                    saboteur.steps = -1
                    assert await lists(torch.ones(()).reduce("gpus")) == [2, 2]
            trio.lowlevel.remove_instrument(saboteur)
            if not scope.cancel_called:
                break
        assert steps > 3


def test_a_death_amid_collectives_is_reported_as_that_death(on_own_procs):
    async def kill_a_rank(procs):
        async with own_mesh(procs) as mesh:
            x = torch.ones(1).reduce("gpus")
            with mesh.slice(gpus=1).activate():
                remote(lambda: os.kill(os.getpid(), signal.SIGKILL)).broadcast()
            await fetch_shard(x.reduce("gpus"))

    with pytest.raises(MeshFailure, match=r"gpus=1/2.*SIGKILL"):
        on_own_procs(kill_a_rank)


def test_a_collective_that_breaks_half_way_fails_the_mesh_and_spares_the_procs(on_own_procs):
    def sabotage():
        real = dist.all_reduce

        def all_reduce(*args):
            dist.all_reduce = real
            raise OSError("cable cut")

        dist.all_reduce = all_reduce

    async def reduce_badly(procs):
        async with own_mesh(procs):
            remote(sabotage).broadcast()
            await fetch_shard(torch.ones(1).reduce("gpus"))

    @on_own_procs
    async def _(procs):
        with pytest.raises(MeshFailure, match="half way: cable cut"):
            await reduce_badly(procs)
        async with own_mesh(procs):
            assert await lists(torch.ones(()).reduce("gpus")) == [2, 2]


watched = weakref.WeakSet()


@remote(propagate=lambda x: None)
def watch(x):
    watched.add(x.untyped_storage())


@remote
def count_watched():
    return len(watched)


@staged
async def test_a_shard_is_freed_with_its_last_view(mesh):
    x = torch.ones(4)
    watch(x)
    view = x[1:].detach()
    del x
    assert (await count_watched.call()).values() == [1] * 6
    del view
    assert (await count_watched.call()).values() == [0] * 6


def footprint():
    gc.collect()
    return sys.getallocatedblocks(), psutil.Process().memory_info().rss


@staged
async def test_memory_stays_flat_over_10_000_steps(mesh):
    rank = mesh.slice(dp=0, tp=0)
    with rank.activate():
        weight = torch.zeros(1024, requires_grad=True)
        optimizer = torch.optim.SGD([weight])

        async def train(steps):
            for step in range(steps):
                optimizer.zero_grad()
                (weight * (step + 0.5)).sum().backward()
                optimizer.step()
                if step % 100 == 99:
                    await fetch_shard(weight)
            return await remote(footprint).call_one(), footprint()

        before, after = await train(500), await train(10_000)
    for (blocks, resident), (later_blocks, later_resident) in zip(before, after, strict=True):
        assert later_blocks - blocks < 2000
        assert later_resident - resident < 8 << 20


@staged
async def test_a_line_that_fails_at_every_step_takes_bounded_memory(mesh):
    async def fail(times):
        for _ in range(times):
            torch.ones(1, dtype=torch.int64) // 0
        return (await remote(footprint).call_one())[0]

    with mesh.slice(dp=0, tp=0).activate():
        before, after = await fail(200), await fail(1000)
    assert after - before < 2000
    with pytest.raises(ActorError, match="ZeroDivisionError"):
        await mesh.synchronize()


@staged
async def test_issuing_runs_ahead_of_a_busy_rank_up_to_a_limit(mesh, tmp_path, monkeypatch):
    monkeypatch.setattr(_outbox, "BACKLOG", 10)
    os.mkfifo(gate := tmp_path / "gate")
    add = remote(lambda total, ballast: total.add_(1))
    with mesh.slice(dp=0, tp=0).activate():
        remote(gate.read_bytes).broadcast()
        total, issued = torch.zeros(1), 0
    with contextlib.suppress(trio.WouldBlock):
        while issued < 100:
            add.broadcast(total, bytes(2**20))
            issued += 1
            await trio.lowlevel.checkpoint()
    await trio.Path(gate).write_bytes(b"")
    assert 10 < issued < 100
    assert await fetch_shard(total) == issued
