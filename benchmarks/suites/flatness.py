"""Growth in memory and descriptors over long use, summed over the controller and all below it."""

from .. import steps, usage
from ..sides import OURS, Side
from ..workload import Meter, Row, Step, Unit, workload

STEPS, WARM_UP_STEPS = 1_000, 50
CALLS_PER_STEP = 1_000
SETTLE_SECONDS = 0.5
# The allocator takes memory in arenas of 1 MiB, so a flat process can still gain a few.
SLACK = 4 * 2**20


@workload(
    Row("calls_memory", "memory gained over a million calls", Unit.BYTES, at_most=SLACK),
    Row("calls_descriptors", "descriptors gained over a million calls", Unit.COUNT, at_most=0),
    Row("spawns_memory", "memory gained over a thousand spawns", Unit.BYTES, at_most=SLACK),
    Row("spawns_descriptors", "descriptors gained over a thousand spawns", Unit.COUNT, at_most=0),
    sides=(OURS,),
    rounds=1,
    by_default=False,
)
async def flatness(side: Side, meter: Meter) -> None:
    from ..actors.plain import Adder

    async with side.local_hosts() as hosts:
        async with side.actors(hosts, Adder, 1) as adder:
            calls = steps.calls_in_flight(side, adder, CALLS_PER_STEP)
            await measure_growth(side, meter, "calls_memory", "calls_descriptors", calls)

        async def spawn(number):
            async with side.actors(hosts, Adder, 1) as adder:
                await steps.call_one(side, adder)(number)

        await measure_growth(side, meter, "spawns_memory", "spawns_descriptors", spawn)


async def measure_growth(
    side: Side, meter: Meter, memory_row: str, descriptors_row: str, step: Step
) -> None:
    if meter.wants(memory_row, descriptors_row):
        memory_before, descriptors_before = await usage_after(side, step, WARM_UP_STEPS)
        memory, descriptors = await usage_after(side, step, STEPS)
        meter.record(memory_row, memory - memory_before)
        meter.record(descriptors_row, descriptors - descriptors_before)


async def usage_after(side: Side, step: Step, count: int) -> tuple[int, int]:
    for number in range(count):
        await step(number)
    await side.sleep(SETTLE_SECONDS)
    tree = usage.whole_tree()
    return usage.resident_bytes(tree), usage.descriptors(tree)
