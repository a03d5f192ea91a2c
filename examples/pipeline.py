"""A model in two stages, each on its own proc, checked against one process."""

import torch
import trio
from torch import nn

from monarch_trio import HostMesh
from monarch_trio.tensors import DeviceMesh, fetch_shard, open_device_mesh

STEPS, MICROBATCHES = 100, 4

torch.manual_seed(0)
stages = nn.Sequential(
    nn.Sequential(nn.Linear(1, 32), nn.Tanh()),
    nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1)),
)
inputs = torch.linspace(-3, 3, 64).unsqueeze(1)
targets = inputs.sin()


async def train_on_mesh(first: DeviceMesh, second: DeviceMesh) -> nn.Module:
    front, xs = (each.to(first.device) for each in first.replicate((stages[0], inputs)))
    back, ys = (each.to(second.device) for each in second.replicate((stages[1], targets)))
    optimizer = torch.optim.Adam([*front.parameters(), *back.parameters()], lr=0.01)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        # Nothing here waits, so the first stage starts a microbatch while the second has the last.
        in_flight = []
        for x, y in zip(xs.chunk(MICROBATCHES), ys.chunk(MICROBATCHES), strict=True):
            sent = front(x)
            received = sent.detach().to_mesh(second).requires_grad_()
            loss = nn.functional.mse_loss(back(received), y) / MICROBATCHES
            loss.backward()
            in_flight.append((sent, received, loss.detach()))
        for sent, received, _ in in_flight:
            sent.backward(received.grad.to_mesh(first))
        optimizer.step()
        if step == 1 or step % 25 == 0:
            print(f"step {step}: loss {await fetch_shard(sum(loss for *_, loss in in_flight)):.4f}")
    return nn.Sequential(await fetch_shard(front), await fetch_shard(back))


def train_here() -> nn.Module:
    optimizer = torch.optim.Adam(stages.parameters(), lr=0.01)
    for _ in range(STEPS):
        optimizer.zero_grad()
        nn.functional.mse_loss(stages(inputs), targets).backward()
        optimizer.step()
    return stages


async def main() -> None:
    async with (
        HostMesh.local() as hosts,
        hosts.spawn_procs({"stage": 2}) as procs,
        open_device_mesh(procs) as mesh,
    ):
        trained = await train_on_mesh(mesh.slice(stage=0), mesh.slice(stage=1))
    difference = trained(inputs) - train_here()(inputs)
    print(f"largest difference from one process: {difference.abs().max():.1e}")


trio.run(main)
