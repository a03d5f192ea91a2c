"""A simulated cluster with faults, and tools for tests on real hosts and simulated ones.

Hypothesis strategies are in `monarch_trio.testing.strategies`.
"""

from ._errors import CheckFailed, Stuck
from ._explore import explore
from ._faults import (
    CrashHost,
    DropConnection,
    Fault,
    Hold,
    KillController,
    KillProc,
    Partition,
    Slow,
)
from ._killing import kill_procs, kill_this_proc
from ._simulation import Simulation, Statistics, current_simulation

__all__ = [
    "CheckFailed",
    "CrashHost",
    "DropConnection",
    "Fault",
    "Hold",
    "KillController",
    "KillProc",
    "Partition",
    "Simulation",
    "Slow",
    "Statistics",
    "Stuck",
    "current_simulation",
    "explore",
    "kill_procs",
    "kill_this_proc",
]
