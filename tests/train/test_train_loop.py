"""The loop: what it yields, what its body may do, and how errors and hangs come out."""

import os
import random
import signal
import threading
import time

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
import trio
from shared_hosts import on_hosts
from toy_trainers import Config, Toy, open_toy

from monarch_trio import ActorError, Restart, endpoint
from monarch_trio.train import Checkpoints, StepTimeout, Trainer, open_training, recorded


class Scripted(Trainer):
    """Counts its steps, and has a test's function act before each step's collective."""

    def __init__(self, act=lambda number, rank: None):
        self.act = act
        self.count = 0
        self.optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)

    def step(self, number):
        metrics = self.act(number, dist.get_rank())
        dist.all_reduce(torch.ones(1))
        self.count += 1
        return metrics

    @endpoint
    def counted(self) -> int:
        return self.count

    @endpoint
    def run(self, function):
        return function(self)

    @recorded
    def change(self, function):
        return function(self)


def open_scripted(hosts, *act, ranks=3, **options):
    options = {"progress": False} | options
    return open_training(hosts, Scripted, *act, per_host={"ranks": ranks}, **options)


async def numbers(run, *args, **kwargs):
    return [step.number async for step in run.steps(*args, **kwargs)]


@on_hosts
async def test_the_body_sees_the_trainers_as_of_each_yield(one_host):
    def act(number, rank):
        return {"loss": torch.tensor(number + rank), "tokens": 10} | ({"own": 5} if rank else {})

    async with open_scripted(one_host, act, reduce={"tokens": sum}) as run:
        seen = []
        async for step in run.steps(10, every=4):
            assert (await run.trainers.counted.call()).values() == [step.number] * 3
            assert step.metrics == {"loss": step.number + 1, "tokens": 30, "own": 5}
            assert step.by_rank[0] == {"loss": step.number, "tokens": 10}
            seen.append(run.step)
        assert seen == [4, 8, 10]
        assert await numbers(run, 10) == []
        async for step in run.steps(1000):
            if step.number == 12:
                break
        assert await run.trainers.slice(ranks=2).counted.call_one() == 12
        assert await numbers(run, 20, every=5) == [15, 20]
    with pytest.raises(trio.ClosedResourceError):
        await run.trainers.counted.call()


@on_hosts
async def test_metrics_stream_while_the_trainers_run_ahead(one_host, tmp_path, capfd):
    path = tmp_path / "metrics.jsonl"

    def act(number, rank):
        while number == 5 and path.read_text().count("\n") < 4:
            time.sleep(0.01)
        return {"loss": 1 / number}

    board = tmp_path / "board"
    async with open_scripted(one_host, act, metrics=path, tensorboard=board, progress=True) as run:
        assert await numbers(run, 8, every=100) == [8]
        run.log(accuracy=0.5)
    lines = path.read_text().splitlines()
    assert lines[:2] == ['{"step":1,"loss":1.0}', '{"step":2,"loss":0.5}']
    assert lines[7:] == ['{"step":8,"loss":0.125}', '{"step":8,"accuracy":0.5}']
    assert b"accuracy" in next(board.glob("events.out.tfevents.*")).read_bytes()
    first, last = capfd.readouterr().err.splitlines()
    assert " 4/8 " in first
    assert " 8/8 " in last
    assert last.endswith("loss=0.125, restarts=0]")


class Predicting(Toy):
    @endpoint
    def predict(self):
        with torch.no_grad():
            return self.model(torch.ones(2, 6))


@on_hosts
async def test_careless_calls_leave_the_training_alone(one_host):
    async def weights(evaluating):
        async with open_toy(one_host, Config(), ranks=2, trainer=Predicting) as run:
            async for step in run.steps(4):
                if evaluating and step.number < 4:
                    await run.trainers.slice(ranks=0).evaluate.call_one()
                    await run.trainers.predict.call()
            return (await run.trainers.everything.call()).values()

    assert await weights(True) == await weights(False)


