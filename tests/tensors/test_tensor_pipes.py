"""Child processes that feed the ranks."""

import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
import trio
from tensor_stage import lists, staged
from torch.utils.data import DataLoader

from monarch_trio import ActorError
from monarch_trio.tensors import create_pipe, fetch_shard, no_mesh, remote


def count_from(pipe, start, *, stop):
    for number in range(start, stop):
        print("noise\n" * 3, end="")
        place = torch.tensor([pipe.ranks["dp"], pipe.sizes["dp"]])
        pipe.send({"place": place, "number": number, "grid": torch.full((2, 3), number).T})


@staged
async def test_messages_arrive_as_distributed_tensors_until_the_end(mesh):
    with mesh.slice(tp=1).activate():
        async with create_pipe(count_from, 3, stop=6, max_messages=1) as pipe:
            batches = [batch async for batch in pipe]
            with pytest.raises(trio.EndOfChannel):
                await pipe.recv()
            with pytest.raises(trio.BrokenResourceError, match="has returned"):
                await pipe.send(1)
    assert [batch["number"] for batch in batches] == [3, 4, 5]
    assert await lists(batches[0]["place"]) == [[0, 2], [1, 2]]
    assert await lists(batches[2]["grid"].T.view(-1)) == [[5] * 6] * 2


def echo(pipe):
    while True:
        tensor, scale = pipe.recv()
        pipe.send(tensor * scale)


@staged
async def test_a_child_gets_its_shard_and_a_cancelled_receive_loses_nothing(mesh):
    with (pair := mesh.slice(tp=1)).activate():
        async with create_pipe(echo) as pipe:
            x = pair.rank("dp") + 1
            for scale in range(5):
                with trio.move_on_after(0.001):
                    pytest.fail(f"nothing was sent, yet {await pipe.recv()} came")
                await pipe.send((x, scale))
                x += 1
                assert await lists(await pipe.recv()) == [scale * (scale + n) for n in (1, 2)]
            with pytest.raises(TypeError, match="but the tensors are on"):
                await pipe.send(mesh.rank("dp"))


def record(pipe, path):
    while True:
        value = pipe.recv()
        with path.open("a") as file:
            print(value.item(), file=file)


@staged
async def test_the_end_of_the_block_waits_for_what_was_sent(mesh, tmp_path):
    with mesh.slice(dp=0, tp=0).activate():
        async with create_pipe(record, tmp_path / "log", max_messages=2) as pipe:
            for number in range(6):
                await pipe.send(torch.tensor(number))
    assert (tmp_path / "log").read_text().split() == list("012345")


def report_progress(pipe, path):
    for number in itertools.count():
        with path.open("ab") as file:
            file.write(b".")
        pipe.send((torch.tensor(number), os.getpid()))


async def wait_for_size(path, size):
    while not path.exists() or path.stat().st_size < size:  # noqa: ASYNC110
        await trio.sleep(0.01)


@staged
async def test_read_ahead_is_bounded_and_the_child_dies_with_the_block(mesh, tmp_path):
    attempts = tmp_path / "attempts"
    with mesh.slice(dp=0, tp=0).activate():
        async with create_pipe(report_progress, attempts, max_messages=3) as pipe:
            await wait_for_size(attempts, 3 + 1)
            _, child = await pipe.recv()
            await wait_for_size(attempts, 1 + 3 + 1)
            assert child not in (os.getpid(), await remote(os.getpid).call_one())
    assert attempts.stat().st_size == 1 + 3 + 1
    assert not psutil.pid_exists(child)


def hang(pipe):
    pipe.send(os.getpid())
    time.sleep(1000)


@pytest.mark.parametrize("cancel", [False, True])
@staged
async def test_a_child_that_ignores_its_pipe_dies_too(mesh, cancel):
    with mesh.slice(dp=0, tp=0).activate(), trio.CancelScope() as scope:
        async with create_pipe(hang) as pipe:
            child = await pipe.recv()
            if cancel:
                scope.cancel()
    assert not psutil.pid_exists(child)


def break_on_rank_1(pipe, how):
    pipe.send(torch.ones(1))
    if pipe.ranks["dp"]:
        how()
    pipe.recv()


@pytest.mark.parametrize(
    ("how", "complaint"),
    [
        (lambda: 1 / 0, r"(?s)ZeroDivisionError.*in break_on_rank_1"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
    ],
)
@staged
async def test_a_failure_comes_after_the_earlier_messages(mesh, how, complaint):
    with mesh.slice(tp=1).activate():
        async with create_pipe(break_on_rank_1, how) as pipe:
            assert await fetch_shard(await pipe.recv(), dp=1) == 1
            with pytest.raises(ActorError, match=complaint) as caught:
                await pipe.recv()
    assert caught.value.point == {"dp": 1}


@staged
async def test_poison_reaches_the_child_and_its_error_the_end_of_the_block(mesh, tmp_path):
    complaint = r"(?s)pipe record\(\) failed.*ZeroDivisionError"
    with mesh.slice(dp=0, tp=0).activate(), pytest.raises(ActorError, match=complaint):
        async with create_pipe(record, tmp_path / "log") as pipe:
            await pipe.send(torch.tensor(1) // 0)


def load_in_the_background(pipe):
    grid = torch.arange(4).view(2, 2)
    rows = DataLoader([grid.T.contiguous().T if pipe.ranks["dp"] else grid], None, num_workers=1)
    with ThreadPoolExecutor(1) as pool:
        for row in rows:
            pool.submit(pipe.send, (row, np.ones(2))).result()


@staged
async def test_a_child_may_have_workers_and_threads_and_its_own_strides(mesh):
    with mesh.slice(tp=1).activate():
        async with create_pipe(load_in_the_background) as pipe:
            [(grid, array)] = [message async for message in pipe]
    assert (await lists(grid.view(-1)), array.tolist()) == ([[0, 1, 2, 3]] * 2, [1, 1])


@pytest.mark.parametrize(
    ("function", "complaint"),
    [
        (lambda pipe: pipe.send(torch.ones(pipe.ranks["dp"])), r"shape=\(0,\).*shape=\(1,\)"),
        (lambda pipe: pipe.send(pipe.ranks["dp"]), "gave 0 and rank dp=1/2 gave 1"),
        (lambda pipe: pipe.ranks["dp"] and pipe.send(1), "after 0 messages on rank dp=0/2"),
    ],
)
@staged
async def test_ranks_that_disagree_are_named(mesh, function, complaint):
    with mesh.slice(tp=1).activate():
        async with create_pipe(function) as pipe:
            with pytest.raises(ValueError, match=complaint):
                await pipe.recv()


@staged
async def test_a_pipe_that_cannot_work_is_refused(mesh):
    with pytest.raises(ValueError, match="at least 1"):
        await create_pipe(echo, max_messages=0).__aenter__()
    with pytest.raises(TypeError, match=r"pipe\.send"):
        await create_pipe(echo, torch.ones(1)).__aenter__()
    with pytest.raises(TypeError, match="plain function that sends"):
        await create_pipe(lambda pipe: (yield)).__aenter__()
    with no_mesh.activate(), pytest.raises(RuntimeError, match="needs a mesh"):
        await create_pipe(echo).__aenter__()
