"""A DDP job, from its command on. In rows that name torchrun, that is the peer and not Monarch.

Where we must beat the faster of two peers, there is a row for each.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from ..sides import OURS, SIDE_VARIABLE, Side
from ..training.job import Job
from ..workload import Meter, Row, Unit, verify, workload

TEN_MILLISECONDS, ONE_MILLISECOND = 1280, 16
"""The widths of model and batch that give steps of about that length, on two ranks."""

PROGRAMS = "benchmarks.training"

# For every side. Otherwise it is luck whether a process gives its heap back at each step, and
# the page faults that follow outweigh the few percent that these rows look for.
STEADY_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}


def command(program: str, job: Job) -> list[str]:
    launch = [f"--nproc-per-node={job.ranks}", "--max-restarts=1", "-m", f"{PROGRAMS}.by_torchrun"]
    match program:
        case "torchrun":
            return [
                "-m",
                "torch.distributed.run",
                "--standalone",
                "--local-addr=127.0.0.1",
                *launch,
            ]
        case "run":
            return ["-m", "monarch_trio", "run", *launch]
    return ["-m", f"{PROGRAMS}.by_{program}"]


@contextmanager
def finished(programs: tuple[str, str], **settings) -> Iterator[Job]:
    """Run a job to its end, with the first program on our side and the second on the other."""
    program = programs[os.environ[SIDE_VARIABLE] != OURS]
    with tempfile.TemporaryDirectory() as folder:
        job = Job(folder, **settings)
        variables = os.environ | STEADY_MALLOC | job.as_environment() | {"GLOO_SOCKET_IFNAME": "lo"}
        if program == "torchrun":  # which otherwise often fails to recover
            variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
        elif program == "monarch":  # as the other two do by themselves
            variables["OMP_NUM_THREADS"] = "1"
        job.note("command")
        subprocess.run([sys.executable, *command(program, job)], env=variables, check=True)
        yield job


def rate(meter: Meter, row: str, peer: str, width: int, steps: int, yield_every: int) -> None:
    if meter.wants(row):
        warm = steps // 10
        settings = {"width": width, "steps": steps, "yield_every": yield_every}
        with finished((OURS, peer), ranks=2, noted_steps=(warm, steps), **settings) as job:
            meter.record(row, (steps - warm) / (job.times(steps)[0] - job.times(warm)[0]))


def first_step(meter: Meter, row: str, programs: tuple[str, str], lean: bool = False) -> None:
    if meter.wants(row):
        settings = {"width": ONE_MILLISECOND, "steps": 1, "yield_every": 1}
        settings["torch_in_controller"] = not lean
        with finished(programs, ranks=4, noted_steps=(1,), **settings) as job:
            meter.record(row, job.times(1)[0] - job.times("command")[0])


def recovery(meter: Meter, row: str, peer: str) -> None:
    if meter.wants(row):
        settings = {"width": ONE_MILLISECOND, "steps": 15, "yield_every": 15}
        events = {"checkpoint_at": 10, "kill_at": 12, "noted_steps": (10, 11)}
        with finished((OURS, peer), ranks=2, **settings, **events) as job:
            verify(len(job.times(10)), 1)  # it resumed, and did not start again
            meter.record(row, job.times(11)[1] - job.times("kill")[0])


@workload(
    Row("train_10ms", "training steps of 10 ms, against torchrun", Unit.PER_SECOND, by=0.97),
    Row("train_1ms", "training steps of 1 ms, against torchrun", Unit.PER_SECOND, by=0.95),
    Row("train_yields", "training steps of 1 ms, with a yield at each", Unit.PER_SECOND, by=1),
    rounds=7,
)
async def training_rate(side: Side, meter: Meter) -> None:
    rate(meter, "train_10ms", "torchrun", TEN_MILLISECONDS, steps=250, yield_every=250)
    rate(meter, "train_1ms", "torchrun", ONE_MILLISECOND, steps=1500, yield_every=1500)
    rate(meter, "train_yields", "monarch", ONE_MILLISECOND, steps=1000, yield_every=1)


@workload(
    Row("train_start", "command to first step, 4 ranks", Unit.SECONDS, by=2),
    Row("train_start_torchrun", "command to first step, against torchrun", Unit.SECONDS, by=2),
    Row("train_start_lean", "first step, no torch in the controller", Unit.SECONDS, by=2),
    Row("train_start_lean_torchrun", "the same, against torchrun", Unit.SECONDS, by=2),
    Row("train_start_script", "first step by our `run`, against torchrun", Unit.SECONDS, by=2),
)
async def training_start(side: Side, meter: Meter) -> None:
    first_step(meter, "train_start", (OURS, "monarch"))
    first_step(meter, "train_start_torchrun", (OURS, "torchrun"))
    first_step(meter, "train_start_lean", (OURS, "monarch"), lean=True)
    first_step(meter, "train_start_lean_torchrun", (OURS, "torchrun"), lean=True)
    first_step(meter, "train_start_script", ("run", "torchrun"))


@workload(
    Row("train_recovery", "kill of a rank to the next finished step", Unit.SECONDS, by=10),
    Row("train_recovery_torchrun", "the same, against torchrun", Unit.SECONDS, by=10),
)
async def training_recovery(side: Side, meter: Meter) -> None:
    recovery(meter, "train_recovery", "monarch")
    recovery(meter, "train_recovery_torchrun", "torchrun")
