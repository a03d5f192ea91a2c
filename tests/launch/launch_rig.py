"""What the tests of the launchers share."""

import contextlib
import os
import subprocess
import sys
import time

import psutil
import trio

from monarch_trio import Actor, Settings, endpoint

PATIENT = Settings(handshake=30, liveness=60, grace=20)
"""With a lease this long, a prompt loss or exit cannot be the lease's doing."""

HOSTILE = 'a b\'; echo "$HOME" `id` $(id) \\ * %s é\nz'

_HOLDER = """
import os, signal, sys, trio
from monarch_trio import Settings, hosts_from_config

async def main():
    async with hosts_from_config("it", settings=Settings(handshake=30, liveness=60)) as hosts:
        async with hosts.spawn_procs(preload=[]) as procs:
            pids = (await procs._invoke("pids", lambda: (os.getpid(), os.getppid()))).values()
            if (fork := os.fork()) == 0:  # as a DataLoader's worker, which may outlive us
                try:
                    sys.stdin.read()
                finally:
                    os._exit(0)
            print(fork, *(pid for pair in pids for pid in pair), flush=True)
            await trio.sleep_forever()

signal.signal(signal.SIGINT, signal.default_int_handler)
trio.run(main)
"""


class Probe(Actor):
    @endpoint
    async def variable(self, name: str) -> str | None:
        return os.environ.get(name)

    @endpoint
    async def daemon(self) -> int:
        return os.getppid()

    @endpoint
    async def network(self) -> int:
        return os.stat("/proc/self/ns/net").st_ino

    @endpoint(concurrent=True)
    async def networks_of(self, others: "Probe") -> list[int]:
        return (await others.network.call()).values()


@contextlib.asynccontextmanager
async def probes_on(hosts):
    async with hosts.spawn_procs(preload=[]) as procs, procs.spawn("probes", Probe) as probes:
        yield probes


def network_of(host):
    return os.stat(f"/run/netns/{host.namespace}").st_ino


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition, seconds=40):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not come about"
        time.sleep(0.05)
    return result


async def eventually(condition):
    with trio.fail_after(40):
        while not (result := condition()):  # noqa: ASYNC110
            await trio.sleep(0.05)
    return result


def children_named(name):
    return [each for each in psutil.Process().children() if each.name() == name]


@contextlib.contextmanager
def controller_in(folder):
    """Run a controller on the hosts "it". It prints a fork's pid, then its procs' and daemons'."""
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-c", _HOLDER]
    with subprocess.Popen(command, cwd=folder, text=True, process_group=0, **pipes) as controller:
        try:
            yield controller
        finally:
            controller.kill()


def pids_of(controller):
    fork, *pids = map(int, (controller.stdout.readline() or controller.stderr.read()).split())
    return fork, pids


def assert_key_is_hidden(hosts, daemons, folder):
    """From the command lines and environments between us and the daemons, and from files."""
    key = hosts._whole._sources[0]
    secrets = [key.secret.hex(), key.private_key.splitlines()[1]]
    processes = [*psutil.Process().children(recursive=True), *map(psutil.Process, daemons)]
    texts = [path.read_text("latin-1") for path in folder.rglob("*") if path.is_file()]
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            texts += [*process.cmdline(), *process.environ().values()]
    assert any("--tethered" in text for text in texts)
    assert not [text for text in texts for secret in secrets if secret in text]
