"""Run the same work on monarch_trio and on Monarch, turn about, and compare the medians."""

import argparse
import fnmatch
import sys
from collections import defaultdict

from . import report
from .isolation import RunFailed, adopt_orphans, run_isolated
from .sides import SIDES
from .suites import all_workloads
from .workload import Workload


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help="a row, a workload or a pattern like 'tensor_*'"
    )
    parser.add_argument("--only", choices=SIDES, help="run one side alone")
    parser.add_argument("--rounds", type=int, help="the number of fresh processes on each side")
    parser.add_argument("--list", action="store_true", help="show the workloads and their rows")
    arguments = parser.parse_args()
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    for name in arguments.names:
        if not select([name]):
            parser.error(f"no row or workload matches {name!r}: see --list")
    return arguments


def select(patterns: list[str]) -> list[Workload]:
    """Return the workloads that `patterns` ask for, each narrowed to the rows asked for."""
    if not patterns:
        return [workload for workload in all_workloads() if workload.by_default]

    def matches(*names: str) -> bool:
        return any(fnmatch.filter(names, pattern) for pattern in patterns)

    narrowed = (
        workload.with_rows(row for row in workload.rows if matches(row.name, workload.name))
        for workload in all_workloads()
    )
    return [workload for workload in narrowed if workload.rows]


def turns(workload: Workload, only: str | None, rounds: int) -> list[str]:
    """Alternate who goes first, so that a drift in the machine's speed favours nobody."""
    sides = [side for side in workload.sides if only in (None, side)]
    return [side for number in range(rounds) for side in (sides[::-1] if number % 2 else sides)]


def main() -> int:
    arguments = parse_arguments()
    if arguments.list:
        print(report.catalogue(all_workloads()))
        return 0
    adopt_orphans()
    workloads = select(arguments.names)
    samples: report.Samples = defaultdict(list)
    status = 0
    for workload in workloads:
        for side in turns(workload, arguments.only, arguments.rounds or workload.rounds):
            print(f"{workload.name}: {side}", file=sys.stderr)
            try:
                for row_name, figure in run_isolated(workload, side).items():
                    samples[row_name, side].append(figure)
            except RunFailed as failure:
                print(failure, file=sys.stderr)
                status = 1
    print(report.machine(), end="\n\n")
    print(report.table([row for workload in workloads for row in workload.rows], samples))
    return status


if __name__ == "__main__":
    sys.exit(main())
