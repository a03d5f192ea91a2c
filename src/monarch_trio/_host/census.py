"""What a daemon can tell of its procs without their help."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import trio

from .._linux import Usage
from .._runtime.meter import Activity
from .._wire import messages as wire

if TYPE_CHECKING:
    from .host import Host
    from .seam import Process


class ProcFacts(NamedTuple):
    address: str
    mesh: int
    mesh_name: str
    point: bytes
    restarts: int
    pid: int | None
    """None unless it is alive."""
    usage: Usage | None
    activities: list[Activity]
    cause: wire.Cause | None
    expected: bool
    ending: bool


def take_census(host: Host, source: str, census: wire.Census) -> None:
    facts = []
    for mesh, group in host.procs.groups.items():
        for spec in group.order.procs:
            address = group.order.placement.address(spec.rank)
            terminal, life = group.terminals[address], host.procs.lives.get(address)
            facts.append(
                ProcFacts(
                    address,
                    mesh,
                    group.order.name,
                    spec.point,
                    max(0, group.births[address] - 1),
                    life.process.pid if life else None,
                    life.process.usage() if life else None,
                    life.process.activities() if life else [],
                    terminal.cause,
                    terminal.expected,
                    group.ending,
                )
            )
    host.reply(source, census.id, facts)


async def dump_stacks(host: Host, source: str, order: wire.DumpStacks) -> None:
    dumps = {}

    async def dump(address: str, process: Process) -> None:
        dumps[address] = await process.dump_stacks(host.settings.probe)

    async with trio.open_nursery() as nursery:
        for address in order.procs:
            if life := host.procs.lives.get(address):
                nursery.start_soon(dump, address, life.process)
    host.reply(source, order.id, dumps)
