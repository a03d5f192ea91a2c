"""Reductions, transfers between meshes, and fetches."""

import dataclasses

import pytest
import torch
from tensor_stage import assert_same, every_shard, lists, staged

from monarch_trio.tensors import fetch_shard, no_mesh


@pytest.mark.parametrize(
    ("reduction", "expected"),
    [("sum", 6), ("avg", 2), ("product", 6), ("min", 1), ("max", 3), ("stack", [1, 2, 3])],
)
@staged
async def test_every_rank_gets_the_reduction_and_keeps_its_shard(mesh, reduction, expected):
    x = mesh.rank("tp") + 1.0
    assert await lists(x.reduce("tp", reduction)) == [expected] * 6
    assert await lists(x) == [1, 2, 3] * 2


@staged
async def test_scattering_gives_each_rank_its_row(mesh):
    x = torch.arange(3.0) + 10 * mesh.rank("tp")
    assert await lists(x.reduce("tp", "avg", scatter=True)) == [10, 11, 12] * 2
    swapped = [[0, 10, 20], [1, 11, 21], [2, 12, 22]]
    assert await lists(x.reduce("tp", "stack", scatter=True)) == swapped * 2


@staged
async def test_a_reversed_slice_keeps_its_own_order(mesh):
    backwards = mesh.slice(dp=1, tp=slice(None, None, -1))
    with backwards.activate():
        x = torch.arange(3) + 10 * backwards.rank("tp")
    assert await lists(x[0].reduce("tp", "stack")) == [[0, 10, 20]] * 3
    assert await lists(x.reduce("tp", scatter=True)) == [30, 33, 36]
    assert await lists(mesh.rank("tp").slice_mesh(dp=1).to_mesh(backwards)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("dtype", "reduction", "expected"),
    [
        (torch.bfloat16, "avg", 0.5),
        (torch.complex64, "sum", 1),
        (torch.bool, "min", False),
        (torch.int16, "stack", [0, 1]),
        (torch.float8_e4m3fn, "stack", [0, 1]),
    ],
)
@staged
async def test_unusual_dtypes_can_be_reduced(mesh, dtype, reduction, expected):
    result = await fetch_shard(mesh.rank("dp").to(dtype).reduce("dp", reduction))
    assert (result.dtype, result.tolist()) == (dtype, expected)


@staged
async def test_what_cannot_be_moved_is_refused_at_once(mesh):
    x = torch.ones(4, dtype=torch.int64)
    refusals = {
        "no dimension 'gpus'": lambda: x.reduce("gpus"),
        "twice": lambda: x.reduce(["dp", "dp"]),
        "unknown reduction 'mean'": lambda: x.reduce("dp", "mean"),
        "cannot take the avg of torch.int64": lambda: x.reduce("dp", "avg"),
        "must have the size 2": lambda: x.reduce("dp", scatter=True),
        "cannot stack in place": lambda: x.reduce_("dp", "stack"),
        "expanded": lambda: x.expand(2, 4).reduce_("dp"),
        "detach": lambda: torch.ones(2, requires_grad=True).reduce("dp"),
        r"slice_mesh\(dp=0\)": lambda: x.to_mesh(mesh.slice(dp=0)),
        "sizes of 'tp' differ": lambda: x.to_mesh(mesh.slice(tp=slice(2))),
        "must be a DeviceMesh": lambda: x.to_mesh(mesh.procs),
    }
    for complaint, refused in refusals.items():
        with pytest.raises((TypeError, ValueError, RuntimeError), match=complaint):
            refused()


@staged
async def test_autograd_notices_a_reduction_in_place(mesh):
    weight, x = torch.ones(2, requires_grad=True), torch.ones(2)
    loss = (weight * x).sum()
    x.reduce_("dp")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@staged
async def test_to_mesh_matches_dimensions_by_name(mesh):
    rank = mesh.rank(["dp", "tp"])
    assert await lists(rank.slice_mesh(dp=0).to_mesh(mesh.slice(dp=1))) == [0, 1, 2]
    assert await lists(rank.slice_mesh(tp=2).to_mesh(mesh)) == [2, 2, 2, 5, 5, 5]
    assert await lists(rank.slice_mesh(dp=1, tp=1).to_mesh(mesh)) == [4] * 6
    transposed = mesh.flatten("all").split(all=("tp", "dp"), dp=2)
    assert await lists(rank.to_mesh(transposed)) == [0, 3, 1, 4, 2, 5]
    shifted = rank.slice_mesh(tp=slice(2)).to_mesh(mesh.slice(tp=slice(1, 3)))
    assert await lists(shifted) == [0, 1, 3, 4]


@staged
async def test_to_mesh_copies_even_where_a_shard_stays(mesh):
    x = torch.zeros(2)
    copy = x.to_mesh(mesh)
    x += 1
    assert await lists(copy) == [[0, 0]] * 6


@dataclasses.dataclass
class Report:
    loss: torch.Tensor
    name: str


@staged
async def test_fetch_shard_takes_nested_containers(mesh):
    rank = mesh.rank(["dp", "tp"])
    value = {"a": [rank, (None, Report(rank + 1, "r"))], "b": rank}
    fetched = await fetch_shard(value, dp=1, tp=-1)
    assert fetched == {"a": [5, (None, Report(6, "r"))], "b": 5}
    assert type(fetched["b"]) is torch.Tensor
    assert fetched["a"][0] is fetched["b"]
    assert await fetch_shard(rank, dp=1) == 3
    assert await fetch_shard([1, "two"]) == [1, "two"]


@staged
async def test_fetch_shard_refuses_what_is_not_one_shard(mesh):
    x = torch.ones(1)
    with pytest.raises(IndexError, match="dp=2"):
        await fetch_shard(x, dp=2)
    with pytest.raises(ValueError, match="no dimension 'gpus'"):
        await fetch_shard(x, gpus=0)
    with pytest.raises(TypeError, match="one shard"):
        await fetch_shard(x, tp=slice(2))
    with pytest.raises(TypeError, match="different meshes"):
        await fetch_shard([x, x.slice_mesh(dp=0).to_mesh(mesh.slice(dp=1))])


@staged
async def test_large_tensors_go_out_and_come_back_as_snapshots(mesh):
    with no_mesh.activate():
        local = torch.arange(2.0**18)
    original, x = local.clone(), mesh.replicate(local)
    local.zero_()
    fetched = await every_shard(x.reduce("dp", "avg"))
    assert_same(fetched, [original] * 6)
