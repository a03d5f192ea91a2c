"""What a controller and the processes below it take from the machine."""

from collections.abc import Iterable

import psutil


def descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def whole_tree() -> list[psutil.Process]:
    return [psutil.Process(), *descendants()]


def proportional_bytes(processes: Iterable[psutil.Process]) -> int:
    """PSS: each shared page is divided among the processes that map it."""
    return sum(process.memory_full_info().pss for process in processes)


def resident_bytes(processes: Iterable[psutil.Process]) -> int:
    """RSS, which unlike PSS does not move when unrelated processes come and go."""
    return sum(process.memory_info().rss for process in processes)


def cpu_seconds(processes: Iterable[psutil.Process]) -> float:
    return sum(times.user + times.system for times in map(psutil.Process.cpu_times, processes))


def descriptors(processes: Iterable[psutil.Process]) -> int:
    return sum(process.num_fds() for process in processes)
