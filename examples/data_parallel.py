"""Data-parallel training on distributed tensors, fed by a pipe and checked against one process."""

import copy

import torch
import trio
from torch import nn

from monarch_trio import HostMesh
from monarch_trio.tensors import PipeEnd, create_pipe, fetch_shard, open_device_mesh

RANKS, STEPS, BATCH = 2, 100, 64


def make_batch(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Points in the plane, and whether each lies outside the unit circle."""
    points = torch.randn(BATCH, 2, generator=torch.Generator().manual_seed(step))
    return points, (points.norm(dim=1) > 1).long()


def load(pipe: PipeEnd) -> None:
    """Runs in a child process beside each rank, and sends that rank its part of every batch."""
    rank, ranks = pipe.ranks["gpus"], pipe.sizes["gpus"]
    for step in range(STEPS):
        points, labels = make_batch(step)
        pipe.send((points[rank::ranks], labels[rank::ranks]))


def backward(model: nn.Module, points: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    model.zero_grad()
    loss = nn.functional.cross_entropy(model(points), labels)
    loss.backward()
    return loss.detach()


async def train_on_mesh(initial: nn.Module) -> nn.Module:
    async with (
        HostMesh.local() as hosts,
        hosts.spawn_procs({"gpus": RANKS}) as procs,
        open_device_mesh(procs) as mesh,
    ):
        with mesh.activate():
            model = mesh.replicate(initial).to(mesh.device)
            optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
            async with create_pipe(load) as pipe:
                for step in range(1, STEPS + 1):
                    points, labels = await pipe.recv()
                    loss = backward(model, points.to(mesh.device), labels.to(mesh.device))
                    for parameter in model.parameters():
                        parameter.grad.reduce_("gpus", "avg")
                    optimizer.step()
                    if step == 1 or step % 25 == 0:
                        mean = await fetch_shard(loss.reduce("gpus", "avg"))
                        print(f"step {step}: loss {mean:.4f}")
        return await fetch_shard(model, gpus=RANKS - 1)


def train_here(initial: nn.Module) -> nn.Module:
    model = copy.deepcopy(initial)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for step in range(STEPS):
        backward(model, *make_batch(step))
        optimizer.step()
    return model


torch.manual_seed(0)
initial = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 2))
models = trio.run(train_on_mesh, initial), train_here(initial)
ours, reference = (nn.utils.parameters_to_vector(model.parameters()) for model in models)
print(f"largest difference from one process: {(ours - reference).abs().max():.1e}")
