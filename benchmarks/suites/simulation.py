"""The simulated cluster. Each run needs a Trio of its own, and so a thread."""

import contextlib
import functools
import resource
import time

import trio

from ..sides import OURS, Side
from ..workload import Meter, Row, Unit, verify, workload

CALLS, WARM_UP_SCENARIOS, SCENARIOS = 20, 5, 100
STEPS_TO_START, STEPS_OF_THE_CALLS = 40, 200
HOST_COUNTS, PROCS_ON_A_HOST = (4, 32, 256), 8


@workload(
    Row(
        "simulated_scenarios",
        f"a simulated scenario: 2 hosts of 2 procs, {CALLS} calls to all, one kill and restart",
        Unit.SECONDS,
        at_most=1 / 200,
    ),
    sides=(OURS,),
)
async def simulated_scenarios(side: Side, meter: Meter) -> None:
    await trio.to_thread.run_sync(run_scenarios, WARM_UP_SCENARIOS)
    began = time.perf_counter()
    await trio.to_thread.run_sync(run_scenarios, SCENARIOS)
    meter.record("simulated_scenarios", (time.perf_counter() - began) / SCENARIOS)


def run_scenarios(count: int) -> None:
    from monarch_trio import MeshFailure, Restart
    from monarch_trio.testing import KillProc, Simulation

    from ..actors.plain import Adder

    async def scenario(hosts) -> int:
        answered = 0
        async with (
            hosts.spawn_procs({"gpus": 2}).supervised(Restart(1)) as procs,
            procs.spawn("adders", Adder) as adders,
        ):
            for number in range(CALLS):
                with contextlib.suppress(MeshFailure):
                    answered += (await adders.successor.call(number)).values() == [number + 1] * 4
        return answered

    for seed in range(count):
        kill = KillProc(seed, at=STEPS_TO_START + 7 * seed % STEPS_OF_THE_CALLS)
        simulation = Simulation(2, seed=seed, faults=[kill])
        verify(simulation.run(scenario) >= CALLS - 1, True)
        verify(simulation.statistics().faults, 1)


LARGEST = f"{HOST_COUNTS[-1]} simulated hosts of {PROCS_ON_A_HOST} procs"


@workload(
    Row("simulated_large", f"{LARGEST}: start, one call, stop", Unit.SECONDS, at_most=30),
    Row("simulated_large_memory", f"{LARGEST}: peak memory", Unit.BYTES, at_most=2 * 2**30),
    *(
        Row(
            f"messages_{count}",
            f"the controller's messages for a call to {count} hosts",
            Unit.COUNT,
        )
        for count in HOST_COUNTS
    ),
    sides=(OURS,),
    rounds=1,
)
async def simulated_scale(side: Side, meter: Meter) -> None:
    from monarch_trio.testing import Simulation

    for count in HOST_COUNTS:
        began = time.perf_counter()
        run = functools.partial(Simulation(count).run, messages_for_a_call)
        meter.record(f"messages_{count}", await trio.to_thread.run_sync(run))
    meter.record("simulated_large", time.perf_counter() - began)
    meter.record("simulated_large_memory", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)


async def messages_for_a_call(hosts) -> int:
    """Those that the controller sends and those that it receives."""
    from monarch_trio.testing import current_simulation

    from ..actors.plain import Adder

    async with (
        hosts.spawn_procs({"gpus": PROCS_ON_A_HOST}) as procs,
        procs.spawn("adders", Adder) as adders,
    ):
        before = current_simulation().statistics()
        verify((await adders.successor.call(2)).values(), [3] * len(procs))
        after = current_simulation().statistics()
    sent = after.controller_sent - before.controller_sent
    return sent + after.controller_received - before.controller_received
