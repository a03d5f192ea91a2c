"""The job as a bare torchrun script."""

import torch.distributed as dist

from .job import Job
from .replica import SelfSavingReplica


def train(job: Job) -> None:
    replica = SelfSavingReplica(job)
    for number in range(replica.resumed_from + 1, job.steps + 1):
        replica.step(number)


if __name__ == "__main__":
    train(Job.from_environment())
    dist.barrier()
    dist.destroy_process_group()
