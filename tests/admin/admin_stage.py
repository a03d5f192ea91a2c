"""Actors that get into every state, and a way to look at them."""

import ctypes
import json
import os
import signal
import threading
import time
import urllib.request
from types import SimpleNamespace

import trio

from monarch_trio import Actor, Settings, endpoint

SETTINGS = Settings(grace=0.2, terminate=0.1, probe=0.3, window=1 << 16)
PATIENCE = 60

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Player(Actor):
    @endpoint
    async def pid(self) -> int:
        return os.getpid()

    @endpoint
    async def work(self, seconds: float, padding: bytes = b"") -> None:
        await trio.sleep(seconds)

    @endpoint
    async def fail(self, message: str) -> None:
        raise ValueError(message)

    @endpoint
    async def fail_on_a_file(self, name: bytes) -> None:
        raise ValueError(os.fsdecode(name))

    @endpoint
    async def crash(self) -> None:
        os._exit(3)

    @endpoint
    async def wait_here(self) -> None:
        await trio.sleep_forever()

    @endpoint
    async def block_the_loop(self) -> None:
        time.sleep(3600)  # noqa: ASYNC251

    @endpoint
    async def hold_the_gil(self) -> None:
        keep_the_gil_for_ever()

    @endpoint(concurrent=True)
    async def overlap(self, seconds: float) -> None:
        await trio.sleep(seconds)

    @endpoint
    async def ask(self, other: "Player", after: "Gate") -> None:
        await after.meet.call_one()
        await other.pid.call_one()

    @endpoint
    async def hire(self, hosts) -> None:
        procs = await hosts.spawn_procs(name="hired procs", preload=[]).start()
        await procs.spawn("hired", Player).start()


class Neighbour(Actor):
    """Has a signal handler, threads and a child of its own, none of which a look may disturb."""

    @endpoint
    async def settle_in(self) -> None:
        self.disturbances = []
        signal.signal(signal.SIGWINCH, lambda *_: self.disturbances.append("handler"))
        if not (child := os.fork()):
            os._exit(ctypes.CDLL(None).pause())
        self.child, self.blocked = child, threading.Event()
        threading.Thread(target=self.sleep_in_c, daemon=True).start()
        threading.Thread(target=self.churn, daemon=True).start()

    def sleep_in_c(self):
        ctypes.CDLL(None).pause()
        self.disturbances.append("sleeper")

    def churn(self):
        def descend(depth):
            return list(map(descend, [depth - 1])) if depth else None

        self.blocked.wait()
        while self.blocked.is_set():
            descend(50)

    @endpoint
    async def block_until_written(self, pipe: str) -> list[str]:
        self.blocked.set()
        with open(pipe) as file:  # noqa: ASYNC230
            file.read()
        self.blocked.clear()
        if os.waitpid(self.child, os.WNOHANG)[0]:  # noqa: ASYNC222
            self.disturbances.append("child")
        return self.disturbances


class Gate(Actor):
    def __init__(self):
        self.arrived, self.open = 0, trio.Event()

    @endpoint(concurrent=True)
    async def meet(self) -> None:
        self.arrived += 1
        if self.arrived == 2:
            self.open.set()
        await self.open.wait()


class Threaded(Actor):
    @endpoint
    def spin(self) -> None:
        while True:
            pass

    @endpoint
    def doze(self) -> None:
        time.sleep(3600)

    @endpoint
    def hold_the_gil(self) -> None:
        keep_the_gil_for_ever()


def keep_the_gil_for_ever():
    libc = ctypes.PyDLL(None)
    mutex = ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    libc.pthread_mutex_lock(mutex)


def get(url, method="GET"):
    with _opener.open(urllib.request.Request(url, method=method), timeout=PATIENCE) as response:
        return response.read().decode()


async def fetch(url):
    return await trio.to_thread.run_sync(get, url, abandon_on_cancel=True)


async def fetch_json(url):
    return json.loads(await fetch(url), object_hook=lambda fields: SimpleNamespace(**fields))


async def look(url):
    """The status, with everything in it also by label in ``of``."""
    status = await fetch_json(f"{url}/status.json")
    procs = [*status.controllers, *(proc for host in status.hosts for proc in host.procs)]
    actors = [actor for proc in procs for actor in proc.actors]
    status.of = {each.label: each for each in (*status.hosts, *procs, *actors)}
    status.states = {label: each.state for label, each in status.of.items()}
    return status


async def eventually(observe, condition):
    seen = None
    with trio.move_on_after(PATIENCE):
        while not condition(seen := await observe()):  # noqa: ASYNC110
            await trio.sleep(0.05)
        return seen
    raise AssertionError(f"the last that was seen: {seen}")


async def look_until(url, states, condition=lambda status: True):
    """On a loaded machine any proc may seem stuck for a moment, so this waits for the states."""
    return await eventually(
        lambda: look(url), lambda now: states.items() <= now.states.items() and condition(now)
    )
