"""Lose a whole world in the middle of training, and carry on in a spare."""

import tempfile

import torch
import trio
from torch.nn.parallel import DistributedDataParallel

from monarch_trio import endpoint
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
    def weights(self) -> list[float]:
        return self.model.module.weight.flatten().tolist()


async def main(folder: str) -> None:
    data, checkpoints = torch.randn(1000, 8), Checkpoints(folder, every=10)
    async with (
        local_bootstrap(meshes=2, hosts=1, gpus=2, device_type="cpu") as pool,
        open_training(
            pool.provider, Regression, data, checkpoints=checkpoints, progress=False
        ) as run,
    ):
        async for step in run.steps(60, every=15):
            worlds = await pool.system.snapshot()
            [world] = (name for name in worlds if worlds[name].in_use)
            print(f"step {step.number} in {world}: loss {step.metrics['loss']:.5f}")
            if step.number == 30:
                before = await run.trainers.weights.call()
                killed = trio.current_time()
                await pool.kill_mesh(world)
                after = await run.trainers.weights.call()
                print(f"killed {world}, and was back after {trio.current_time() - killed:.2f} s")
                print("with the same weights:", after.values() == before.values())


with tempfile.TemporaryDirectory() as folder:
    trio.run(main, folder)
