"""The real network: websockets over TCP.

trio-websocket opens and authenticates each connection, and then hands the socket over. It is
several times too slow to carry the rest, for small messages and for bulk data alike.
"""

import errno
import os
import socket
import ssl
from collections.abc import Awaitable, Callable

import attrs
import trio

from . import opening, rfc6455, tls
from .address import Address
from .errors import Broken, NobodyListens
from .keys import Key
from .rfc6455 import Header, Opcode
from .seam import MESSAGE_LIMIT, Buffer, Connection, Listener, Stranger, T
from .sockets import Socket

_BACKLOG = 512
_GOING_AWAY = (1001).to_bytes(2)
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_PAUSE_FOR_RESOURCES = 0.1


class WebSocketNetwork:
    async def connect(self, address: Address, key: Key, ca: str | None) -> Connection:
        context = tls.client_context(key, ca) if address.secure else None
        try:
            stream = await trio.open_tcp_stream(address.host, address.port)
        except OSError as error:
            raise _explain(error, address) from None
        return _WebSocket(Socket(socket.socket(fileno=stream.socket.detach())), context, address)

    async def listen(self, address: Address, key: Key) -> Listener:
        context = tls.server_context(key) if address.secure else None
        try:
            raw = await _bind(address)
        except OSError as error:
            raise OSError(error.errno, f"cannot listen on {address}: {error.strerror}") from None
        return _Listener(raw, context, attrs.evolve(address, port=raw.getsockname()[1]))

    def random_bytes(self, size: int) -> bytes:
        return os.urandom(size)


async def _bind(address: Address) -> socket.socket:
    found = await trio.socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    # Of a name's addresses, one of IPv4 is the likeliest to work.
    family, _, _, _, where = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    everywhere = address.host == "::"
    raw = socket.create_server(where, family=family, backlog=_BACKLOG, dualstack_ipv6=everywhere)
    raw.setblocking(False)
    return raw


def _explain(error: OSError, address: Address) -> Broken:
    if isinstance(error, socket.gaierror):
        return Broken(f"the name {address.host!r} does not resolve: {error.strerror}")
    cause = error.__cause__ or error
    causes = cause.exceptions if isinstance(cause, BaseExceptionGroup) else (cause,)
    if any(isinstance(each, ConnectionRefusedError) for each in causes):
        return NobodyListens()
    return Broken(str(causes[0]))


@attrs.frozen
class _Listener:
    _raw: socket.socket
    _context: ssl.SSLContext | None
    address: Address

    async def accept(self) -> Connection:
        while True:
            await trio.lowlevel.wait_readable(self._raw)
            try:
                return _WebSocket(Socket(self._raw.accept()[0]), self._context, None)
            except OSError as error:
                # Linux reports a new connection's own failure here, which ends nothing.
                if error.errno in _OUT_OF_RESOURCES:
                    await trio.sleep(_PAUSE_FOR_RESOURCES)

    def close(self) -> None:
        if self._raw.fileno() >= 0:
            trio.lowlevel.notify_closing(self._raw)
            self._raw.close()


class _WebSocket:
    """The client's end if ``dialled`` is given, and otherwise the server's."""

    def __init__(self, sock: Socket, context: ssl.SSLContext | None, dialled: Address | None):
        self._socket = sock
        self._context = context
        self._dialled = dialled
        self._buffer = bytearray()
        self._headers = rfc6455.HeaderDecoder(from_client=dialled is None)
        self._owes_goodbye = False

    @property
    def heard_at(self) -> float:
        return self._socket.heard_at

    @property
    def backlogged(self) -> bool:
        return bool(self._socket.backlog)

    async def open(self, authenticate: Callable[[Stranger], Awaitable[T]]) -> T:
        sock, context, dialled = self._socket, self._context, self._dialled
        if dialled is None and await sock.peer_starts_tls() != (context is not None):
            raise await opening.refuse_scheme(sock)
        if context is not None:
            await sock.start_tls(context, None if dialled is None else dialled.host)
        if dialled is None:
            result = await opening.open_as_server(sock, authenticate)
        else:
            result = await opening.open_as_client(sock, dialled, authenticate)
        self._owes_goodbye = True
        return result

    def send(self, *messages: Buffer) -> None:
        parts: tuple[Buffer, ...] = ()
        for message in messages:
            parts += self._encode(Opcode.BINARY, message)
        self._socket.write(*parts)

    def _encode(self, opcode: Opcode, payload: Buffer) -> tuple[Buffer, ...]:
        mask = b"" if self._dialled is None else os.urandom(rfc6455.MASK_SIZE)
        return rfc6455.encode(opcode, payload, mask)

    def _send_control(self, opcode: Opcode, payload: Buffer) -> None:
        if not self.backlogged:
            self._socket.write(*self._encode(opcode, payload))

    async def drain(self) -> None:
        await self._socket.drain()

    async def receive(self) -> Buffer:
        header = await self._next_data_header(MESSAGE_LIMIT)
        if header.final:
            return await self._payload(header)
        message = bytearray(await self._payload(header))
        while not header.final:
            header = await self._next_data_header(MESSAGE_LIMIT - len(message))
            message += await self._payload(header)
        return message

    async def receive_into(self, target: memoryview) -> None:
        filled = 0
        while True:
            header = await self._next_data_header(len(target) - filled)
            await self._payload_into(header, target[filled : filled + header.length])
            filled += header.length
            if header.final:
                break
        if filled < len(target):
            raise Broken("a message is shorter than announced")

    async def _next_data_header(self, limit: int) -> Header:
        while True:
            header = self._headers.take(self._buffer)
            if header is None:
                self._buffer += await self._socket.read()
            elif header.is_control:
                await self._obey(header)
            elif header.length > limit:
                raise Broken("a message is too long")
            else:
                return header

    async def _obey(self, header: Header) -> None:
        payload = await self._payload(header)
        if header.opcode == Opcode.CLOSE:
            raise Broken("the peer closed the websocket")
        if header.opcode == Opcode.PING:
            self._send_control(Opcode.PONG, payload)

    async def _payload(self, header: Header) -> Buffer:
        if header.length > len(self._buffer):
            target = memoryview(bytearray(header.length))
            await self._payload_into(header, target)
            return target
        payload = self._take(header.length)
        return rfc6455.masked(payload, header.mask) if header.mask else payload

    async def _payload_into(self, header: Header, target: memoryview) -> None:
        buffered = self._take(len(target))
        target[: len(buffered)] = buffered
        await self._socket.fill(target[len(buffered) :])
        if header.mask:
            rfc6455.mask_in_place(target, header.mask)

    def _take(self, size: int) -> bytearray:
        taken = self._buffer[:size]
        del self._buffer[:size]
        return taken

    def close(self) -> None:
        if self._owes_goodbye:
            self._owes_goodbye = False
            self._send_control(Opcode.CLOSE, _GOING_AWAY)
        self._buffer.clear()
        self._socket.close()
