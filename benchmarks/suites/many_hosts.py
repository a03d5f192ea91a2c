"""Work through host daemons on 127.0.0.1, without TLS and with it. Monarch uses plain TCP."""

import time

from .. import steps, usage
from ..sides import OURS, Side
from ..sides.daemons import current_daemons
from ..workload import Meter, Row, Unit, verify, workload

MIB = 2**20
IN_FLIGHT = 1_000
CASTS = 2_000
SHAPES = [(1, 1), (1, 8), (1, 32), (2, 8), (4, 8), (4, 1)]
COSTED_CALLS = 500


def message_rows(scheme: str, by: float) -> list[Row]:
    return [
        Row(f"{scheme}_call_one", f"{scheme}: call_one", Unit.SECONDS, by=by),
        Row(f"{scheme}_call_8", f"{scheme}: call on 8 procs", Unit.SECONDS, by=by),
        Row(f"{scheme}_in_flight", f"{scheme}: 1,000 calls in flight", Unit.PER_SECOND, by=3),
        Row(f"{scheme}_casts", f"{scheme}: casts to one actor", Unit.PER_SECOND, by=3),
    ]


def tensor_rows(scheme: str, *, one: float, eight: float, read: float) -> list[Row]:
    return [
        Row(f"{scheme}_argument", f"{scheme}: 64 MiB tensor as argument", Unit.SECONDS, by=one),
        Row(f"{scheme}_result", f"{scheme}: 64 MiB tensor as result", Unit.SECONDS, by=one),
        Row(f"{scheme}_to_8", f"{scheme}: 16 MiB tensor to 8 procs", Unit.SECONDS, by=eight),
        Row(f"{scheme}_buffer", f"{scheme}: 64 MiB remote buffer read", Unit.SECONDS, by=read),
    ]


@workload(*message_rows("ws", by=2))
async def ws_messages(side: Side, meter: Meter) -> None:
    await measure_messages(side, meter, "ws")


@workload(*message_rows("wss", by=1.5))
async def wss_messages(side: Side, meter: Meter) -> None:
    await measure_messages(side, meter, "wss")


@workload(*tensor_rows("ws", one=4, eight=6, read=2), uses_torch=True)
async def ws_tensors(side: Side, meter: Meter) -> None:
    await measure_tensors(side, meter, "ws")


@workload(*tensor_rows("wss", one=2, eight=4, read=1), uses_torch=True)
async def wss_tensors(side: Side, meter: Meter) -> None:
    await measure_tensors(side, meter, "wss")


async def measure_messages(side: Side, meter: Meter, scheme: str) -> None:
    from ..actors.plain import Adder

    async with current_daemons().attach(scheme) as hosts:
        async with side.actors(hosts, Adder, 1) as adder:
            await meter.latency(f"{scheme}_call_one", steps.call_one(side, adder))
            calls = steps.calls_in_flight(side, adder, IN_FLIGHT)
            await meter.rate(f"{scheme}_in_flight", calls, IN_FLIGHT)
            await meter.rate(f"{scheme}_casts", steps.casts(side, adder, CASTS), CASTS)
        if meter.wants(f"{scheme}_call_8"):
            async with side.actors(hosts, Adder, 8) as adders:
                await meter.latency(f"{scheme}_call_8", steps.call(side, adders))


async def measure_tensors(side: Side, meter: Meter, scheme: str) -> None:
    from ..actors.buffers import Lender
    from ..actors.tensors import Payload, Summer

    large = Payload(64 * MIB)
    async with current_daemons().attach(scheme) as hosts:
        if meter.wants(f"{scheme}_argument", f"{scheme}_result"):
            async with side.actors(hosts, Summer, 1) as summer:
                await side.reply(summer.prepare.call_one(64 * MIB))
                await meter.latency(f"{scheme}_argument", steps.send_tensor(side, summer, large))
                await meter.latency(f"{scheme}_result", steps.fetch_tensor(side, summer, large))
        if meter.wants(f"{scheme}_to_8"):
            async with side.actors(hosts, Summer, 8) as summers:
                step = steps.send_tensor_to_all(side, summers, Payload(16 * MIB))
                await meter.latency(f"{scheme}_to_8", step)
        if meter.wants(f"{scheme}_buffer"):
            async with side.actors(hosts, Lender, 1) as lender:
                buffer = await side.reply(lender.lend.call_one(64 * MIB))
                await meter.latency(f"{scheme}_buffer", read_buffer(side, buffer, large))


def read_buffer(side: Side, buffer, payload):
    target = payload.marked(0).clone()

    async def step(_):
        target[0] = target[-1] = -1  # so that a read which does nothing is caught
        await side.reply(buffer.read_into(target))
        verify(target.sum().item(), payload.expected_sum(0))

    return step


def cost_row(hosts: int, procs: int) -> Row:
    title = f"controller's CPU time for a call, hosts x procs = {hosts} x {procs}"
    return Row(f"cost_{hosts}x{procs}", title, Unit.SECONDS)


@workload(*(cost_row(*shape) for shape in SHAPES), sides=(OURS,), rounds=1)
async def controller_cost(side: Side, meter: Meter) -> None:
    """The controller's machine pays for the controller and for the daemon that holds its links."""
    from ..actors.plain import Adder

    async with current_daemons().attach("ws", max(hosts for hosts, _ in SHAPES)) as every_host:
        ours = [each for each in usage.whole_tree() if "--listen" not in " ".join(each.cmdline())]
        for hosts, procs in SHAPES:
            if meter.wants(row := cost_row(hosts, procs).name):
                some_hosts = every_host.slice(hosts=slice(hosts))
                async with side.actors(some_hosts, Adder, procs) as adders:
                    meter.record(row, await cpu_seconds_per_step(steps.call(side, adders), ours))


async def cpu_seconds_per_step(step, processes) -> float:
    # psutil counts in ticks of 10 ms. These are the clocks that clock_getcpuclockid(3) gives.
    clocks = [~process.pid << 3 | 2 for process in processes]
    await step(0)
    before = sum(map(time.clock_gettime, clocks))
    for number in range(COSTED_CALLS):
        await step(number)
    return (sum(map(time.clock_gettime, clocks)) - before) / COSTED_CALLS
