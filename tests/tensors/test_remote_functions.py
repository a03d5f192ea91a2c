"""Functions that run on the shards."""

import os
import threading

import pytest
import torch
from tensor_stage import lists, staged
from torch import nn

from monarch_trio import Accumulator, ActorError, current_rank
from monarch_trio.tensors import fetch_shard, remote

notes = []


@remote
def moments(x, *, power):
    return {"sum": x.sum(), "powers": [x**power, None]}


@remote(propagate=lambda x: torch.empty(2, dtype=x.dtype))
def extremes(x):
    return torch.tensor([min(x.tolist()), max(x.tolist())])


@remote
def note(text):
    notes.append(text)


@remote
def take_notes():
    return [notes.pop(0) for _ in range(len(notes))]


@remote
def value_of(x):
    return x.item()


@staged
async def test_shapes_come_from_the_function_itself_or_from_propagate(mesh):
    x = torch.arange(3) + mesh.rank("dp")
    result = moments(x, power=2)
    assert result["powers"][0].shape == (3,)
    fetched = await fetch_shard(result, dp=1)
    assert (fetched["sum"], fetched["powers"][1]) == (6, None)
    assert fetched["powers"][0].tolist() == [1, 4, 9]
    assert await lists(extremes.rref(x) * 2) == [[0, 4]] * 3 + [[2, 6]] * 3


@staged
async def test_arguments_are_snapshots_and_may_hold_tensors_anywhere(mesh):
    offset, scales, layer = mesh.rank("tp"), [2], nn.Linear(1, 1)
    nn.init.ones_(layer.weight), nn.init.zeros_(layer.bias)
    with torch.no_grad():
        result = remote(lambda f, scales: f(torch.ones(1)) * scales[0] + offset)(layer, scales)
    scales[0] = 100
    assert await lists(result) == [[2], [3], [4]] * 2


@staged
async def test_a_result_gets_the_strides_that_were_promised(mesh):
    transposed = remote(lambda x: x.T, propagate=lambda x: x)(torch.arange(4).view(2, 2))
    assert (await fetch_shard(transposed.view(-1))).tolist() == [0, 2, 1, 3]


@staged
async def test_results_share_no_memory_with_the_arguments_or_each_other(mesh):
    x = torch.zeros(2)
    results = remote(lambda x: (x, x[:1], *[x + 0] * 2))(x)
    for number, result in enumerate(results, start=1):
        result += number
    fetched = await fetch_shard([x, *results])
    assert [each[0] for each in fetched] == [0, 1, 2, 3, 4]


@staged
async def test_a_function_runs_at_the_precision_of_its_caller(mesh):
    square, x = remote(lambda x: x @ x), torch.ones(2, 2)
    with torch.autocast("cpu", torch.bfloat16):
        low = square(x)
    fetched = await fetch_shard([low, square(x)])
    assert [each.dtype for each in fetched] == [torch.bfloat16, torch.float32]


@staged
async def test_the_rank_is_the_position_in_the_mesh_that_runs_the_function(mesh):
    where = remote(lambda: torch.tensor(current_rank().rank), propagate=lambda: torch.tensor(0))
    torch.ones(1)
    with mesh.slice(tp=2).activate():
        assert await lists(where()) == [0, 1]


@staged
async def test_what_cannot_be_issued_is_refused_at_once(mesh):
    x = torch.ones(2)
    refusals = {
        "reads values.*propagate": lambda: value_of(x[0]),
        "If it cannot run that way": lambda: remote(lambda x: x.view(3))(x),
        r"result\[1\] is of type int": lambda: remote(lambda x: (x, 1))(x),
        "cannot be sent": lambda: moments(x, power=threading.Lock()),
        "gradients do not flow": lambda: extremes(torch.ones(2, requires_grad=True)),
        "plain function": lambda: remote(lists),
    }
    for complaint, refused in refusals.items():
        with pytest.raises((TypeError, RuntimeError), match=complaint):
            refused()


@pytest.mark.parametrize("wrong", [lambda x: x[1:], lambda x: x.long(), lambda x: (x, x)])
@staged
async def test_a_wrong_propagate_function_is_found_out(mesh, wrong):
    with pytest.raises(ActorError, match="correct the propagate function"):
        await fetch_shard(remote(torch.sin, propagate=wrong)(torch.ones(2)))


@staged
async def test_a_function_that_fails_or_is_skipped_poisons_what_it_writes(mesh):
    @remote(propagate=lambda written, read: None)
    def give_up(written, read):
        written += 1
        raise OSError("half way")

    written, read, skipped = torch.ones(1), torch.ones(1), torch.ones(1)
    give_up(written, read)
    remote(torch.Tensor.add_)(skipped, written)
    for poisoned in (written, skipped):
        with pytest.raises(ActorError, match=r"(?s)give_up\(written, read\).*raise OSError"):
            await fetch_shard(poisoned)
    with pytest.raises(ActorError, match="half way"):
        await value_of.call(written)
    assert await fetch_shard(read) == 1


@staged
async def test_the_adverbs_of_an_endpoint(mesh):
    rank = mesh.rank(["dp", "tp"])
    values = await value_of.call(rank)
    assert (values.extent, values.values()) == (mesh.extent, list(range(6)))
    with mesh.slice(dp=1, tp=1).activate():
        assert await value_of.call_one(rank) == 4
    assert await value_of.choose(rank) in range(6)
    async with value_of.stream(rank) as replies:
        assert sorted([value async for value in replies]) == list(range(6))
    assert await Accumulator(value_of, 0, max).accumulate(rank) == 5
    note.broadcast("first")
    await note.cast("second")
    assert (await take_notes.call()).values() == [["first", "second"]] * 6
    assert notes == []
    with pytest.raises(ValueError, match="needs one rank"):
        await value_of.call_one(rank)


@staged
async def test_an_error_goes_to_the_caller_or_else_to_the_mesh(mesh):
    with pytest.raises(ActorError, match=r"^stat\(\) failed on rank") as caught:
        await remote(os.stat).call("")
    assert isinstance(caught.value.exception, FileNotFoundError)
    remote(os.stat).broadcast("")
    with pytest.raises(ActorError, match="FileNotFoundError"):
        await mesh.synchronize()
