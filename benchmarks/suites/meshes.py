"""The life of a mesh on this machine: start, rest, calls and stop.

A start is timed from a controller that has done its imports and nothing else, so it includes
whatever daemons the library needs. A stop ends the actors and their procs, not the host.
"""

import time

import psutil

from .. import steps, usage
from ..sides import Side
from ..workload import Meter, Row, Unit, verify, workload

SETTLE_SECONDS = 0.5
IDLE_SECONDS = 2


@workload(
    Row("start_8", "from nothing to a first reply from 8 procs", Unit.SECONDS, by=2.5),
    Row("call_8", "call on 8 procs", Unit.SECONDS, by=3),
    Row("stop_8", "stop 8 procs", Unit.SECONDS, by=10),
    Row("idle_memory", "memory of an idle proc, one of 8 (PSS)", Unit.BYTES, by=4),
    Row("idle_memory_total", "memory of all below the controller, 8 procs (PSS)", Unit.BYTES),
    Row("idle_cpu", "share of a core, 8 idle procs and controller", Unit.CORES, at_most=0.01),
)
async def eight_procs(side: Side, meter: Meter) -> None:
    from ..actors.plain import Adder

    starting = time.perf_counter()
    async with side.local_hosts() as hosts:
        async with side.actors(hosts, Adder, 8) as adders:
            pids = await distinct_pids(side, adders)
            meter.record("start_8", time.perf_counter() - starting)
            await measure_rest(side, meter, [psutil.Process(pid) for pid in pids])
            await meter.latency("call_8", steps.call(side, adders))
            stopping = time.perf_counter()
        meter.record("stop_8", time.perf_counter() - stopping)


@workload(
    Row("start_64", "from nothing to a first reply from 64 procs", Unit.SECONDS, by=10),
    Row("call_64", "call on 64 procs", Unit.SECONDS, by=3),
)
async def sixty_four_procs(side: Side, meter: Meter) -> None:
    from ..actors.plain import Adder

    starting = time.perf_counter()
    async with side.local_hosts() as hosts, side.actors(hosts, Adder, 64) as adders:
        await distinct_pids(side, adders)
        meter.record("start_64", time.perf_counter() - starting)
        await meter.latency("call_64", steps.call(side, adders))


async def distinct_pids(side: Side, adders) -> set[int]:
    pids = set((await side.reply(adders.pid.call())).values())
    verify(len(pids), len(adders))
    return pids


async def measure_rest(side: Side, meter: Meter, procs: list[psutil.Process]) -> None:
    if meter.wants("idle_memory", "idle_memory_total", "idle_cpu"):
        await side.sleep(SETTLE_SECONDS)
        meter.record("idle_memory", usage.proportional_bytes(procs) / len(procs))
        meter.record("idle_memory_total", usage.proportional_bytes(usage.descendants()))
    if meter.wants("idle_cpu"):
        tree = usage.whole_tree()
        before = usage.cpu_seconds(tree)
        await side.sleep(IDLE_SECONDS)
        meter.record("idle_cpu", (usage.cpu_seconds(tree) - before) / IDLE_SECONDS)
