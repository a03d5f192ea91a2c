"""Tensors on this machine. Whoever receives one sums it, and so reads every byte."""

import time

from .. import steps
from ..sides import Side
from ..workload import Meter, Row, Unit, verify, workload

MIB = 2**20


@workload(
    Row("tensor_small", "call with a 16-element tensor", Unit.SECONDS, by=4),
    Row("tensor_argument", "64 MiB tensor as argument", Unit.SECONDS, by=6),
    Row("tensor_result", "64 MiB tensor as result", Unit.SECONDS, by=6),
    uses_torch=True,
)
async def one_torch_proc(side: Side, meter: Meter) -> None:
    from ..actors.tensors import Payload, Summer

    small, large = Payload(16 * 4), Payload(64 * MIB)
    async with side.local_hosts() as hosts, side.actors(hosts, Summer, 1) as summer:
        await side.reply(summer.prepare.call_one(64 * MIB))
        await meter.latency("tensor_small", steps.send_tensor(side, summer, small))
        await meter.latency("tensor_argument", steps.send_tensor(side, summer, large))
        await meter.latency("tensor_result", steps.fetch_tensor(side, summer, large))


@workload(
    Row("tensor_to_8", "16 MiB tensor to 8 procs", Unit.SECONDS, by=6),
    Row("start_8_torch", "from nothing to a first reply from 8 torch procs", Unit.SECONDS, by=3),
    uses_torch=True,
)
async def eight_torch_procs(side: Side, meter: Meter) -> None:
    from ..actors.tensors import Payload, Summer

    payload = Payload(16 * MIB)
    starting = time.perf_counter()
    async with side.local_hosts() as hosts, side.actors(hosts, Summer, 8) as summers:
        totals = await side.reply(summers.sum_of_ones.call(3))
        meter.record("start_8_torch", time.perf_counter() - starting)
        verify(list(totals.values()), [3.0] * 8)
        await meter.latency("tensor_to_8", steps.send_tensor_to_all(side, summers, payload))
