"""One Ctrl-C or SIGTERM saves at a step boundary, and exits."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from toy_trainers import Config, open_toy


def interrupt(folder, send, number, *options):
    """Signal a controller once it has logged a step. Return its status and standard error."""
    command = [sys.executable, Path(__file__).with_name("interrupted_run.py"), folder, *options]
    log = folder / "run/metrics.jsonl"
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, process_group=0
    ) as controller:
        try:
            while controller.poll() is None and not (log.exists() and log.stat().st_size):
                time.sleep(0.02)
            family = psutil.Process(controller.pid).children(recursive=True)
            send(controller.pid, number)
            _, errors = controller.communicate(timeout=30)
        finally:
            controller.kill()
    assert not [process for process in family if process.is_running()]
    return controller.returncode, errors


@pytest.mark.parametrize(
    ("send", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)], ids=["^C", "TERM"]
)
def test_a_signal_saves_a_step_that_resumes_exactly(one_host, tmp_path, send, number):
    status, errors = interrupt(tmp_path, send, number)
    assert status == 128 + number, errors
    stopped_at = int(re.fullmatch(r"stopped at step (\d+), saved in .*/run\n", errors)[1])
    assert (tmp_path / "run/metrics.jsonl").read_text().count("\n") == stopped_at

    async def go_on(hosts, config):
        async with open_toy(hosts, config) as run:
            await anext(run.steps(stopped_at + 2, every=10**9))
            return run.resumed_from, (await run.trainers.everything.call()).values()

    resumed_from, weights = one_host.run(lambda hosts: go_on(hosts, Config(tmp_path)))
    assert resumed_from == stopped_at
    assert (0, weights) == one_host.run(lambda hosts: go_on(hosts, Config()))


def test_a_step_that_never_ends_does_not_hold_up_the_exit(tmp_path):
    status, errors = interrupt(tmp_path, os.killpg, signal.SIGINT, "stuck")
    assert (status, errors) == (130, "could not save within 0.5 s before leaving\n")
