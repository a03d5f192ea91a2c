"""Messages to one actor on this machine."""

from .. import steps
from ..sides import Side
from ..workload import Meter, Row, Unit, workload

IN_FLIGHT = 1_000
CASTS = 2_000
RECORDS = 10_000


@workload(
    Row("call_one", "call_one, async endpoint", Unit.SECONDS, by=4),
    Row("in_flight", f"{IN_FLIGHT:,} calls in flight to one actor", Unit.PER_SECOND, by=4),
    Row("casts", "casts to one actor", Unit.PER_SECOND, by=3),
)
async def one_actor(side: Side, meter: Meter) -> None:
    from ..actors.plain import Adder

    async with side.local_hosts() as hosts, side.actors(hosts, Adder, 1) as adder:
        await meter.latency("call_one", steps.call_one(side, adder))
        await meter.rate("in_flight", steps.calls_in_flight(side, adder, IN_FLIGHT), IN_FLIGHT)
        await meter.rate("casts", steps.casts(side, adder, CASTS), CASTS)


@workload(Row("call_one_def", "call_one, def endpoint", Unit.SECONDS, by=3))
async def one_sync_actor(side: Side, meter: Meter) -> None:
    from ..actors.plain import SyncAdder

    async with side.local_hosts() as hosts, side.actors(hosts, SyncAdder, 1) as adder:
        await meter.latency("call_one_def", steps.call_one(side, adder))


@workload(
    Row("dataclasses_annotated", f"{RECORDS:,} dataclass records, annotated", Unit.SECONDS, by=1),
    Row("dataclasses_bare", f"{RECORDS:,} dataclass records, not annotated", Unit.SECONDS, by=1),
    Row("dicts_annotated", f"{RECORDS:,} dict records, annotated", Unit.SECONDS, by=1),
    Row("dicts_bare", f"{RECORDS:,} dict records, not annotated", Unit.SECONDS, by=1),
)
async def records(side: Side, meter: Meter) -> None:
    from ..actors.records import Reader, Record, digest_dicts

    dicts = [{"id": n, "name": f"record {n}", "score": n / 4} for n in range(RECORDS)]
    objects = [Record(**fields) for fields in dicts]
    digest = digest_dicts(dicts)
    async with side.local_hosts() as hosts, side.actors(hosts, Reader, 1) as reader:
        for row, endpoint, argument in [
            ("dataclasses_annotated", reader.annotated_objects, objects),
            ("dataclasses_bare", reader.bare_objects, objects),
            ("dicts_annotated", reader.annotated_dicts, dicts),
            ("dicts_bare", reader.bare_dicts, dicts),
        ]:
            await meter.latency(row, steps.send_records(side, endpoint, argument, digest))
