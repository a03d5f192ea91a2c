"""Where a daemon's trunks begin, whichever end dials."""

import logging
from collections.abc import Callable
from contextlib import closing
from typing import Generic, TypeAlias

import trio

from .._settings import Settings
from .address import Address
from .bulk_stream import BlobT
from .dialler import Dialler
from .errors import Broken, DialError, Refused
from .handshake import (
    LARGEST_GREETING,
    NONCE_SIZE,
    PYTHON_VERSION,
    Join,
    ListenerHandshake,
    Open,
    Purpose,
    Rejection,
    Request,
    Welcome,
)
from .keys import Key
from .lobby import Lobby
from .seam import Connection, Network, Stranger
from .trunk import Trunk

logger = logging.getLogger(__name__)

Admit: TypeAlias = Callable[[bytes, Trunk[BlobT]], bytes]

_TRUNK_ID_SIZE = 16


class Station(Generic[BlobT]):
    """Dials and accepts trunks. Each is a task in ``nursery`` until it ends."""

    def __init__(
        self,
        network: Network,
        key: Key,
        settings: Settings,
        nursery: trio.Nursery,
        allocate: Callable[[int], BlobT],
    ) -> None:
        self._network = network
        self._key = key
        self._settings = settings
        self._nursery = nursery
        self._allocate = allocate
        self._admitted: dict[bytes, Trunk[BlobT]] = {}

    async def dial(
        self,
        address: Address,
        greeting: bytes,
        *,
        ca: str | None = None,
        key: Key | None = None,
        settings: Settings | None = None,
        direct: bool = False,
        persist: bool = False,
    ) -> tuple[Trunk[BlobT], bytes]:
        """Return a new trunk and the listener's answer, or raise `DialError`.

        ``ca`` is the PEM text or file to verify a proxy's certificate with. ``key`` and
        ``settings`` replace the station's. ``direct`` says that no proxy or forward lies in
        between, so that a refused redial proves the peer gone. Once the listener has been asked,
        cancellation waits for its answer, so that the caller can close the trunk.

        With ``persist``, trouble on the network is borne for a lease, as it would be later on. The
        answer is then empty if the first one went missing.
        """
        if len(greeting) > LARGEST_GREETING:
            raise ValueError(f"a greeting may have {LARGEST_GREETING} bytes, not {len(greeting)}")
        dialler = Dialler(
            network=self._network,
            settings=settings or self._settings,
            address=address,
            key=key or self._key,
            ca=ca,
            direct=direct,
            trunk_id=self._network.random_bytes(_TRUNK_ID_SIZE),
        )
        try:
            connection, answer = await dialler.open(greeting, persist=persist)
        except Broken as failure:
            raise DialError(f"cannot reach {address}: {failure}") from None
        trunk = Trunk(dialler.settings.liveness, self._allocate, dialler)
        trunk.attach(Purpose.FRAMES, connection)
        self._nursery.start_soon(trunk.live)
        return trunk, answer

    async def listen(
        self,
        address: Address,
        admit: Admit[BlobT],
        task_status: trio.TaskStatus[Address] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        """Accept trunks until cancelled, or raise `OSError` if the address cannot be bound.

        ``admit(greeting, trunk)`` is called for each dialler that has proved the key, and returns
        the answer or raises `Refused`. Its trunks outlive this call, but cannot resume without it.
        """
        lobby = Lobby(self._settings.handshake)
        with closing(await self._network.listen(address, self._key)) as listener:
            async with trio.open_nursery() as nursery:
                task_status.started(listener.address)
                while True:
                    await lobby.make_room()
                    connection = await listener.accept()
                    nursery.start_soon(self._serve, connection, admit, lobby, lobby.enter())

    async def _serve(
        self, connection: Connection, admit: Admit[BlobT], lobby: Lobby, stay: trio.CancelScope
    ) -> None:
        taken = False
        try:
            with stay:
                taken = await self._answer(connection, admit)
        except Broken as failure:
            logger.debug("turned a stranger away: %s", failure)
        except Exception:
            logger.exception("failed to admit a connection")
        finally:
            lobby.leave(stay)
            if not taken:
                connection.close()

    async def _answer(self, connection: Connection, admit: Admit[BlobT]) -> bool:
        """Return whether a trunk has taken the connection."""
        handshake, request = await connection.open(self._authenticate)
        try:
            if isinstance(request, Open) and request.trunk_id not in self._admitted:
                trunk, answer = self._open_trunk(request, admit)
            else:
                trunk, answer = self._find_trunk(request), b""
        except Refused as refusal:
            connection.send(handshake.write_reply(Rejection(f"it turned us away: {refusal}")))
            await connection.drain()
            return False
        connection.send(handshake.write_reply(Welcome(answer)))
        trunk.attach(request.purpose if isinstance(request, Join) else Purpose.FRAMES, connection)
        return True

    async def _authenticate(self, stranger: Stranger) -> tuple[ListenerHandshake, Request]:
        nonce = self._network.random_bytes(NONCE_SIZE)
        handshake = ListenerHandshake(self._key.secret, nonce, await stranger.receive())
        await stranger.send(handshake.challenge)
        return handshake, handshake.read_request(await stranger.receive())

    def _open_trunk(self, request: Open, admit: Admit[BlobT]) -> tuple[Trunk[BlobT], bytes]:
        if request.python != PYTHON_VERSION:
            raise Refused(
                f"the host runs Python {PYTHON_VERSION} and the dialler Python {request.python}; "
                "code travels between them, so use one minor version"
            )
        trunk = Trunk(request.liveness, self._allocate, None)
        try:
            answer = admit(request.greeting, trunk)
        except BaseException:
            trunk.abort("the trunk was not admitted")
            raise
        self._nursery.start_soon(self._keep_admitted, request.trunk_id, trunk)
        self._admitted[request.trunk_id] = trunk
        return trunk, answer

    def _find_trunk(self, request: Request) -> Trunk[BlobT]:
        if request.trunk_id not in self._admitted:
            raise Refused("the host no longer knows this link; it has restarted or given up on us")
        return self._admitted[request.trunk_id]

    async def _keep_admitted(self, trunk_id: bytes, trunk: Trunk[BlobT]) -> None:
        try:
            await trunk.live()
        finally:
            self._admitted.pop(trunk_id, None)
