"""One round of one workload on one side: the process in which figures are taken.

It can be run alone, under a profiler for instance::

    BENCHMARK_SIDE=ours python -m benchmarks.controller /dev/stdout one_actor call_one
"""

import json
import sys
from pathlib import Path

from .sides import current_side
from .suites import all_workloads
from .workload import Meter


def main(figures_path: str, workload_name: str, *rows: str) -> None:
    [workload] = [workload for workload in all_workloads() if workload.name == workload_name]
    side, meter = current_side(), Meter(rows)
    side.run(workload.run, side, meter)
    if "torch" in sys.modules and not workload.uses_torch:
        raise RuntimeError(f"torch was imported, which spoils the figures of {workload.name}")
    Path(figures_path).write_text(json.dumps(meter.figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
