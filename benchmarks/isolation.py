"""Give every run a new process, and let nothing of it live on into the next."""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from .sides import SIDE_VARIABLE
from .workload import Workload

PROJECT = Path(__file__).resolve().parent.parent
PR_SET_CHILD_SUBREAPER = 36
RUN_SECONDS = 600
LINGER_SECONDS = 2


class RunFailed(Exception):
    """A run gave no figures."""


def adopt_orphans() -> None:
    """Keep all descendants below this process, where `end_descendants` finds them."""
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a subreaper")


def end_descendants() -> None:
    """Reap what a run left behind, killing whatever does not exit by itself."""
    while descendants := psutil.Process().children(recursive=True):
        _, lingering = psutil.wait_procs(descendants, timeout=LINGER_SECONDS)
        for process in lingering:
            print(f"killing leftover process {process.pid}", file=sys.stderr)
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def run_isolated(workload: Workload, side: str) -> dict[str, float]:
    """Run one round of `workload` on `side`, and return its figures by row."""
    with tempfile.TemporaryDirectory() as directory:
        figures, log = Path(directory, "figures.json"), Path(directory, "log")
        try:
            _run_controller([figures, workload.name, *(r.name for r in workload.rows)], side, log)
        except subprocess.SubprocessError as error:
            output = log.read_text(errors="replace")
            raise RunFailed(f"{output}\n{workload.name} failed on {side}: {error}") from None
        finally:
            end_descendants()
        return json.loads(figures.read_text())


def _run_controller(arguments: list[str | Path], side: str, log: Path) -> None:
    # A file, not a pipe: a leftover process would hold a pipe open.
    with log.open("wb") as output:
        subprocess.run(
            [sys.executable, "-m", "benchmarks.controller", *arguments],
            cwd=PROJECT,
            env=os.environ | {SIDE_VARIABLE: side},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            timeout=RUN_SECONDS,
            check=True,
        )
