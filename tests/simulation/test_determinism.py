"""One seed gives one run."""

import gc
import os
import random
import subprocess
import sys
import threading
import time

import psutil
import pytest
import toy_programs
import trio
from toy_programs import count_to, trace

from monarch_trio.testing import DropConnection, Simulation
from monarch_trio.testing._determinism import seeded_scheduler


@pytest.mark.parametrize("hash_seed", ["1", "2"])
def test_a_seed_gives_one_trace_in_another_process_with_other_hashes(hash_seed):
    command = [sys.executable, toy_programs.__file__, "5"]
    environment = os.environ | {"PYTHONHASHSEED": hash_seed}
    theirs = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert theirs.stdout == "".join(f"{trace(seed)}\n" for seed in range(5))
    assert theirs.stdout.count("FAULT") == 10


def test_other_seeds_explore_other_schedules():
    async def race(hosts):
        async with toy_programs.open_logs(hosts) as logs, logs.add.stream(0) as replies:
            async for _ in replies:
                pass

    orders = set()
    for seed in range(12):
        (simulation := Simulation(seed=seed)).run(race)
        lines = simulation.timeline().splitlines()
        orders.add(tuple(line.split(maxsplit=2)[2] for line in lines if "returned" in line))
    assert len(orders) > 6


def test_trios_private_names_still_decide_the_order_of_tasks():
    async def race():
        order = []

        async def run(number):
            order.append(number)

        async with trio.open_nursery() as nursery:
            for number in range(20):
                nursery.start_soon(run, number)
        return order

    def order_with(seed):
        with seeded_scheduler(seed):
            return trio.run(race)

    assert order_with(1) == order_with(1) != order_with(2)
    assert order_with(1) not in (list(range(20)), list(reversed(range(20))))


def test_a_run_leaves_the_interpreter_as_it_was():
    def state():
        return random.getstate(), gc.isenabled(), time.sleep, set(threading.enumerate())

    before = state()
    trace(0)
    assert state() == before


@pytest.mark.parametrize("seed", range(3))
def test_hosts_resume_and_keep_their_leases_with_no_process_or_thread(seed):
    async def program(hosts):
        before = set(threading.enumerate()), set(psutil.Process().children())
        async with toy_programs.open_logs(hosts) as logs:
            await trio.sleep(100)
            entries = await count_to(hosts, 20)
            assert len(await logs.read.call()) == 6
            assert set(threading.enumerate()) <= before[0]
            assert set(psutil.Process().children()) <= before[1]
        return entries

    faults = [DropConnection("controller", host, at=150 + 20 * host) for host in range(3)]
    simulation = Simulation(3, seed=seed, faults=faults)
    assert simulation.run(program) == [list(range(20))] * 6
    assert simulation.statistics().faults == 3
    assert simulation.statistics().seconds > 100


@pytest.mark.parametrize("limiter", [None, trio.CapacityLimiter(1)], ids=["default", "its own"])
def test_a_free_running_thread_is_refused(limiter):
    async def program(hosts):
        await trio.to_thread.run_sync(print, limiter=limiter)

    with pytest.raises(RuntimeError, match="cannot be used in a simulation"):
        Simulation().run(program)
    assert trio.run(trio.to_thread.run_sync, int) == 0
