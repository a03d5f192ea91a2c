"""Run a torchrun script on every rank, each in a child of its proc.

The child gives the script what a proc cannot: a main thread with no event loop, its own signal
handlers and its own exit status. Being a fork, it starts with torch already imported.
"""

import atexit
import contextvars
import gc
import multiprocessing
import os
import runpy
import signal
import sys
import threading
import traceback
import types
from pathlib import Path
from typing import cast

import attrs
import trio

from .. import Actor, HostMesh, MeshFailure, current_rank, endpoint
from .._errors import logger
from .._nurseries import open_hidden_nursery
from ._rendezvous import PRELOAD, setup_torch_elastic_env

GRACE = 30.0
"""The seconds that a script has between SIGTERM and SIGKILL, as under torchrun."""


@attrs.frozen
class Script:
    target: str
    arguments: tuple[str, ...]
    is_module: bool = False
    fresh: bool = False
    """Whether it needs a new interpreter, because it must act before torch is imported."""


@attrs.frozen
class Exit:
    rank: int
    code: int
    """The exit status, or minus the number of the signal that killed the script."""

    @property
    def status(self) -> int:
        """The code as a shell reports it."""
        return self.code if self.code >= 0 else 128 - self.code

    def __str__(self) -> str:
        if self.code < 0:
            return f"rank {self.rank} was killed by signal {-self.code}"
        return f"rank {self.rank} exited with status {self.code}"


def _run_as_main(script: Script) -> None:
    sys.argv = [script.target, *script.arguments]
    if script.is_module:
        sys.path.insert(0, os.getcwd())
        # The function behind ``python -m``. Unlike run_module(), it leaves __main__ in place.
        runpy._run_module_as_main(script.target)  # type: ignore[attr-defined]
    else:
        path = Path(script.target)
        sys.path.insert(0, str(path.resolve().parent))
        namespace = vars(sys.modules["__main__"])
        namespace["__file__"] = str(path.absolute())
        exec(compile(path.read_bytes(), path.absolute(), "exec", dont_inherit=True), namespace)


def _print_script_traceback(error: BaseException) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals["__name__"] in (__name__, "runpy"):
        frames = frames.tb_next
    sys.excepthook(type(error), error.with_traceback(frames), frames)


def _be_interpreter(script: Script) -> None:
    """Start and end as ``python script.py`` would. A fork leaves by ``os._exit``, which won't."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if script.fresh:
        target = ["-m", script.target] if script.is_module else [script.target]
        os.execv(sys.executable, [sys.executable, "-u", *target, *script.arguments])
    atexit._clear()
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        contextvars.Context().run(_run_as_main, script)
    except (Exception, KeyboardInterrupt) as error:
        _print_script_traceback(error)
        traceback.clear_frames(error.__traceback__)
        sys.exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)
    finally:
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        vars(main).clear()  # which closes the files that the script left open
        gc.collect()


class _Launcher(Actor):
    def __init__(self, script: Script) -> None:
        context = multiprocessing.get_context("fork")
        self._child = context.Process(target=_be_interpreter, args=(script,))

    async def __setup__(self) -> None:
        # The thread that forks becomes the child's main thread, so it must not be Trio's.
        await trio.to_thread.run_sync(self._child.start)
        self._pid = cast(int, self._child.pid)

    @endpoint(concurrent=True)
    async def wait(self) -> Exit:
        # Unreaped, the child keeps its pid, so that no signal can reach a stranger.
        how = os.P_PID, self._pid, os.WEXITED | os.WNOWAIT
        ended = await trio.to_thread.run_sync(os.waitid, *how, abandon_on_cancel=True)
        assert ended is not None
        code = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
        return Exit(current_rank().rank, code)

    @endpoint
    async def send_signal(self, number: int) -> None:
        os.kill(self._pid, number)

    async def __cleanup__(self, exc: BaseException | None) -> None:
        if self._child.is_alive():
            self._child.kill()
            self._child.join()


class Job:
    """One script on the procs of some hosts, restarted as a whole when a rank fails."""

    def __init__(self, script: Script, per_host: int, max_restarts: int) -> None:
        self._script = script
        self._per_host = per_host
        self._max_restarts = max_restarts
        self._interrupted = trio.Event()
        self._signal = signal.SIGTERM

    def interrupt(self, number: signal.Signals) -> None:
        """Pass a signal on to every rank, and start no other attempt."""
        self._signal = number
        self._interrupted.set()

    async def run(self, hosts: HostMesh) -> int:
        """Return the exit status of the first rank to fail in the last attempt, or else 0."""
        status = 0
        for attempt in range(self._max_restarts + 1):
            if attempt:
                logger.warning("restart %d of %d", attempt, self._max_restarts)
            try:
                status = await self._attempt(hosts, attempt)
            except MeshFailure as failure:
                logger.error("%s", failure.headline)
                status = 1
            if self._interrupted.is_set():
                return 128 + self._signal
            if not status:
                break
        return status

    async def _attempt(self, hosts: HostMesh, number: int) -> int:
        preload = None if self._script.fresh else PRELOAD
        async with hosts.spawn_procs({"procs": self._per_host}, preload=preload) as procs:
            await setup_torch_elastic_env(
                procs, restart_count=number, max_restarts=self._max_restarts
            )
            async with procs.spawn("script", _Launcher, self._script) as launchers:
                return await self._see_out(launchers)

    async def _see_out(self, launchers: _Launcher) -> int:
        status = 0
        async with open_hidden_nursery() as nursery, launchers.wait.stream() as exits:

            async def stop(number: signal.Signals) -> None:
                await launchers.send_signal.cast(int(number))
                await trio.sleep(GRACE)
                await launchers.send_signal.cast(int(signal.SIGKILL))

            async def stop_if_interrupted() -> None:
                await self._interrupted.wait()
                await stop(self._signal)

            nursery.start_soon(stop_if_interrupted)
            async for ended in exits:
                if ended.code and not status and not self._interrupted.is_set():
                    logger.error("%s", ended)
                    status = ended.status
                    nursery.start_soon(stop, signal.SIGTERM)
            nursery.cancel_scope.cancel()
        return status
