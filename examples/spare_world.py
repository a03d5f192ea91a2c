"""Lose a whole world in the middle of training, and carry on in a spare."""

import tempfile

import torch
import trio
from torch.nn.parallel import DistributedDataParallel

from monarch_trio import endpoint, this_host
from monarch_trio.pool import local_bootstrap
from monarch_trio.train import Batches, Checkpoints, Trainer, open_training


class Regression(Trainer):
    def __init__(self, data: torch.Tensor) -> None:
        self.model = DistributedDataParallel(torch.nn.Linear(8, 1))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05)
        self.batches = Batches(data, batch_size=16)

    def step(self, number: int) -> dict[str, torch.Tensor]:
        inputs = next(self.batches)
        loss = (self.model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss}

    @endpoint
    def world(self) -> str:
        return this_host().labels["name"]


async def main(folder: str) -> None:
    data, checkpoints = torch.randn(1000, 8), Checkpoints(folder, every=10)
    async with local_bootstrap(meshes=0, hosts=1, gpus=2, device_type="cpu") as pool:
        async with trio.open_nursery() as nursery:
            for name in ("east", "west"):
                nursery.start_soon(lambda name=name: pool.spawn_mesh(name, labels={"name": name}))
        async with open_training(
            pool.provider, Regression, data, checkpoints=checkpoints, progress=False
        ) as run:
            async for step in run.steps(60, every=15):
                world = (await run.trainers.world.call()).values()[0]
                print(f"step {step.number} in {world}: loss {step.metrics['loss']:.5f}")
                if step.number == 30:
                    killed = trio.current_time()
                    await pool.kill_mesh(world)
                    spare = (await run.trainers.world.call()).values()[0]
                    seconds = trio.current_time() - killed
                    print(f"killed {world}; back at step 30 in {spare} after {seconds:.2f} s")


with tempfile.TemporaryDirectory() as folder:
    trio.run(main, folder)
