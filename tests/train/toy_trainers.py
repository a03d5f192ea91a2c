"""Small trainers that use every kind of state, and that die when a test tells them to."""

import hashlib
import os
import random
import signal
import sys
from pathlib import Path

import attrs
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from monarch_trio import endpoint
from monarch_trio.spmd import current_device_mesh
from monarch_trio.train import Batches, Checkpoints, Trainer, open_training, recorded

SAMPLES, BATCH = 50, 4


@attrs.frozen
class Kill:
    """SIGKILL for one rank, once, when it reaches `moment` with this `count`."""

    rank: int
    moment: str
    count: int = 0


@attrs.frozen
class Config:
    folder: Path | None = None
    """Holds the checkpoints, and a mark for each kill that has happened."""
    kills: tuple[Kill, ...] = ()
    sharded: bool = False
    static_graph: bool = False
    accumulate: int = 1
    workers: int = 0
    width: int = 24

    def marks(self):
        return list(self.folder.glob("killed-*"))


class Augmented:
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        clean = torch.linspace(0, index, 6).sin()
        noise = torch.randn(6) + random.random() + np.random.rand()
        return index, clean + 0.01 * noise, clean.sum()[None]


def digest(tensors):
    whole = (t.full_tensor() if isinstance(t, DTensor) else t for t in tensors)
    return hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in whole)).hexdigest()


class Toy(Trainer):
    def __init__(self, config):
        self.config = config
        self.reach("constructor")
        if any(kill.moment == "file" for kill in config.kills):
            self.count_file_operations()
        self.net = nn.Sequential(
            nn.Linear(6, config.width),
            nn.BatchNorm1d(config.width),
            nn.Dropout(0.2),
            nn.Tanh(),
            nn.Linear(config.width, config.width),
            nn.Linear(config.width, 1, bias=False),
        )
        if config.sharded:
            self.model = fully_shard(self.net, mesh=current_device_mesh())
        else:
            self.model = DistributedDataParallel(self.net, static_graph=config.static_graph)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.01)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.95)
        self.batches = Batches(Augmented(), BATCH, num_workers=config.workers)
        self.jitter = np.random.default_rng(dist.get_rank())
        self.indices = []
        self.phase = 0
        self.average = torch.zeros(())

    def reach(self, moment, count=0):
        kill = Kill(dist.get_rank(), moment, count)
        if kill in self.config.kills:
            mark = self.config.folder / f"killed-{kill.rank}-{moment}-{count}"
            if not mark.exists():
                mark.touch()
                os.kill(os.getpid(), signal.SIGKILL)

    def count_file_operations(self):
        """Reach the moment "file" before each opening, renaming and removal of a checkpoint's."""
        counts = iter(range(1, sys.maxsize))

        def hook(event, arguments):
            if event in ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir"):
                name = str(arguments[0])
                if any(part in name for part in ("partial-", "step-", ".distcp", ".pickle")):
                    self.reach("file", next(counts))

        sys.addaudithook(hook)

    def step(self, number):
        self.reach("forward", number)
        indices, inputs, targets = next(self.batches)
        self.indices += indices.tolist()
        self.phase = (self.phase + 1) % 4
        inputs = inputs + 0.01 * (self.jitter.random() + self.phase + self.average)
        loss = (self.model(inputs) - targets).square().mean()
        loss.backward()
        self.average.lerp_(loss.detach(), 0.1)
        self.reach("backward", number)
        if number % self.config.accumulate == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.schedule.step()
        return {"loss": loss, "rank": dist.get_rank(), "number": number}

    @endpoint
    def evaluate(self, count: int = 0) -> float:
        """Careless: it draws numbers, takes a batch, moves statistics and leaves the wrong mode."""
        self.reach("evaluate", count)
        with torch.no_grad():
            self.net(next(self.batches)[1] + self.jitter.random())
        self.net.eval()
        loader = torch.utils.data.DataLoader(Augmented(), 25, shuffle=True)
        with torch.no_grad():
            return sum((self.net(x) - y).square().mean().item() for _, x, y in loader)

    @recorded
    def anneal(self, factor: float, count: int = 0) -> float:
        self.reach("recorded", count)
        self.net[2].p *= factor  # in no state dict
        self.optimizer.param_groups[0]["lr"] *= factor
        return self.net[2].p

    @endpoint
    def weights(self) -> str:
        return digest(self.net.parameters())

    @endpoint
    def everything(self) -> str:
        return digest([*self.net.state_dict().values(), self.average])

    @endpoint
    def moments(self) -> str:
        return digest(each["exp_avg"] for each in self.optimizer.state.values())

    @endpoint
    def samples_seen(self) -> list[int]:
        return self.indices

    @endpoint
    def pid(self) -> int:
        return os.getpid()


def open_toy(hosts, config, ranks=3, every=4, trainer=Toy, **options):
    if config.folder is not None:
        options.setdefault("checkpoints", Checkpoints(config.folder / "run", every, keep=2))
    options = {"per_host": {"ranks": ranks}, "seed": 7, "progress": False} | options
    return open_training(hosts, trainer, config, **options)


async def follow(run, until=14):
    """A loop whose body looks at the trainers and changes them. Return all that it sees."""
    seen = []
    async for step in run.steps(until, every=3):
        scores = await run.trainers.evaluate.call(step.number)
        dropout = await run.trainers.anneal.call(0.9, step.number)
        seen.append((step.number, step.metrics, scores.values(), dropout.values()))
    return seen, (await run.trainers.everything.call()).values()


async def outcome(hosts, config, until=14, **options):
    async with open_toy(hosts, config, **options) as run:
        return await follow(run, until)
