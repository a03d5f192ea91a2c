"""From SIGKILL to the first reply of the replacement. Each round is a mesh's first failure."""

import os
import signal
import time

from ..sides import SIDE_VARIABLE, Side, recovery
from ..workload import Meter, Row, Unit, verify, workload

TITLE = "from the kill of a proc to its replacement's reply"


@workload(Row("restart", TITLE, Unit.SECONDS, at_most=0.1))
async def plain_restart(side: Side, meter: Meter) -> None:
    from ..actors.plain import Adder

    meter.record("restart", await seconds_to_recover(side, Adder))


@workload(Row("restart_torch", f"{TITLE}, with torch", Unit.SECONDS, at_most=0.1), uses_torch=True)
async def torch_restart(side: Side, meter: Meter) -> None:
    from ..actors.torch_user import TorchUser

    meter.record("restart_torch", await seconds_to_recover(side, TorchUser))


async def seconds_to_recover(side: Side, cls: type) -> float:
    recovering = getattr(recovery, os.environ[SIDE_VARIABLE])
    async with side.local_hosts() as hosts, recovering(hosts, cls) as (actor, replacement_pid):
        victim = await side.reply(actor.pid.call_one())
        killed = time.perf_counter()
        os.kill(victim, signal.SIGKILL)
        verify(await replacement_pid() != victim, True)
        return time.perf_counter() - killed
