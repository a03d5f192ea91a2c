"""Distributed tensors on two procs. Every step ends with a fetch, and so waits for the ranks."""

import math
import os
import statistics
import time

from ..sides import OURS, SIDE_VARIABLE, Side, device_meshes
from ..workload import Meter, Row, Unit, verify, workload

RANKS = 2
CHAIN = 1_000
ELEMENTS = 64 * 2**20 // 4
PAIRS = 15


def make_training():
    """Return a function that trains a small MLP for a step. Nothing in it is random."""
    import torch
    from torch import nn

    def wave(*shape):
        return torch.arange(float(math.prod(shape))).sin().view(shape)

    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(wave(*parameter.shape) / 10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)  # Monarch cannot run Adam
    inputs, targets = wave(16, 32), wave(16, 8)

    def train():
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return train


@workload(
    Row("op_chain", "1,000 ops on a distributed tensor, and a fetch", Unit.SECONDS, by=10),
    Row("mlp_step", "training step of a small MLP on distributed tensors", Unit.SECONDS, by=10),
    uses_torch=True,
)
async def distributed_ops(side: Side, meter: Meter) -> None:
    import torch

    open_mesh = getattr(device_meshes, os.environ[SIDE_VARIABLE])
    losses, totals = [], []
    async with side.local_hosts() as hosts, open_mesh(hosts, RANKS) as fetch:
        train = make_training()

        async def chain(_):
            total = torch.zeros(4)
            for _ in range(CHAIN):
                total = total + 1
            totals.append(await fetch(total))

        async def training_step(_):
            losses.append(await fetch(train()))

        await meter.latency("op_chain", chain)
        await meter.latency("mlp_step", training_step)
    # Only now, because Monarch refuses local work while a mesh is active.
    verify([total.tolist() for total in totals], [[CHAIN] * 4] * len(totals))
    train = make_training()
    torch.testing.assert_close(losses, [train() for _ in losses])


async def time_ratio(step, yardstick, *args) -> float:
    """Take turns, so that a drift in the machine's speed favours neither."""
    seconds = {step: [], yardstick: []}
    for _ in range(PAIRS):
        for each, samples in seconds.items():
            start = time.perf_counter()
            await each(*args)
            samples.append(time.perf_counter() - start)
    return round(statistics.median(seconds[step]) / statistics.median(seconds[yardstick]), 2)


@workload(
    Row("reduce", "64 MiB reduce(), over gloo's time with a copy", Unit.COUNT, at_most=1.15),
    Row("reduce_in_place", "64 MiB reduce_(), over gloo's time", Unit.COUNT, at_most=1.15),
    uses_torch=True,
    sides=(OURS,),
)
async def distributed_reduce(side: Side, meter: Meter) -> None:
    import torch

    from ..actors.collectives import Reducer

    async with side.local_hosts() as hosts, device_meshes.ours(hosts, RANKS) as fetch:
        ones, scratch = torch.ones(ELEMENTS), torch.empty(ELEMENTS)

        async def reduce(in_place):
            total = scratch.fill_(1).reduce_("gpus") if in_place else ones.reduce("gpus")
            verify((await fetch(total[-1])).item(), RANKS)

        async def call_gloo(in_place):
            verify((await reducers.reduce.call(in_place)).values(), [RANKS] * RANKS)

        async with ones.mesh.procs.spawn("gloo", Reducer, ELEMENTS) as reducers:
            for row, in_place in (("reduce", False), ("reduce_in_place", True)):
                if meter.wants(row):
                    meter.record(row, await time_ratio(reduce, call_gloo, in_place))
