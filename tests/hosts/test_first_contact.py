"""Trouble on the network just as two hosts first dial each other, at every step of that."""

import pytest
import trio
from host_actors import Probe

from monarch_trio.testing import DropConnection, Partition, Simulation, current_simulation


@pytest.mark.parametrize(
    "fault",
    [DropConnection(0, 1), DropConnection(0, 1, silently=True), Partition(0, 1, seconds=6)],
    ids=repr,
)
def test_the_first_dial_bears_what_a_trunk_would(fault):
    async def program(hosts):
        async with hosts.spawn_procs() as procs, procs.spawn("probes", Probe) as probes:
            first, second = probes.slice(hosts=0), probes.slice(hosts=1)
            async with first.ask.stream(second, "there") as replies:
                await trio.sleep(delay)
                current_simulation().inject(fault)
                assert await anext(replies) == "there"
            await trio.sleep(30)  # for any trunk that was left behind to run out
            assert await second.ask.call_one(first, "back") == "back"

    for step in range(16):
        delay = step / 1500
        Simulation(hosts=2, seed=step).run(program)
