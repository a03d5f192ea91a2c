"""The job on Monarch. After a failure it starts new procs without waiting for the old to stop."""

import socket

import monarch.actor
from monarch.actor import Actor, endpoint, this_host
from monarch.spmd import setup_torch_elastic_env

from .job import Job


class ReplicaActor(Actor):
    @endpoint
    def build(self, job: Job) -> int:
        from .replica import SelfSavingReplica

        self.replica = SelfSavingReplica(job)
        return self.replica.resumed_from

    @endpoint
    def step(self, number: int) -> dict[str, float]:
        return self.replica.step(number)


def train(job: Job) -> None:
    procs = this_host().spawn_procs({"gpus": job.ranks})
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address, port = probe.getsockname()
    setup_torch_elastic_env(procs, address, port)
    replicas = procs.spawn("replicas", ReplicaActor)
    resumed_from = replicas.build.call(job).get().item(gpus=0)
    for number in range(resumed_from + 1, job.steps + 1):
        replicas.step.call(number).get()


def main(job: Job) -> None:
    monarch.actor.unhandled_fault_hook = print
    try:
        train(job)
    except Exception:
        if not job.kill_at:
            raise
        train(job)


if __name__ == "__main__":
    main(Job.for_controller())
