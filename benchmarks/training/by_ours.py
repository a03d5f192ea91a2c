"""The job on monarch_trio.train, with its default progress lines, metrics file and deadline."""

import trio

from monarch_trio import HostMesh
from monarch_trio.train import Checkpoints, Trainer, open_training

from .job import Job


class ReplicaTrainer(Trainer):
    def __init__(self, job: Job) -> None:
        from .replica import Replica

        self.replica = Replica(job)
        self.saved = self.replica.model, self.replica.optimizer

    def step(self, number: int) -> dict[str, float]:
        return self.replica.step(number)


async def main(job: Job) -> None:
    checkpoints = Checkpoints(f"{job.folder}/run", every=job.checkpoint_at or job.steps)
    async with (
        HostMesh.local() as hosts,
        open_training(
            hosts, ReplicaTrainer, job, per_host={"gpus": job.ranks}, checkpoints=checkpoints
        ) as run,
    ):
        async for _ in run.steps(job.steps, every=job.yield_every):
            pass


if __name__ == "__main__":
    trio.run(main, Job.for_controller())
