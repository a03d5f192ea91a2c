"""Makes the connections of one trunk."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import attrs
import trio

from .._settings import Settings
from .address import Address
from .errors import Broken, NobodyListens, TrunkLost, WrongPeer
from .handshake import NONCE_SIZE, PYTHON_VERSION, DiallerHandshake, Join, Open, Purpose, Request
from .keys import Key
from .seam import Connection, Network, Stranger

logger = logging.getLogger(__name__)

_KNOCKS_PER_LEASE = 16


@attrs.define(kw_only=True)
class Dialler:
    network: Network
    settings: Settings
    address: Address
    key: Key
    ca: str | None
    direct: bool
    trunk_id: bytes = attrs.field(repr=False)

    last_failure: str | None = None
    """Why the latest attempt to reconnect failed, if it did."""

    async def open(self, greeting: bytes, *, persist: bool) -> tuple[Connection, bytes]:
        """Ask for a new trunk. Returns its first connection and the listener's answer."""
        request = Open(self.trunk_id, PYTHON_VERSION, self.settings.liveness, greeting)
        last_try = trio.current_time() + self.settings.liveness
        while True:
            try:
                return await self._open_once(request)
            except Broken as failure:
                final = isinstance(failure, WrongPeer | NobodyListens)
                if final or not persist or trio.current_time() >= last_try:
                    raise
            await trio.sleep(self.settings.liveness / _KNOCKS_PER_LEASE)

    async def _open_once(self, request: Open) -> tuple[Connection, bytes]:
        with _deadline(self.settings.handshake) as scope:
            connection, handshake = await self._knock()
            scope.shield = True  # a listener that has admitted us would wait out a whole lease
            return connection, await _ask(connection, handshake, request)

    async def join(self, purpose: Purpose) -> Connection:
        """Try until the trunk has a new connection, or raise `TrunkLost` if it never will."""
        while True:
            connection, handshake = await self._knock_until_answered(purpose)
            try:
                with _deadline(min(self.settings.handshake, self.settings.liveness / 4)):
                    await _ask(connection, handshake, Join(self.trunk_id, purpose))
            except Broken as failure:
                self._note(failure)
            else:
                self.last_failure = None
                return connection

    async def _knock(self) -> tuple[Connection, DiallerHandshake]:
        """Connect, and have the listener prove the key. This changes nothing at its end."""
        handshake = DiallerHandshake(self.key.secret, self.network.random_bytes(NONCE_SIZE))

        async def authenticate(stranger: Stranger) -> None:
            await stranger.send(handshake.hello)
            handshake.check_challenge(await stranger.receive())

        connection = await self.network.connect(self.address, self.key, self.ca)
        with _closed_on_error(connection):
            await connection.open(authenticate)
        return connection, handshake

    async def _knock_until_answered(self, purpose: Purpose) -> tuple[Connection, DiallerHandshake]:
        # Attempts overlap: one that hangs must not use up the lease, nor a slow one be cut short.
        answered: list[tuple[Connection, DiallerHandshake]] = []

        async def attempt() -> None:
            # A dying peer may still accept the first. It refuses the second, which proves it gone.
            for _ in range(2 if self.direct else 1):
                try:
                    with _deadline(self.settings.handshake):
                        answered.append(await self._knock())
                except Broken as failure:
                    self._note(failure)
                else:
                    nursery.cancel_scope.cancel()
                    return

        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._warn_when_slow, purpose)
                while True:
                    nursery.start_soon(attempt)
                    await trio.sleep(self.settings.liveness / _KNOCKS_PER_LEASE)
            return answered.pop()
        finally:
            for spare, _ in answered:
                spare.close()

    async def _warn_when_slow(self, purpose: Purpose) -> None:
        while True:
            await trio.sleep(self.settings.patience)
            logger.warning(
                "still dialling %s for %s: %s", self.address, purpose.value, self.last_failure
            )

    def _note(self, failure: Broken) -> None:
        # A refusal may come from a proxy or a forward that is restarting, unless there is none.
        if isinstance(failure, WrongPeer) or (self.direct and isinstance(failure, NobodyListens)):
            raise TrunkLost(f"cannot resume with {self.address}: {failure}") from None
        self.last_failure = str(failure)


async def _ask(connection: Connection, handshake: DiallerHandshake, request: Request) -> bytes:
    with _closed_on_error(connection):
        connection.send(handshake.write_request(request))
        await connection.drain()
        return handshake.read_reply(await connection.receive())


@contextmanager
def _closed_on_error(connection: Connection) -> Iterator[None]:
    try:
        yield
    except BaseException:
        connection.close()
        raise


@contextmanager
def _deadline(seconds: float) -> Iterator[trio.CancelScope]:
    with trio.move_on_after(seconds) as scope:
        yield scope
    if scope.cancelled_caught:
        raise Broken(f"timed out after {seconds:g} s")
