"""The start of every connection, on trio-websocket: the HTTP upgrade and authentication."""

from collections.abc import Awaitable, Callable
from http import HTTPStatus

import trio
import trio_websocket

from .address import Address
from .errors import Broken
from .handshake import NOT_OURS
from .seam import STRANGER_LIMIT, Stranger, T
from .sockets import Socket

SUBPROTOCOL = "monarch-trio"

_ALLOWANCE = STRANGER_LIMIT + (16 << 10)

# What is read at once is parsed at once, and a stranger's tiny frames would hold up real peers.
_SIP = 512

_ACCEPTED = b"HTTP/1.1 101"
_WRONG_SCHEME = (
    b"HTTP/1.1 426 Upgrade Required\r\nUpgrade: TLS/1.3\r\n"
    b"Connection: upgrade, close\r\nContent-Length: 0\r\n\r\n"
)


class _RationedStream(trio.abc.Stream):
    """Lends a socket to trio-websocket, which can hold no more than the bytes it is allowed.

    The end of the stream is an error, since trio-websocket would wait on for the upgrade.
    """

    def __init__(self, socket: Socket) -> None:
        self._socket = socket
        self._allowance = _ALLOWANCE

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        self._socket.write(data)
        await self._socket.drain()

    async def wait_send_all_might_not_block(self) -> None:
        await self._socket.drain()

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        assert max_bytes is None
        data = await self._socket.read(_SIP)
        self._allowance -= len(data)
        if self._allowance < 0:
            raise Broken("it sent too much before proving the key")
        return data

    async def aclose(self) -> None:
        self._socket.close()
        await trio.lowlevel.checkpoint()


class _ClientStream(_RationedStream):
    """Judges the answer by its start, where trio-websocket would wait for the end of a web page."""

    _answered = False

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        data = await super().receive_some(max_bytes)
        if not self._answered and not _ACCEPTED.startswith(data[: len(_ACCEPTED)]):
            if data == _WRONG_SCHEME:
                raise Broken("it expects TLS; dial it with wss://")
            line = data.splitlines()[0][:80].decode("latin-1")
            raise Broken(f"it answered {line!a}, not as a monarch-trio host")
        self._answered = True
        return data


class _WebSocketStranger:
    def __init__(self, websocket: trio_websocket.WebSocketConnection) -> None:
        self._websocket = websocket

    async def send(self, message: bytes) -> None:
        await self._websocket.send_message(message)

    async def receive(self) -> bytes:
        message = await self._websocket.get_message()
        if isinstance(message, str):
            raise Broken(NOT_OURS)
        return message


async def open_as_client(
    socket: Socket, address: Address, authenticate: Callable[[Stranger], Awaitable[T]]
) -> T:
    async def upgrade(nursery: trio.Nursery) -> trio_websocket.WebSocketConnection:
        websocket = await trio_websocket.wrap_client_stream(
            nursery,
            _ClientStream(socket),  # type: ignore[arg-type]  # any stream will do
            address.authority,
            address.path,
            subprotocols=[SUBPROTOCOL],
            max_message_size=STRANGER_LIMIT,
            receive_buffer_size=None,
        )
        if websocket.subprotocol != SUBPROTOCOL:
            raise Broken(NOT_OURS)
        return websocket

    return await _open(upgrade, authenticate)


async def open_as_server(socket: Socket, authenticate: Callable[[Stranger], Awaitable[T]]) -> T:
    async def upgrade(nursery: trio.Nursery) -> trio_websocket.WebSocketConnection:
        request = await trio_websocket.wrap_server_stream(
            nursery,
            _RationedStream(socket),
            max_message_size=STRANGER_LIMIT,
            receive_buffer_size=None,
        )
        from_browser = any(name == b"origin" for name, _ in request.headers)
        if from_browser or SUBPROTOCOL not in request.proposed_subprotocols:
            await request.reject(HTTPStatus.FORBIDDEN, body=b"for monarch-trio daemons only\n")
            raise Broken("it is a browser or another foreign client")
        return await request.accept(subprotocol=SUBPROTOCOL)

    return await _open(upgrade, authenticate)


async def refuse_scheme(socket: Socket) -> Broken:
    """Answer a peer that mistook ws:// for wss:// or the reverse, so that it can tell."""
    await socket.read()  # closing with unread bytes would reset the connection instead
    socket.write(_WRONG_SCHEME)
    return Broken("it mistook ws:// for wss:// or the reverse")


async def _open(
    upgrade: Callable[[trio.Nursery], Awaitable[trio_websocket.WebSocketConnection]],
    authenticate: Callable[[Stranger], Awaitable[T]],
) -> T:
    try:
        async with trio.open_nursery(strict_exception_groups=True) as nursery:
            result = await authenticate(_WebSocketStranger(await upgrade(nursery)))
            nursery.cancel_scope.cancel()
        return result
    except* Exception as group:
        failure = _explain(group.exceptions[0])
    raise failure  # inside `except*`, Python before 3.11.4 would wrap it in a group


def _explain(error: Exception) -> Broken:
    match error:
        case Broken():
            return error
        case trio_websocket.ConnectionClosed():
            return Broken("it closed the websocket before proving the key")
        case _:
            # Garbage comes out of trio-websocket and the parsers below it as errors of many types.
            return Broken(f"it does not speak the websocket protocol ({error!r:.200})")
