"""What SSH and Slurm have in common: a mesh whose daemons are started for it, and end with it."""

import os
import shlex
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Annotated, Any, NamedTuple, TypeAlias

import attrs
import trio
from msgspec import Meta

from .._mesh.host_mesh import HostMesh, open_hosts
from .._network import sealing
from .._network.address import Address
from .._network.keys import Key
from .._runtime.controller import Controller
from .._runtime.owned_hosts import AttachedHosts, Ticket
from .._runtime.ownership import Phase
from .._settings import Settings
from .._wire import messages as wire
from ._fields import Name, Names, Text, Variable, option
from ._tether import Tether, race


class Started(NamedTuple):
    address: Address
    """Where the controller dials the daemon."""

    tethers: list[Tether]
    """The host is lost when any of these exits."""

    advice: str
    """What to do if the daemon cannot be dialled."""


Start: TypeAlias = Callable[[Key, Settings], AbstractAsyncContextManager[Started]]


def _path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _quote(word: str) -> str:
    return f'"$HOME"/{shlex.quote(word[2:])}' if word.startswith("~/") else shlex.quote(word)


@attrs.frozen(kw_only=True)
class Launcher:
    python: str | os.PathLike[str] | Sequence[str] = option(  # noqa: RUF009
        Name | Names, "a path or a list of strings", default=sys.executable, converter=_path_as_text
    )
    """The Python on the hosts, or the words of a command that runs it. ``~/`` is the home there."""

    env: Mapping[str, str] = option(
        dict[Variable, Text], "a table from names of variables to strings", factory=dict
    )
    """Variables for the daemons and their procs. They show on a command line."""

    port: int = option(Annotated[int, Meta(ge=0, le=65535)], "a number up to 65535", default=0)
    """The port of each daemon. With 0, each picks a free one."""

    def _script(self, locate: str, settings: Settings) -> str:
        """The ``sh`` script of a daemon, given the part that sets ``$1`` to its options."""
        python = [self.python] if isinstance(self.python, str | os.PathLike) else self.python
        exports = (f"export {name}={_quote(value)}; " for name, value in self.env.items())
        return (
            f"{locate}; {''.join(exports)}"
            f"exec {' '.join(_quote(os.fspath(word)) for word in python)} "
            f'-P -m monarch_trio host --key sealed:- --tethered {settings.launch} "$@"'
        )


async def greet(daemon: Tether, key: Key) -> Address:
    """Give a new daemon its key, and return the address that it then serves on."""
    try:
        request = await daemon.expect(sealing.REQUEST)
    except ConnectionError as error:
        if "status 127" in str(error) or "No module named monarch_trio" in str(error):
            hint = "set `python` to an interpreter on that host that has monarch-trio installed"
            raise ConnectionError(f"{error}; {hint}") from None
        raise
    daemon.tell(sealing.seal(key, request[0]))
    return Address.parse((await daemon.expect(r"wss://\S+:\d+"))[0])


def check_real(node: Controller) -> None:
    if node.platform.in_process:
        raise RuntimeError(
            "real hosts cannot be launched within a LocalAllocator's block or a simulation"
        )


class _Life(NamedTuple):
    scope: trio.CancelScope
    ended: trio.Event

    async def end(self) -> None:
        self.scope.cancel()
        await self.ended.wait()


class _LaunchedHosts(AttachedHosts):
    def __init__(self, node: Controller, name: str, starts: Sequence[Start]) -> None:
        check_real(node)
        # One key for the controller, so that the hosts of all its meshes can dial each other.
        key = node.extensions.setdefault(_LaunchedHosts, Key.generate())
        super().__init__(node, name, [key] * len(starts))
        self._starts = starts
        self._lives: dict[int, _Life] = {}
        self._advice: dict[int, str] = {}

    async def _live(self) -> None:
        async with trio.open_nursery() as self._keepers:
            await super()._live()

    async def _attach(self, rank: int) -> None:
        self._advice.pop(rank, None)
        try:
            await super()._attach(rank)
        except ConnectionError as error:
            if rank in self._advice:
                raise ConnectionError(f"{error}; {self._advice[rank]}") from None
            raise

    async def _launch_daemon(self, rank: int, key: Key) -> Ticket:
        if rank in self._lives:
            await self._lives[rank].end()
        await self._check_still_wanted()
        started: Started = await self._keepers.start(self._keep, rank, key)
        await self._check_still_wanted()
        self._advice[rank] = started.advice
        return Ticket(str(started.address), key.to_bytes())

    @trio.lowlevel.enable_ki_protection
    async def _keep(self, rank: int, key: Key, task_status: trio.TaskStatus[Any]) -> None:
        life = self._lives[rank] = _Life(trio.CancelScope(), trio.Event())
        started = None
        try:
            with life.scope:
                async with self._starts[rank](key, self.node.settings) as started:
                    task_status.started(started)
                    await race(*(partial(self._watch, rank, each) for each in started.tethers))
        finally:
            life.ended.set()
        if started is None:
            self.check_running()  # raises: only the mesh's end cuts a start short

    async def _watch(self, rank: int, tether: Tether) -> None:
        """Tell of a death without waiting for the lease to run out."""
        await tether.follow()
        host = self.hosts[rank]
        if self.phase <= Phase.RUNNING and host.id not in self.dead:
            summary = f"host {host.name} was lost: {tether.obituary()}"
            cause = self.node.new_cause("lost", summary, host=host.name)
            self.node.switchboard.daemon.send(wire.Lost(host.id, cause))

    async def _abandon(self) -> None:
        await super()._abandon()
        for life in self._lives.values():
            life.scope.cancel()
        for life in list(self._lives.values()):
            await life.ended.wait()


def open_launched_hosts(
    name: str,
    starts: Sequence[Start],
    stream_logs: bool,
    fold_logs: bool,
    settings: Settings | None,
) -> AbstractAsyncContextManager[HostMesh]:
    create = partial(_LaunchedHosts, name=name, starts=starts)
    return open_hosts(create, stream_logs, fold_logs, settings)