@on_hosts
async def test_a_new_learning_rate_must_be_recorded(one_host):
    def halve(trainer):
        trainer.optimizer.param_groups[0]["lr"] /= 2
        return trainer.optimizer.param_groups[0]["lr"]

    async with open_scripted(one_host) as run:
        assert (await run.trainers.change.call(halve)).values() == [0.05] * 3
        assert await numbers(run, 1) == [1]
        await run.trainers.run.call(halve)
        with pytest.raises(ActorError, match="Mark the method @recorded"):
            await numbers(run, 2)


@on_hosts
async def test_mistakes_in_calls_leave_the_run_usable(one_host):
    async with open_scripted(one_host, ranks=2) as run:
        with pytest.raises(ActorError, match="ZeroDivisionError"):
            await run.trainers.run.call(lambda _: 1 / 0)
        with pytest.raises(TypeError, match=r"Scripted.change\(\): missing"):
            await run.trainers.change.call()
        with pytest.raises(TypeError, match="pickle"):
            await run.trainers.change.call(threading.Lock())
        with pytest.raises(TypeError, match="not a slice"):
            await run.trainers.slice(ranks=0).change.call(print)
        with pytest.raises(AttributeError, match="no endpoint or recorded method 'step'"):
            await run.trainers.step.call(1)
        with pytest.raises(AttributeError, match="no 'cast'"):
            await run.trainers.counted.cast()
        with pytest.raises(ValueError, match="every must be at least 1"):
            run.steps(10, every=0)
        with pytest.raises(TypeError, match="until must be an int"):
            run.steps(1e4)
        assert await numbers(run, 2) == [1, 2]


@on_hosts
async def test_an_error_in_a_step_is_raised_and_not_retried(one_host, tmp_path, caplog):
    def fail_on_one_rank(number, rank):
        if (number, rank) == (3, 1):
            with (tmp_path / "tries").open("a") as tries:
                tries.write("x")
            raise KeyError("no such column")

    checkpoints = Checkpoints(tmp_path, every=2)
    with pytest.raises(ActorError) as caught:
        async with open_scripted(one_host, fail_on_one_rank, checkpoints=checkpoints) as run:
            await numbers(run, 10, every=10)
    assert caught.value.point == {"ranks": 1}
    assert isinstance(caught.value.exception, KeyError)
    assert "in fail_on_one_rank" in caught.value.remote_traceback
    assert (tmp_path / "tries").read_text() == "x"
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-00000002"]
    assert caplog.messages == []


@on_hosts
async def test_a_run_whose_error_was_caught_cannot_go_on(one_host):
    async with open_scripted(one_host, lambda *_: torch.ones(()), ranks=1) as run:
        with pytest.raises(ActorError, match=r"step\(\) must give a mapping"):
            await numbers(run, 2)
        with pytest.raises(trio.BrokenResourceError):
            await numbers(run, 2)


@on_hosts
async def test_an_error_in_one_constructor_is_raised(one_host):
    class Unlucky(Scripted):
        def __init__(self):
            if dist.get_rank() == 1:
                raise FileNotFoundError("data.bin")
            dist.barrier()

    with pytest.raises(ActorError, match=r"data\.bin") as caught:
        async with open_training(one_host, Unlucky, per_host={"ranks": 2}):
            pytest.fail("the block was entered")
    assert caught.value.point == {"ranks": 1}


@on_hosts
async def test_a_cancelled_loop_pauses_all_ranks_at_one_step(one_host, tmp_path):
    path = tmp_path / "metrics.jsonl"
    async with open_scripted(one_host, metrics=path) as run:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: numbers(run, 10**9, every=10**9))
            while not path.stat().st_size:  # noqa: ASYNC110
                await trio.sleep(0.01)
            nursery.cancel_scope.cancel()
        counts = (await run.trainers.counted.call()).values()
        assert counts == [run.step] * 3
        assert path.read_text().count("\n") == run.step > 0


def stay_away(number, rank):
    if number == 2 and rank in (1, 3):
        threading.Event().wait()


