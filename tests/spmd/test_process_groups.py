"""torchrun's variables and the process group, on meshes of any shape."""

import os

import psutil
import pytest
import torch
import torch.distributed as dist
import trio
from hypothesis import given
from hypothesis import strategies as st
from shared_hosts import on_hosts
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from monarch_trio import Actor, ActorError, current_rank, endpoint, this_host
from monarch_trio.spmd import (
    current_device,
    current_device_mesh,
    open_process_group,
    setup_torch_elastic_env,
)
from monarch_trio.spmd._places import Place, rank_variables

PRELOAD = ["torch", "torch._dynamo", "hypothesis", "pytest"]


class Runner(Actor):
    @endpoint
    def run(self, function):
        return function()


async def on_each(procs, function):
    async with procs.spawn("runners", Runner) as runners:
        return (await runners.run.call(function)).values()


def sum_of_ranks(group=None):
    total = torch.tensor(dist.get_rank(), device=current_device())
    dist.all_reduce(total, group=group)
    return total.item()


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=8))
def test_every_rank_has_one_place_among_those_of_its_host(hosts):
    places = [Place(name, "10.0.0.1") for name in hosts]
    ranks = [rank_variables(places, rank) for rank in range(len(hosts))]
    for host in set(hosts):
        here = [each for each, name in zip(ranks, hosts, strict=True) if name == host]
        assert [int(each["LOCAL_RANK"]) for each in here] == list(range(len(here)))
        assert {each["LOCAL_WORLD_SIZE"] for each in here} == {str(len(here))}
        assert len({each["GROUP_RANK"] for each in here}) == 1
    assert {int(each["GROUP_RANK"]) for each in ranks} == set(range(len(set(hosts))))


@on_hosts
async def test_the_variables_suit_a_reshaped_slice_of_two_hosts(two_hosts):
    def join():
        dist.init_process_group("gloo")
        total = torch.ones(())
        dist.all_reduce(total)
        dist.destroy_process_group()
        assert (total, os.environ["MASTER_ADDR"]) == (3, this_host().address)
        names = "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "WORLD_SIZE"
        return "".join(os.environ[name] for name in names)

    async with two_hosts.spawn_procs({"dp": 1, "tp": 3}, preload=PRELOAD) as procs:
        part = procs.flatten("all").slice(all=slice(1, 6, 2))
        await setup_torch_elastic_env(part)
        assert await on_each(part, join) == ["00103", "10213", "21213"]


@on_hosts
async def test_the_device_mesh_has_our_dimensions_and_nothing_listens_beyond_loopback(two_hosts):
    def look():
        mesh = current_device_mesh()
        sockets = psutil.Process().net_connections("tcp")
        listening = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
        assert (mesh.mesh_dim_names, listening) == (("hosts", "gpus"), {"127.0.0.1"})
        return sum_of_ranks(mesh.get_group("hosts")), sum_of_ranks(mesh.get_group("gpus"))

    async with (
        two_hosts.spawn_procs({"gpus": 2}, preload=PRELOAD) as procs,
        open_process_group(procs, device_type="cpu"),
    ):
        assert await on_each(procs, look) == [(2, 1), (4, 1), (2, 5), (4, 5)]


@on_hosts
async def test_a_group_ends_with_its_block_and_can_be_opened_again(two_hosts):
    async with two_hosts.spawn_procs(preload=PRELOAD) as procs:
        for part, totals in ((procs, [1, 1]), (procs.slice(hosts=1), [0]), (procs, [1, 1])):
            async with open_process_group(part, device_type="cpu"):
                assert await on_each(part, sum_of_ranks) == totals
            assert await on_each(procs, dist.is_initialized) == [False, False]
        with pytest.raises(ActorError, match="in no process group"):
            await on_each(procs, current_device_mesh)


@on_hosts
async def test_a_second_group_on_the_same_procs_is_refused_and_harms_nothing(two_hosts):
    async with (
        two_hosts.spawn_procs(preload=PRELOAD) as procs,
        open_process_group(procs, device_type="cpu"),
    ):
        with pytest.raises(ActorError, match="already in a process group"):
            async with open_process_group(procs):
                pytest.fail("the block was entered")
        assert await on_each(procs, sum_of_ranks) == [1, 1]


@on_hosts
async def test_a_group_is_refused_if_only_some_ranks_see_a_gpu(two_hosts):
    def see_gpus(count):
        torch.cuda.is_available, torch.cuda.device_count = lambda: count > 0, lambda: count
        torch.cuda.set_device = lambda _: None

    async with two_hosts.spawn_procs(preload=PRELOAD) as procs:
        await on_each(procs, lambda: see_gpus(current_rank()["hosts"]))
        with pytest.raises(RuntimeError, match="only 1 of 2 ranks see a GPU"):
            async with open_process_group(procs):
                pytest.fail("the block was entered")


@on_hosts
async def test_groups_on_two_slices_open_at_the_same_moment(two_hosts):
    async def use(part):
        async with open_process_group(part, device_type="cpu"):
            assert await on_each(part, sum_of_ranks) == [1, 1]

    async with (
        two_hosts.spawn_procs({"gpus": 2}, preload=PRELOAD) as procs,
        trio.open_nursery() as nursery,
    ):
        for index in range(2):
            nursery.start_soon(use, procs.slice(gpus=index))


@on_hosts
async def test_ddp_and_fsdp2_take_the_step_that_one_process_would(two_hosts):
    def compare():
        inputs = torch.arange(12.0).reshape(2, 2, 3)

        def step(wrap, batch):
            torch.manual_seed(0)
            model = torch.nn.Linear(3, 4)
            wrapped = wrap(model)
            wrapped(batch).square().mean().backward()
            torch.optim.SGD(model.parameters(), 0.01).step()
            return model.weight.detach()

        alone, own = step(lambda model: model, inputs), inputs[dist.get_rank()]
        torch.testing.assert_close(step(DistributedDataParallel, own), alone)
        sharded = step(lambda model: fully_shard(model, mesh=current_device_mesh()), own)
        torch.testing.assert_close(sharded.full_tensor(), alone)
        return tuple(sharded.to_local().shape)

    async with (
        two_hosts.spawn_procs(preload=PRELOAD) as procs,
        open_process_group(procs, device_type="cpu"),
    ):
        assert await on_each(procs, compare) == [(2, 3), (2, 3)]
