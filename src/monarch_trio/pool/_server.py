"""``monarch-trio worker-server``: a process that has done its imports, and becomes workers."""

import os
from collections.abc import Iterator
from typing import BinaryIO

from .. import _linux
from .._host.forkserver import run_and_exit
from .._host.reaper import collect
from .._network.address import Address
from ._requests import Finished, Run, WorkerServerRequest
from ._worker import Seat, WorkerOptions, run_worker

_LONGEST_LINE = 64 << 10


def serve(
    requests: BinaryIO, responses: BinaryIO, options: WorkerOptions, private_fds: list[int]
) -> None:
    """Answer requests until told to exit. Workers get none of ``private_fds``."""
    for line in _lines(requests):
        try:
            if line is None:
                raise ValueError(f"a line may have {_LONGEST_LINE} bytes")
            request = WorkerServerRequest.from_json(line.decode("utf-8-sig"))
            if not isinstance(request, Run):
                return
            error = _run(request, options, private_fds)
        except ValueError as complaint:
            error = str(complaint)
        responses.write(f"{Finished(error).to_json()}\n".encode())
        responses.flush()


def _lines(file: BinaryIO) -> Iterator[bytes | None]:
    """None stands for a line that is too long."""
    while line := file.readline(_LONGEST_LINE + 1):
        if len(line) <= _LONGEST_LINE:
            yield line
            continue
        yield None
        while line and not line.endswith(b"\n"):
            line = file.readline(_LONGEST_LINE)


def _run(request: Run, options: WorkerOptions, private_fds: list[int]) -> str | None:
    seat = Seat.parse(request.world_id, request.proc_id, request.world_size, dict(request.labels))
    system, server = Address.parse(request.bootstrap_addr), os.getpid()

    def become_worker() -> None:
        for fd in private_fds:
            os.close(fd)
        run_worker(
            seat,
            system,
            options,
            on_joined=lambda _: None,
            on_error=lambda text: os.pwrite(last_words.fileno(), text.encode(), 0),
            depends_on=[server],
            private_fds=[last_words.fileno()],
        )

    with open(_linux.anonymous_file(0), "rb") as last_words:
        if (keeper := os.fork()) == 0:
            run_and_exit(become_worker)
        status = collect(keeper)
        if status == 0:
            return None
        return last_words.read().decode() or f"the worker ended with status {status}"
