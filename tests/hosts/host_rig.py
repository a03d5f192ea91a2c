"""Daemons that are started by the real command, and a TCP relay to watch and spoil their links."""

import math
import os
import signal
import subprocess
import sys
import textwrap
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

import psutil
import pytest
import trio
from host_actors import Probe

from monarch_trio import HostMesh

COMMAND = [sys.executable, "-m", "monarch_trio"]
MiB = 1 << 20


def run_command(*args):
    return subprocess.run([*COMMAND, *map(str, args)], capture_output=True, text=True, timeout=60)


class Daemon:
    def __init__(self, cleanup, key, *args, on=None, command=COMMAND, **options):
        argv = [*command, "host", "--key", key, *args]
        self.process = subprocess.Popen(
            on.command(*argv) if on else argv,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )
        cleanup.enter_context(self.process)
        cleanup.callback(self.process.terminate)
        self.url = self.process.stdout.readline().strip()
        assert self.url, self.process.stderr.read()
        self.port = int(self.url.rpartition(":")[2])

    def family(self):
        """The ids of the daemon's processes, its procs among them."""
        below = psutil.Process(self.process.pid).children(recursive=True)
        return {self.process.pid, *(each.pid for each in below)}

    async def exit(self):
        """Wait for the daemon to end, and return its status and its stderr."""
        errors = await trio.to_thread.run_sync(self.process.stderr.read, abandon_on_cancel=True)
        return self.process.wait(), errors


@pytest.fixture(scope="session")
def key(tmp_path_factory):
    path = tmp_path_factory.mktemp("key") / "cluster.key"
    assert run_command("keygen", path).returncode == 0
    return path


@pytest.fixture
def start_daemon(key):
    with ExitStack() as cleanup:

        def start(*args, listen="127.0.0.1:0", **options):
            return Daemon(cleanup, key, *(["--listen", listen] if listen else []), *args, **options)

        yield start


@pytest.fixture(scope="session")
def daemons(key):
    """One on wss:// and one on ws://. Every test leaves them as it found them."""
    with ExitStack() as cleanup:
        urls = ["127.0.0.1:0", "ws://127.0.0.1:0"]
        yield [Daemon(cleanup, key, "--listen", url) for url in urls]


@asynccontextmanager
async def open_probes(urls, key, per_host=None, **options):
    async with (
        HostMesh.attach(urls, key=key, **options) as hosts,
        hosts.spawn_procs(per_host, preload=[]) as procs,
        procs.spawn("probes", Probe) as probes,
    ):
        yield probes


async def until(condition):
    """For what another process does without telling us."""
    with trio.fail_after(60):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.01)


def are_gone(pids):
    return not any(map(psutil.pid_exists, pids))


@asynccontextmanager
async def run_controller(folder, body, *args):
    """Run another controller, whose ``main`` has this body, until the block ends and kills it."""
    script = Path(folder) / "controller.py"
    header = "import sys, trio\nfrom host_actors import *\nfrom monarch_trio import *\n"
    main = textwrap.indent(textwrap.dedent(body), "    ")
    script.write_text(f"{header}async def main(*args):\n{main}\ntrio.run(main, *sys.argv[1:])\n")
    process = await trio.lowlevel.open_process(
        [sys.executable, "-u", script, *map(str, args)],
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parent)},
    )
    try:
        yield process
    finally:
        process.send_signal(signal.SIGKILL)
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stdout.aclose()


async def read_line(process):
    line = b""
    while not line.endswith(b"\n"):
        byte = await process.stdout.receive_some(1)
        assert byte, f"the output ended after {line!r}"
        line += byte
    return line.decode().strip()


class Relay:
    """Forwards a port on loopback to a daemon's."""

    def __init__(self, daemon, scheme=None):
        self.daemon = daemon
        self._scheme = scheme or daemon.url.partition(":")[0]
        self._connections = []
        self._open = trio.Event()
        self._open.set()
        self.sent = 0
        """Bytes to the daemon."""
        self.returned = bytearray()
        """What came from it."""
        self.active = 0
        """Open connections."""
        self.holding = trio.Event()
        """Set when `hold_bulk` or `freeze_at_answer` takes effect."""
        self._held_after = math.inf
        self._answers_left = math.inf

    async def serve(self, task_status):
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        port = listeners[0].socket.getsockname()[1]
        self.url = f"{self._scheme}://127.0.0.1:{port}"
        task_status.started(self)
        await trio.serve_listeners(self._forward, listeners)

    def cut(self):
        """Close every connection, losing what is on its way."""
        while self._connections:
            self._connections.pop().cancel()

    def freeze(self):
        """Forward nothing, and close nothing."""
        self._open = trio.Event()

    def freeze_at_answer(self, count):
        self._answers_left, self.holding = count, trio.Event()

    def thaw(self):
        self._open.set()

    def hold_bulk(self):
        """Stall each connection once it has carried 1 MiB to the daemon."""
        self._held_after = MiB

    def release_bulk(self):
        self._held_after = math.inf
        self.cut()

    async def _forward(self, near):
        self.active += 1
        with suppress(OSError):
            far = await trio.open_tcp_stream("127.0.0.1", self.daemon.port)
            async with far, trio.open_nursery() as nursery:
                self._connections.append(nursery.cancel_scope)
                nursery.start_soon(self._pump, near, far, True, nursery.cancel_scope)
                nursery.start_soon(self._pump, far, near, False, nursery.cancel_scope)
        self.active -= 1

    async def _pump(self, source, sink, outbound, connection):
        carried = 0
        with suppress(trio.BrokenResourceError):
            while data := await source.receive_some(MiB):
                if outbound:
                    self.sent += len(data)
                    carried += len(data)
                else:
                    self._note_answer(data)
                await self._open.wait()
                if carried > self._held_after:
                    self.holding.set()
                    await trio.sleep_forever()
                await sink.send_all(data)
        connection.cancel()

    def _note_answer(self, data):
        self.returned += data
        self._answers_left -= 1
        if self._answers_left == 0:
            self.freeze()
            self.holding.set()
