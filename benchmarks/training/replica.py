"""The model, the data and the step, which all three programs share."""

import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from .job import Job

BATCHES, FEATURES = 16, 32
SECONDS_BEFORE_KILL = 1.0


class Replica:
    def __init__(self, job: Job) -> None:
        self.job, self.rank = job, dist.get_rank()
        torch.manual_seed(self.rank)
        layers = nn.Linear(FEATURES, job.width), nn.ReLU(), nn.Linear(job.width, 1)
        self.model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-4, momentum=0.9)
        self.data = torch.randn(BATCHES, job.width, FEATURES)

    def step(self, number: int) -> dict[str, float]:
        if number == self.job.kill_at and self.rank == 1 and not self.job.times("kill"):
            time.sleep(SECONDS_BEFORE_KILL)  # so that the checkpoint is there to resume from
            self.job.note("kill")
            os.kill(os.getpid(), signal.SIGKILL)
        batch = self.data[number % BATCHES]
        loss = (self.model(batch) - batch[:, :1]).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        if self.rank == 0 and number in self.job.noted_steps:
            self.job.note(number)
        return {"loss": loss.item()}


class SelfSavingReplica(Replica):
    """With the least checkpointing that a program without a library could get away with."""

    def __init__(self, job: Job) -> None:
        dist.init_process_group("gloo")
        super().__init__(job)
        self.checkpoint = Path(job.folder, "checkpoint.pt")
        self.resumed_from = 0
        if self.checkpoint.exists():
            self.resumed_from, model, optimizer = torch.load(self.checkpoint)
            self.model.load_state_dict(model)
            self.optimizer.load_state_dict(optimizer)

    def step(self, number: int) -> dict[str, float]:
        metrics = super().step(number)
        if number == self.job.checkpoint_at and self.rank == 0:
            state = number, self.model.state_dict(), self.optimizer.state_dict()
            torch.save(state, self.checkpoint)
        return metrics
