"""Sizes and shapes that nothing was tuned for, by every route that a call can take."""

import os
import time
import zlib

from .. import steps
from ..sides import OURS, SIDE_VARIABLE, SIDES, Side
from ..sides.daemons import current_daemons
from ..workload import Meter, Row, Unit, Workload, verify

KIB, MIB, GIB = 2**10, 2**20, 2**30
ROUTES = ("local", "blocking", "ws", "wss")
SIZES = {"1 B": 1, "4 KiB": 4 * KIB, "60 KiB": 60 * KIB, "256 KiB": 256 * KIB, "8 MiB": 8 * MIB}
SHAPES = {
    "deep": "a record nested 100 deep",
    "bushy": "a tree of 9,841 records",
    "floats": "a list of 100,000 floats",
    "counts": "a dict of 100,000 entries",
}
SENDERS, CASTS_EACH = 16, 500
STATE_DICT_TENSORS = 2_000
# A proc of Monarch's takes 65 MiB, so the largest mesh is measured on our side alone.
PROC_COUNTS = {1: SIDES, 2: SIDES, 32: SIDES, 256: (OURS,)}


def open_hosts(side: Side, route: str):
    return current_daemons().attach(route) if route.startswith("ws") else side.local_hosts()


def side_for(route: object, side: Side) -> Side:
    """Monarch is always called through its blocking interface, which is its quicker one."""
    if route != "blocking" or os.environ[SIDE_VARIABLE] != OURS:
        return side
    from ..sides.portal import ThroughPortal

    return ThroughPortal()


async def values(route: str, side: Side, meter: Meter) -> None:
    from ..actors.shapes import Digester, Tree

    async with open_hosts(side, route) as hosts, side.actors(hosts, Digester, 1) as digester:
        cases = {}
        for size in SIZES.values():
            data = bytes(number % 251 for number in range(size))
            cases[f"bytes_{size}"] = digester.checksum, data, zlib.crc32(data)
        for name, tree in {"deep": Tree.grow(100, 1), "bushy": Tree.grow(8, 3)}.items():
            cases[name] = digester.sum_tree, tree, tree.total()
        floats = [number / 4 for number in range(100_000)]
        cases["floats"] = digester.sum_floats, floats, sum(floats)
        counts = {f"word {number}": number for number in range(100_000)}
        cases["counts"] = digester.sum_values, counts, sum(counts.values())
        for name, case in cases.items():
            await meter.latency(f"{route}_{name}", steps.send_records(side, *case))


async def tensors(route: str, side: Side, meter: Meter) -> None:
    import torch

    from ..actors.shapes import Digester

    async with open_hosts(side, route) as hosts, side.actors(hosts, Digester, 1) as digester:
        many = {
            f"layer.{number}.weight": torch.ones(16, 16) for number in range(STATE_DICT_TENSORS)
        }
        for name, state in {
            "state_dict": many,
            "tensor_1_mib": {"weight": torch.ones(MIB // 8, dtype=torch.int64)},
            "tensor_1_gib": {"weight": torch.ones(GIB // 8, dtype=torch.int64)},
        }.items():
            total = float(sum(tensor.numel() for tensor in state.values()))
            step = steps.send_records(side, digester.sum_tensors, state, total)
            await meter.latency(f"{route}_{name}", step)


async def senders(route: str, side: Side, meter: Meter) -> None:
    from ..actors.plain import Adder
    from ..actors.shapes import Sender

    async with (
        open_hosts(side, route) as hosts,
        side.actors(hosts, Adder, 1) as adder,
        side.actors(hosts, Sender, SENDERS) as mesh,
    ):

        async def step(_):
            await side.reply(mesh.send.call(adder, CASTS_EACH))
            verify(await side.reply(adder.take_total.call_one()), SENDERS * sum(range(CASTS_EACH)))

        await meter.rate(f"{route}_senders", step, SENDERS * CASTS_EACH)


async def procs(count: int, side: Side, meter: Meter) -> None:
    from ..actors.plain import Adder

    starting = time.perf_counter()
    async with side.local_hosts() as hosts:
        async with side.actors(hosts, Adder, count) as adders:
            await steps.call(side, adders)(0)
            meter.record(f"start_{count}", time.perf_counter() - starting)
            await meter.latency(f"call_{count}", steps.call(side, adders))
            stopping = time.perf_counter()
        meter.record(f"stop_{count}", time.perf_counter() - stopping)


def variant(run, argument, rows: dict[str, str], unit=Unit.SECONDS, **options) -> Workload:
    async def bound(side: Side, meter: Meter) -> None:
        await run(argument, side_for(argument, side), meter)

    bound.__name__ = f"shapes_{run.__name__}_{argument}"
    all_rows = tuple(Row(name, title, unit) for name, title in rows.items())
    return Workload(bound, all_rows, rounds=1, by_default=False, **options)


def by_route(run, rows: dict[str, str], **options) -> list[Workload]:
    return [
        variant(run, route, {f"{route}_{n}": f"{route}: {t}" for n, t in rows.items()}, **options)
        for route in ROUTES
    ]


def procs_rows(count: int) -> dict[str, str]:
    verbs = {"start": "from nothing to a first reply from", "call": "call on", "stop": "stop"}
    return {f"{name}_{count}": f"{verb} {count} procs" for name, verb in verbs.items()}


TENSOR_ROWS = {
    "state_dict": f"a state dict of {STATE_DICT_TENSORS:,} small tensors",
    "tensor_1_mib": "1 MiB tensor",
    "tensor_1_gib": "1 GiB tensor",
}

WORKLOADS = [
    *by_route(values, {f"bytes_{size}": f"{n} of bytes" for n, size in SIZES.items()} | SHAPES),
    *by_route(tensors, TENSOR_ROWS, uses_torch=True),
    *by_route(senders, {"senders": f"casts from {SENDERS} procs to one"}, unit=Unit.PER_SECOND),
    *(variant(procs, n, procs_rows(n), sides=sides) for n, sides in PROC_COUNTS.items()),
]
