"""A system and its workers, started by the real commands."""

import os
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest
import trio

from monarch_trio import Actor, current_rank, endpoint, this_host
from monarch_trio._network.keys import Key
from monarch_trio.pool import System
from monarch_trio.spmd._group import _place_on_machine


class Resident(Actor):
    @endpoint
    async def where(self):
        return this_host().labels.get("name"), dict(current_rank())

    @endpoint
    async def gpu(self):
        return _place_on_machine()

    @endpoint
    async def pid(self):
        return os.getpid()

    @endpoint
    async def look_up(self, module):
        return __import__(module).VALUE


class Cluster:
    def __init__(self, cleanup, key, listen):
        self._cleanup = cleanup
        self.key = key
        self.process = self.start(
            "system", f"--listen={listen}", "--world-eviction-timeout-in-sec=1"
        )
        self.url = self.process.stdout.readline().strip()
        self.system = System(self.url, key=key)

    def start(self, *arguments, **options):
        process = subprocess.Popen(
            [sys.executable, "-m", "monarch_trio", *map(str, arguments), "--key", self.key],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.terminate)
        return process

    def start_worker(self, proc_id, *arguments):
        world = proc_id.partition("[")[0]
        options = [f"--world-id={world}", f"--proc-id={proc_id}", f"--bootstrap-addr={self.url}"]
        return self.start("worker", "--no-preload", *options, *arguments)

    def join(self, proc_id, *arguments):
        worker = self.start_worker(proc_id, *arguments)
        worker.url = worker.stdout.readline().strip()
        assert worker.url, worker.stderr.read()
        return worker

    async def states_until_forgotten(self, world):
        """The states through which a world goes from now on."""
        states = {}
        while found := (await self.system.snapshot()).get(world):
            states[found.state] = found
            await trio.sleep(0.02)
        return states


@pytest.fixture
def cluster(tmp_path, request):
    Key.generate().save(tmp_path / "key")
    with ExitStack() as cleanup:
        yield Cluster(cleanup, tmp_path / "key", getattr(request, "param", "ws://127.0.0.1:0"))


def outcome(process):
    errors = process.communicate(timeout=60)[1]
    return process.returncode, errors


def daemon_of(process):
    [daemon] = psutil.Process(process.pid).children()
    return daemon


async def eventually(check):
    with trio.fail_after(60):
        while not await check():  # noqa: ASYNC110
            await trio.sleep(0.02)
