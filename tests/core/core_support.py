"""What the tests of the core share on the controller's side."""

import contextlib
import os
import secrets
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
import trio
from core_actors import Probe, ThreadProbe

from monarch_trio import open_port

on_both_engines = pytest.mark.parametrize("cls", [Probe, ThreadProbe])

PRELUDE = """
import os, signal, sys
import trio
from core_actors import *
from monarch_trio import *

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
"""


def procs_on(hosts, count=1, **options):
    """Procs with the one dimension ``gpus``, on the first host."""
    host = hosts.flatten("hosts").slice(hosts=0)
    return host.spawn_procs({"gpus": count}, **{"preload": [], **options})


@contextlib.asynccontextmanager
async def spawned(hosts, cls=Probe, *args, count=1, **options):
    async with (
        procs_on(hosts, count, **options) as procs,
        procs.spawn("probes", cls, *args) as mesh,
    ):
        yield mesh


@contextlib.asynccontextmanager
async def stalled(mesh):
    """Keep every rank inside one message for the length of the block."""
    port, receiver = open_port(senders=len(mesh))
    await mesh.stall.cast(port)
    gates = await drain(receiver)
    yield
    for gate in gates:
        await gate.send(None)


async def drain(receiver):
    return [value async for value in receiver]


async def eventually(condition):
    """Wait for something that sets no event. The test's own time limit bounds this."""
    while not condition():  # noqa: ASYNC110
        await trio.sleep(0.01)


def is_gone(pid):
    """Whether a process has ended and been reaped."""
    return not Path(f"/proc/{pid}").exists()


def descendants():
    return set(psutil.Process().children(recursive=True))


class Program:
    """A script that runs as a controller. Whatever it starts inherits a mark."""

    def __init__(self, source, folder, prelude=PRELUDE):
        (folder / "script.py").write_text(prelude + textwrap.dedent(source))
        self._mark = secrets.token_hex(8)
        self.process = subprocess.Popen(
            [sys.executable, "-W", "error", folder / "script.py"],
            cwd=folder,
            env={**os.environ, "PROGRAM": self._mark, "PYTHONPATH": str(Path(__file__).parent)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def read_until(self, ending):
        for line in self.process.stdout:
            if line.rstrip().endswith(ending):
                return line
        pytest.fail(f"the script ended without printing {ending!r}:\n{self.process.stderr.read()}")

    def finish(self):
        """Return the exit status, and the rest of stdout and stderr."""
        stdout, stderr = self.process.communicate()
        return self.process.returncode, stdout, stderr

    def output(self):
        """Return the lines of a clean run."""
        status, stdout, stderr = self.finish()
        assert (status, stderr) == (0, ""), stderr
        return stdout.splitlines()

    def processes(self):
        everyone = psutil.process_iter(["environ"])
        return [
            each for each in everyone if (each.info["environ"] or {}).get("PROGRAM") == self._mark
        ]

    def close(self):
        leftovers = self.processes()
        for each in leftovers:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        with self.process:
            return leftovers
