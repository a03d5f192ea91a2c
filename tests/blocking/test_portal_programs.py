"""Portals in whole processes: scripts, and the listings of the manual."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

MANUAL = (Path(__file__).parents[2] / "docs" / "notebooks.md").read_text()
LISTINGS = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", MANUAL, re.DOTALL)

NEVER_CLOSED = """
import os, trio
from monarch_trio import Actor, HostMesh, endpoint
from monarch_trio.blocking import Portal

class Worker(Actor):
    @endpoint
    async def work(self, seconds: float) -> None:
        print("working", os.getpid())
        await trio.sleep(seconds)
        print("finished")

    def __cleanup__(self, exc):
        print("cleaned up")

portal = Portal()
procs = portal.enter(portal.enter(HostMesh.local()).spawn_procs())
worker = portal.enter(procs.spawn("worker", Worker))
"""


def start(program):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", program], text=True, **pipes)


def run(program):
    with start(program) as process:
        return *process.communicate(), process.returncode


def test_every_listing_shows_its_output():
    assert len(LISTINGS) == MANUAL.count("```python") > 0


@pytest.mark.parametrize(("program", "output"), LISTINGS, ids=range(len(LISTINGS)))
def test_a_listing_of_the_manual(program, output):
    assert run(program) == (output, "", 0)


def test_a_script_that_just_ends_waits_for_its_casts():
    stdout, stderr, status = run(NEVER_CLOSED + "worker.work.broadcast(0.2)")
    assert (stderr, status) == ("", 0)
    assert re.search("finished\n.*cleaned up\n$", stdout)
    assert not psutil.pid_exists(int(re.search(r"working (\d+)", stdout)[1]))


def test_a_script_that_raises_abandons_its_casts():
    stdout, stderr, status = run(NEVER_CLOSED + "worker.work.broadcast(3600); 1 / 0")
    assert status == 1
    assert stdout.endswith("cleaned up\n")
    assert stderr.count("Traceback") == 1
    assert stderr.endswith("ZeroDivisionError: division by zero\n")


def test_a_mistake_at_a_prompt_does_not_abandon_casts_at_exit():
    command = [sys.executable, "-i", "-c", NEVER_CLOSED]
    typed = "1 / 0\nworker.work.broadcast(0.2)\n"
    done = subprocess.run(command, input=typed, capture_output=True, text=True, check=True)
    assert "ZeroDivisionError" in done.stderr
    assert re.search("finished\n.*cleaned up\n$", done.stdout)


def test_a_failure_that_is_found_at_exit_is_printed():
    _, stderr, _ = run(NEVER_CLOSED + "worker.work.broadcast(-1)")
    assert stderr.count("a cast to Worker.work() raised ValueError") == 1


def test_one_ctrl_c_ends_a_script():
    with start(NEVER_CLOSED + "portal.run(worker.work.call, 3600)") as script:
        pid = int(script.stdout.readline().split()[-1])
        script.send_signal(signal.SIGINT)
        stdout, stderr = script.communicate()
    assert stdout.endswith("cleaned up\n")
    assert stderr.count("Traceback") == 1
    assert stderr.endswith("KeyboardInterrupt\n")
    assert not psutil.pid_exists(pid)
