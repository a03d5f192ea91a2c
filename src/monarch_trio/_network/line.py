"""A succession of connections that carry one kind of traffic."""

from collections.abc import Awaitable, Callable
from typing import Protocol

import trio

from .errors import Broken
from .seam import Connection


class Traffic(Protocol):
    async def read(self, connection: Connection) -> None: ...

    async def write(self, connection: Connection) -> None: ...

    def beat(self) -> None:
        """Send something soon, to show that we are alive."""


class Line:
    """Keeps traffic on the newest connection, and notices when another is needed."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._connection: Connection | None = None
        self._attached_at = self._renewed_at = trio.current_time()
        self._replaced = trio.Event()
        self._needed = trio.Event()

    @property
    def heard_at(self) -> float:
        return self._attached_at if self._connection is None else self._connection.heard_at

    @property
    def alive_at(self) -> float:
        """Like `heard_at`, except that of handshakes with nothing in between only the first counts.

        Otherwise a path that passes only small packets would be redialled for ever.
        """
        return self.heard_at if self._has_carried else self._renewed_at

    @property
    def _has_carried(self) -> bool:
        return self._connection is None or self._connection.heard_at > self._attached_at

    @property
    def in_use(self) -> bool:
        return self._connection is not None or self._needed.is_set()

    def attach(self, connection: Connection) -> None:
        self.hang_up()
        if self._has_carried:
            self._renewed_at = trio.current_time()
        self._connection, self._attached_at = connection, trio.current_time()
        self._replaced.set()

    def hang_up(self) -> None:
        if self._connection is not None:
            self._connection.close()

    def need_connection(self) -> None:
        if not self.in_use:
            self._attached_at = trio.current_time()  # silence counts from here
        self._needed.set()

    def beat(self) -> None:
        self._traffic.beat()

    async def carry(self) -> None:
        while True:
            await self._replaced.wait()
            self._replaced = trio.Event()
            assert self._connection is not None
            await self._carry_on(self._connection)
            if not self._replaced.is_set():
                self.need_connection()

    async def _carry_on(self, connection: Connection) -> None:
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._traffic.write, connection)
                await self._traffic.read(connection)
        except* Broken:
            connection.close()

    async def mend(self, redial: Callable[[], Awaitable[None]]) -> None:
        """Whenever a connection is needed, have ``redial`` attach one."""
        while True:
            await self._needed.wait()
            await redial()
            self._needed = trio.Event()
