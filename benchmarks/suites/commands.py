"""The command line, from starting a command to its answer."""

import sys
import tempfile
from pathlib import Path

import trio

from ..sides import OURS, Side
from ..sides.daemons import current_daemons
from ..workload import Meter, Row, Unit, verify, workload

PROCS = 32


async def command(*arguments) -> str:
    line = [sys.executable, "-m", "monarch_trio", *arguments]
    return (await trio.run_process(line, capture_stdout=True)).stdout.decode()


@workload(
    Row("command_keygen", "monarch-trio keygen", Unit.SECONDS),
    Row("command_host", "keygen, host, attach and detach", Unit.SECONDS),
    Row("command_status", f"monarch-trio status, {PROCS} procs", Unit.SECONDS),
    Row("command_stacks", f"monarch-trio stacks, {PROCS} procs", Unit.SECONDS),
    sides=(OURS,),
    rounds=1,
    by_default=False,
)
async def commands(side: Side, meter: Meter) -> None:
    from monarch_trio.admin import serve_admin

    from ..actors.plain import Adder

    async def attach(_):
        async with current_daemons().attach("wss") as hosts:
            verify(len(hosts), 1)

    def ask(name):
        async def step(_):
            verify(bool(await command(name)), True)

        return step

    with tempfile.TemporaryDirectory() as folder:
        await meter.latency("command_keygen", lambda n: command("keygen", Path(folder, str(n))))
    await meter.latency("command_host", attach)
    async with side.local_hosts() as hosts, side.actors(hosts, Adder, PROCS), serve_admin([hosts]):
        await meter.latency("command_status", ask("status"))
        await meter.latency("command_stacks", ask("stacks"))
