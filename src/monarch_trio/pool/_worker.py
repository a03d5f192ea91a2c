"""The duty of ``monarch-trio worker``: one place in a world, for one controller at a time."""

from __future__ import annotations

import contextlib
import gc
import importlib
import ipaddress
import os
import re
import socket
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NoReturn

import attrs
import trio

from .._host.daemon import Daemon
from .._host.duty import Duty
from .._host.keeper import run_host
from .._network.address import Address
from .._network.errors import DialError, Refused, TrunkLost
from .._network.keys import Key
from .._settings import Settings
from .._wire import messages as wire
from ._messages import Enlist

if TYPE_CHECKING:
    from .._network.trunk import Trunk

_WORLD_ID = re.compile(r"[\w.-]{1,100}")
_MOST_PROCS = 10**6
_MOST_LABEL_BYTES = 8 << 10


def check_world_id(world_id: str) -> None:
    if not _WORLD_ID.fullmatch(world_id):
        raise ValueError(
            f"{world_id!r} cannot name a world: use up to 100 letters, digits, '_', '.' and '-'"
        )


@attrs.frozen
class Seat:
    """Which proc of which world a worker is."""

    world_id: str
    rank: int
    world_size: int | None
    labels: dict[str, str]

    @classmethod
    def parse(
        cls, world_id: str, proc_id: str, world_size: int | None, labels: dict[str, str]
    ) -> Seat:
        check_world_id(world_id)
        found = re.fullmatch(re.escape(world_id) + r"\[([0-9]{1,6})\]", proc_id)
        if found is None:
            raise ValueError(f"a proc of world {world_id} is like {world_id}[0], not {proc_id!r}")
        if world_size is not None and int(found[1]) >= world_size:
            raise ValueError(f"a world of {world_size} procs has no place for {proc_id}")
        if world_size is not None and world_size > _MOST_PROCS:
            raise ValueError(f"a world may have {_MOST_PROCS} procs, not {world_size}")
        if (size := len(wire.pack(labels))) > _MOST_LABEL_BYTES:
            raise ValueError(f"the labels take {size} bytes, and may take {_MOST_LABEL_BYTES}")
        return cls(world_id, int(found[1]), world_size, labels)


@attrs.frozen(kw_only=True)
class WorkerOptions:
    key: Key
    listen: Address | None
    advertise: Address | None
    liveness: float


def preload_torch() -> None:
    """Import what training needs, so that every fork of this process starts with it."""
    from ..spmd._rendezvous import PRELOAD

    gc.disable()  # imports make little garbage, and the search for it is slow
    with contextlib.suppress(ModuleNotFoundError):
        for module in (*PRELOAD, "monarch_trio.train._rank"):
            importlib.import_module(module)
    gc.freeze()
    gc.enable()


def run_worker(
    seat: Seat,
    system: Address,
    options: WorkerOptions,
    *,
    on_joined: Callable[[str], object],
    on_error: Callable[[str], object],
    depends_on: Iterable[int],
    private_fds: Iterable[int] = (),
) -> NoReturn:
    """Become the keeper of a worker. Its exit status is 1 after ``on_error``."""

    async def start(daemon: Daemon) -> None:
        worker = daemon.duty = _Worker(daemon, seat)
        try:
            on_joined(await worker.join(system, options))
        except (DialError, OSError) as error:
            trouble: str | None = getattr(error, "strerror", None) or str(error)
        else:
            trouble = await worker.serve()
        if trouble is not None:
            on_error(trouble)
            os._exit(1)
        daemon.stop()

    run_host(start, depends_on=depends_on, private_fds=private_fds)


class _Worker(Duty):
    def __init__(self, daemon: Daemon, seat: Seat) -> None:
        self._daemon = daemon
        self._seat = seat
        self._trunk: Trunk[Any] | None = None
        self._dismissed = trio.Event()
        self._changed = trio.lowlevel.ParkingLot()

    async def join(self, system: Address, options: WorkerOptions) -> str:
        seat = self._seat
        listen = options.listen or Address(_address_towards(system), 0, system.secure)
        bound = await self._daemon.listen(listen, options.key, options.advertise, seat.labels)
        url = str(_reachable(bound, options.advertise, system))
        direct = options.advertise is None
        enlist = Enlist(seat.world_id, seat.rank, seat.world_size, url, direct, seat.labels)
        self._trunk, _ = await self._daemon.dial(
            wire.Located("", "", str(system)),
            wire.pack(wire.Consult(0, wire.pack(enlist))),
            None,
            Settings(liveness=options.liveness),
        )
        self.on_controllers_changed()
        return url

    async def serve(self) -> str | None:
        """Serve until the system has done with us and no controller is here. Return any error."""
        assert self._trunk is not None
        reasons: list[str] = []
        try:
            await self._trunk.run(lambda frame: reasons.append(frame.decode()), lambda *_: None)
        except TrunkLost as loss:
            reasons.append(f"the system was lost: {loss}")
        self._dismissed.set()
        while self._daemon.hosts:
            await self._changed.park()
        return reasons[0] if reasons else None

    @property
    def _is_occupied(self) -> bool:
        return any(host.procs.groups or not host.is_ending for host in self._daemon.hosts.values())

    def admit_controller(self) -> None:
        if self._is_occupied:
            raise Refused("another controller is using this worker")

    def on_controllers_changed(self) -> None:
        self._changed.unpark_all()
        if self._trunk is not None:
            self._trunk.send(wire.pack(self._is_occupied))

    async def wind_up(self) -> None:
        if self._trunk is not None:
            self._trunk.close()
            with trio.move_on_after(Settings().terminate):
                await self._dismissed.wait()


def _address_towards(system: Address) -> str:
    """This machine's address on its way to the system. Nothing is sent."""
    try:
        found = socket.getaddrinfo(system.host, system.port, type=socket.SOCK_DGRAM)
        family, kind, _, _, target = found[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    except OSError as error:
        raise DialError(f"cannot reach {system}: {error.strerror}") from None


def _reachable(bound: Address, advertise: Address | None, system: Address) -> Address:
    if advertise is not None:
        return attrs.evolve(advertise, port=advertise.port or bound.port)
    with contextlib.suppress(ValueError):  # a name
        if ipaddress.ip_address(bound.host).is_unspecified:
            return attrs.evolve(bound, host=_address_towards(system))
    return bound