def freeze(number, rank):
    if number == 2 and rank in (1, 3):
        os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.parametrize(
    ("act", "words"),
    [(stay_away, "(?s)did not arrive.*in stay_away"), (freeze, "stopped answering")],
)
@on_hosts
async def test_the_step_deadline_names_the_ranks_that_are_behind(one_host, act, words):
    with pytest.raises(StepTimeout, match=words) as caught:
        async with open_scripted(
            one_host, act, ranks=4, step_deadline=2, restart=Restart(0)
        ) as run:
            await numbers(run, 5)
    assert caught.value.step == 2
    assert caught.value.points == [{"ranks": 1}, {"ranks": 3}]


@on_hosts
async def test_a_hang_is_a_fault_and_a_long_pause_is_not(one_host, tmp_path):
    def hang_once(number, rank):
        if (number, rank) == (2, 0) and not (tmp_path / "hung").exists():
            (tmp_path / "hung").touch()
            threading.Event().wait()

    async with open_scripted(one_host, hang_once, ranks=2, step_deadline=2) as run:
        assert await numbers(run, 3) == [1, 2, 3]
        await run.trainers.run.call(lambda _: time.sleep(2.3))
        assert await numbers(run, 4) == [4]
        assert run.restarts == 1


@on_hosts
async def test_two_runs_start_at_the_same_moment_and_all_ranks_draw_other_numbers(one_host):
    draws = []

    def draw(number, rank):
        return {"torch": torch.rand(()), "numpy": np.random.rand(), "python": random.random()}

    async def train():
        async with open_scripted(one_host, draw, ranks=2) as run:
            step = await anext(run.steps(1))
            draws.extend(value for metrics in step.by_rank for value in metrics.values())

    async with trio.open_nursery() as nursery:
        nursery.start_soon(train)
        nursery.start_soon(train)
    assert len(set(draws)) == 2 * 2 * 3


@on_hosts
async def test_eight_ranks_share_the_cores_out(one_host):
    async with open_scripted(one_host, ranks=8) as run:
        threads = await run.trainers.run.call(lambda _: torch.get_num_threads())
    assert threads.values() == [max(1, len(os.sched_getaffinity(0)) // 8)] * 8


@on_hosts
async def test_the_workers_of_a_loader_die_with_their_proc(one_host, caplog):
    async with open_toy(one_host, Config(workers=3), ranks=1) as run:
        await numbers(run, 1)
        proc = psutil.Process(await run.trainers.pid.call_one())
        workers = proc.children()
        assert len(workers) == 3
        proc.kill()
        await numbers(run, 2)
        assert not any(worker.is_running() for worker in workers)
        workers = psutil.Process(await run.trainers.pid.call_one()).children()
    assert not any(worker.is_running() for worker in workers)
    assert len(caplog.messages) == 1  # the restart, and nothing of a slow exit


class Stepless(Trainer):
    pass


class Waiting(Scripted):
    @endpoint
    async def fetch(self): ...


class Clashing(Scripted):
    def run_steps(self): ...


@pytest.mark.parametrize(
    ("trainer", "options", "complaint"),
    [
        (dict, {}, "expected a subclass of Trainer"),
        (Stepless, {}, r"Stepless has no step\(\)"),
        (Waiting, {}, r"Waiting.fetch\(\) is async"),
        (Clashing, {}, "rename it"),
        (Scripted, {"checkpoints": "runs/lm"}, "expected Checkpoints"),
        (Scripted, {"restart": 3}, "expected Restart"),
        (Scripted, {"step_deadline": 0}, "step_deadline must be above 0"),
        (Scripted, {"seed": 0.5}, "seed must be an int"),
        (Scripted, {"reduce": {"tokens": "sum"}}, "must be a function"),
        (Scripted, {"device_type": "gpu"}, "device_type must be"),
    ],
)
@on_hosts
async def test_bad_arguments_are_refused(one_host, trainer, options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        async with open_training(one_host, trainer, **options):
            pytest.fail("the block was entered")
