"""The calls that only Linux has."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import platform
import signal
import time
import weakref
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import trio

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_int,
    ctypes.c_long,
)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)

# Conda's Pythons are built against old headers, and lack this, `pidfd_open` and `memfd_create`.
TCP_NOTSENT_LOWAT = 25

_PIDFD_OPEN = 434
_MFD_CLOEXEC = 1
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_MAP_FAILED = ctypes.c_void_p(-1).value
_MOST_CPUS = 8192
_MPOL_BIND = 2
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237, "riscv64": 237, "ppc64le": 261}
_TGKILL = {"x86_64": 234, "aarch64": 131, "riscv64": 131, "ppc64le": 250}

# ctypes makes a class for each length, so every mapping is a slice of this one.
_AnyLength = ctypes.c_char * (1 << 46)


def _last_error(what: str) -> OSError:
    number = ctypes.get_errno()
    return OSError(number, f"{what}: {os.strerror(number)}")


def _prctl(option: int, value: int) -> None:
    zero = ctypes.c_ulong(0)
    if _libc.prctl(option, ctypes.c_ulong(value), zero, zero, zero):
        raise _last_error("prctl")


def become_subreaper() -> None:
    """Adopt orphaned descendants, so that none can slip away by forking twice."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def children() -> set[int]:
    """The children of this process's main thread, which is also where orphans go."""
    return set(map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_bytes().split()))


async def wait_for_exit(pid: int) -> None:
    """Wait until a process has exited, and leave it unreaped."""
    if (fd := _libc.syscall(_PIDFD_OPEN, pid, 0)) < 0:
        if isinstance(error := _last_error("pidfd_open"), ProcessLookupError):
            return
        raise error
    try:
        await trio.lowlevel.wait_readable(fd)
    finally:
        os.close(fd)


class Usage(NamedTuple):
    pid: int
    memory: int
    """Resident bytes."""
    cpu_seconds: float
    age: float


def usage_of(pid: int) -> Usage:
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    user, system, born = (int(fields[at]) / os.sysconf("SC_CLK_TCK") for at in (11, 12, 19))
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - born
    return Usage(pid, int(fields[21]) * mmap.PAGESIZE, user + system, age)


def threads_of(pid: int) -> list[int]:
    return [int(path.name) for path in Path(f"/proc/{pid}/task").iterdir()]


def _thread_status(pid: int, thread: int) -> dict[bytes, bytes]:
    """Empty if the thread has ended."""
    try:
        lines = Path(f"/proc/{pid}/task/{thread}/status").read_bytes().split(b"\n")
    except OSError:
        return {}
    return dict(line.partition(b":\t")[::2] for line in lines)


def is_running(pid: int, thread: int) -> bool:
    return _thread_status(pid, thread).get(b"State", b"").startswith(b"R")


def holds_back(pid: int, thread: int, number: signal.Signals) -> bool:
    """Whether a signal is pending for a thread, or blocked, as it is during its own handler."""
    status = _thread_status(pid, thread)
    return any(int(status.get(key, b"0"), 16) >> (number - 1) & 1 for key in (b"SigPnd", b"SigBlk"))


def signal_thread(pid: int, thread: int, number: signal.Signals) -> None:
    if _libc.syscall(_TGKILL[platform.machine()], pid, thread, number):
        raise _last_error("tgkill")


def anonymous_file(size: int, name: str = "monarch_trio") -> int:
    """Open shared memory that has no name to leave behind and is not limited by /dev/shm."""
    fd: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if fd < 0:
        raise _last_error("memfd_create")
    os.ftruncate(fd, size)
    return fd


def open_anonymous_log(name: str) -> int:
    fd = anonymous_file(0, name)
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
    return fd


def find_anonymous_log(pid: int, name: str) -> Path | None:
    """Return a path through which to read and empty another process's log."""
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # closed meanwhile
            if os.readlink(path) == f"/memfd:{name} (deleted)":
                return path
    return None


def map_file(
    fd: int, size: int, *, private: bool, on_unmap: Callable[[], object] | None = None
) -> memoryview:
    """Map a file until the last view of it is dropped.

    Unlike :mod:`mmap`, this keeps no descriptor open.
    """
    flags = mmap.MAP_PRIVATE if private else mmap.MAP_SHARED
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, fd, 0)
    if address == _MAP_FAILED:
        raise _last_error(f"mapping {size} bytes of shared memory")
    memory = _AnyLength.from_address(address)
    # Exit handlers that run after this one may still read the memory.
    weakref.finalize(memory, _unmap, address, size, on_unmap).atexit = False
    return memoryview(memory).cast("B")[:size]


def _unmap(address: int, size: int, on_unmap: Callable[[], object] | None) -> None:
    _libc.munmap(address, size)
    if on_unmap is not None:
        on_unmap()


def usable_cpus() -> set[int]:
    return os.sched_getaffinity(0)


def bind_to_cpus(cpus: Iterable[int]) -> None:
    os.sched_setaffinity(0, cpus)


def cpus_of_numa_node(node: int) -> tuple[int, ...]:
    return parse_cpu_list(Path(f"/sys/devices/system/node/node{node}/cpulist").read_text())


def bind_to_memory(nodes: Iterable[int]) -> None:
    mask = (ctypes.c_ulong * (_MOST_CPUS // 64))()
    for node in nodes:
        mask[node // 64] |= 1 << node % 64
    number = _SET_MEMPOLICY[platform.machine()]
    if _libc.syscall(number, _MPOL_BIND, mask, ctypes.c_ulong(64 * len(mask))):
        raise _last_error("set_mempolicy")


def flush_c_streams() -> None:
    _libc.fflush(None)


def parse_cpu_list(text: str) -> tuple[int, ...]:
    """Read the kernel's notation, as in ``0-3,8``, or raise `ValueError`."""
    numbers: list[int] = []
    for part in text.split(","):
        first, dash, last = part.partition("-")
        span = range(int(first), int(last if dash else first) + 1)
        if not span or span.stop > _MOST_CPUS:
            raise ValueError(part)
        numbers += span
    return tuple(numbers)
