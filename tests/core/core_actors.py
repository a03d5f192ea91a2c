"""Actors that do as a test says. Procs import this module, so it must not import pytest."""

import inspect
import os
import subprocess
import sys

import trio

from monarch_trio import Actor, context, current_rank, endpoint, open_port


async def wait_at_gate(port):
    """Send a gate to the port, and wait until the test opens it."""
    gate, opened = open_port(once=True)
    async with port:
        await port.send(gate)
    await opened.receive()


def rank_at_spawn():
    return context().actor_instance.rank.rank


async def fail_in_the_background(error):
    async def fail():
        raise error

    context().nursery.start_soon(fail)


def start_stray():
    """Start a process that leaves its session, loses its parent and ignores SIGTERM."""
    command = ["setsid", "sh", "-c", "trap '' TERM; sleep 600 >/dev/null & echo $!"]
    return int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def hold_the_gil(seconds):
    import ctypes

    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def spin_for_ever():
    import signal

    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.write(sys.__stdout__.fileno(), b"spinning\n")
    while True:
        hold_the_gil(600)


class Probe(Actor):
    """Lives on its proc's loop."""

    def __init__(self):
        self.notes = []

    @endpoint
    async def echo(self, value):
        return value

    @endpoint
    async def rank(self):
        return current_rank().rank

    @endpoint
    async def note(self, value, padding=None):
        self.notes.append(value)

    @endpoint
    async def recall(self):
        return self.notes

    @endpoint
    async def fail(self, error):
        raise error

    @endpoint
    async def stall(self, port):
        try:
            await wait_at_gate(port)
        except trio.Cancelled:
            self.notes.append("cancelled")
            raise

    @endpoint
    async def run(self, function, *args):
        result = function(*args)
        return await result if inspect.isawaitable(result) else result

    @endpoint
    async def act(self, function, *args):
        return await self._act(function, args)

    @endpoint(concurrent=True)
    async def act_concurrently(self, function, *args):
        return await self._act(function, args)

    @endpoint(explicit_response_port=True)
    async def act_with_port(self, port, function, *args):
        await self._act(function, (port, *args))

    async def _act(self, function, args):
        result = function(self, *args)
        return await result if inspect.isawaitable(result) else result


class ThreadProbe(Actor):
    """Lives on a thread of its own."""

    def __init__(self):
        self.notes = []

    @endpoint
    def echo(self, value):
        return value

    @endpoint
    def rank(self):
        return current_rank().rank

    @endpoint
    def note(self, value, padding=None):
        self.notes.append(value)

    @endpoint
    def recall(self):
        return self.notes

    @endpoint
    def fail(self, error):
        raise error

    @endpoint
    def stall(self, port):
        context().run(wait_at_gate, port)
        self.notes.append("finished")

    @endpoint
    def run(self, function, *args):
        if inspect.iscoroutinefunction(function):
            return context().run(function, *args)
        return function(*args)


class Mortal(Probe):
    """Tells a port of its cleanup."""

    def __init__(self, port):
        super().__init__()
        self.port = port

    async def __cleanup__(self, exc):
        async with self.port:
            await self.port.send((context().actor_instance.name, exc, self.notes))
