"""The guarantees with real torch. They are together since they share a fork server."""

import os
import re
import threading

import pytest
import torch
import trio
from core_actors import Probe, ThreadProbe
from core_support import on_both_engines, procs_on, spawned
from shared_hosts import on_hosts

from monarch_trio import Actor, ActorError, MeshFailure, current_rank, endpoint

SMALL, LARGE = 4, 1 << 18


@pytest.fixture(autouse=True)
def one_environment(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


def torch_procs(hosts, cls=Probe, count=1):
    return spawned(hosts, cls, count=count, preload=["torch"])


@on_both_engines
@pytest.mark.parametrize("size", [SMALL, 512])
@on_hosts
async def test_g6_tensors_of_every_kind_cross_processes(one_host, cls, size):
    matrix = torch.arange(size * size, dtype=torch.float32).reshape(size, size)
    tensors = {
        "row": matrix[1],
        "transpose": matrix.T,
        "expanded": matrix[0].expand(size, size),
        "conjugate": torch.complex(matrix, matrix).conj(),
        "bfloat16": matrix.bfloat16(),
        "bool": matrix > 2,
        "empty": matrix[:0],
        "0-d": matrix[1, 1],
        "sparse": matrix.to_sparse(),
        "parameter": torch.nn.Parameter(matrix.clone()),
        "not a leaf": matrix.clone().requires_grad_() * 2,
    }
    async with torch_procs(one_host, cls) as probe:
        back = await probe.echo.call_one(tensors)
    torch.testing.assert_close(back, tensors, rtol=0, atol=0)
    for name, tensor in tensors.items():
        assert (type(back[name]), back[name].requires_grad) == (type(tensor), tensor.requires_grad)
    assert back["row"].untyped_storage().nbytes() == 4 * size


@on_hosts
async def test_g6_tied_weights_and_another_argument_still_share_their_parameters(one_host):
    def train(model, parameters):
        model(torch.arange(4)).sum().backward()
        for each in parameters:
            each.data -= 0.1 * each.grad
        return model, model.state_dict()

    model = torch.nn.Sequential(torch.nn.Embedding(256, 128), torch.nn.Linear(128, 256))
    model[1].weight = model[0].weight
    parameters = list(model.parameters())
    async with torch_procs(one_host) as probe:
        trained, state = await probe.run.call_one(train, model, parameters)
    assert trained[0].weight is trained[1].weight
    assert not torch.equal(state["0.weight"], model[0].weight)
    torch.testing.assert_close(state, train(model, parameters)[1])


@pytest.mark.parametrize("size", [SMALL, LARGE])
@on_hosts
async def test_g6_no_rank_sees_anothers_change_to_a_tensor(one_host, size, capfd):
    def add_to_the_first(actor, amount):
        return actor.notes[0].add_(amount).unique().tolist()

    async with torch_procs(one_host, count=2) as mesh:
        tensor = torch.zeros(size)
        await mesh.note.cast(tensor)
        tensor += 100
        for _ in range(40):  # would overwrite a segment that was reused too soon
            await mesh.echo.call(tensor)
        assert await mesh.slice(gpus=0).act.call_one(add_to_the_first, 1) == [1]
        assert await mesh.slice(gpus=1).act.call_one(add_to_the_first, 2) == [2]
        assert tensor.unique().tolist() == [100]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("ending", [SystemExit(3), ValueError("bad batch")], ids=repr)
@on_hosts
async def test_g3_the_rank_that_left_a_collective_leads_the_report(one_host, ending, tmp_path):
    def step():
        dist, rank = torch.distributed, current_rank().rank
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=3)
        dist.barrier()
        if rank == 1:
            raise ending
        dist.all_reduce(torch.ones(1))

    async def train():
        async with (
            procs_on(one_host, 3, preload=["torch"]) as procs,
            procs.spawn("trainers", ThreadProbe) as mesh,
        ):
            try:
                await mesh.run.call(step)
            except ActorError:
                procs.kill()  # the others are still waiting
                raise

    with pytest.raises((MeshFailure, ActorError)) as caught:
        await train()
    words = "exited with status 3" if isinstance(ending, SystemExit) else "ValueError: bad batch"
    assert re.search(f"rank gpus=1/3.*: {words}$", caught.value.headline)


@on_hosts
async def test_g7_per_thread_state_outlasts_a_long_idle_time(one_host):
    class Evaluator(Actor):
        def __init__(self):
            torch.set_grad_enabled(False)
            self.local = threading.local()
            self.local.value = "kept"

        @endpoint
        def state(self):
            return self.local.value, torch.is_grad_enabled()

    async with torch_procs(one_host, Evaluator) as evaluator:
        await trio.sleep(15)  # Trio's pooled threads, and a pool's children, end after 10 s
        assert await evaluator.state.call_one() == ("kept", False)
