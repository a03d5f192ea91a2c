"""A TCP socket, with or without TLS, that can be written to without awaiting.

`trio.SSLStream` passes all bytes through two memory buffers, which is too slow for bulk data.
OpenSSL is used on the non-blocking socket itself instead.
"""

import socket
import ssl
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio
from trio.lowlevel import wait_readable, wait_writable

from .. import _linux
from . import tls
from .errors import Broken
from .seam import Buffer

_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_TLS_RECORD_SIZE = 16 << 10
_TLS_HANDSHAKE = b"\x16"
_CLOSED = "the connection was closed"

# What the kernel holds unsent can no longer be overtaken by a smaller transfer.
_UNSENT_LIMIT = 1 << 20


class Socket:
    """One task may read while another drains. Failures are raised as `Broken`."""

    def __init__(self, raw: socket.socket) -> None:
        raw.setblocking(False)
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        raw.setsockopt(socket.IPPROTO_TCP, _linux.TCP_NOTSENT_LOWAT, _UNSENT_LIMIT)
        self._raw = raw
        self.backlog: deque[Buffer] = deque()
        self.heard_at = trio.current_time()

    async def peer_starts_tls(self) -> bool:
        await self._wait(wait_readable)
        try:
            return self._raw.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE
        except OSError as error:
            raise _broken(error) from None

    async def start_tls(self, context: ssl.SSLContext, server_name: str | None) -> None:
        """Shake hands, as the client if ``server_name`` is given."""
        try:
            self._raw.getpeername()  # wrapping a socket that has been reset would leak it
            self._raw = secured = context.wrap_socket(
                self._raw,
                server_side=server_name is None,
                server_hostname=server_name,
                do_handshake_on_connect=False,
            )
            while True:
                try:
                    return secured.do_handshake()
                except ssl.SSLWantReadError:
                    await self._wait(wait_readable)
                except ssl.SSLWantWriteError:
                    await self._wait(wait_writable)
        except OSError as error:
            raise tls.explain(error, context) from None

    def write(self, *buffers: Buffer) -> None:
        """Send what the kernel takes now, and leave the rest for `drain`."""
        was_idle = not self.backlog
        self.backlog.extend(buffers)
        if was_idle:
            self._push()

    async def drain(self) -> None:
        if not self.backlog:
            await trio.lowlevel.checkpoint()
        while self.backlog:
            await self._wait(wait_writable)
            self._push()

    def _push(self) -> None:
        try:
            while self.backlog:
                if len(self.backlog) == 1 or isinstance(self._raw, ssl.SSLSocket):
                    self._advance(self._raw.send(self.backlog[0]))
                else:
                    self._advance(self._raw.sendmsg(self.backlog))
        except _WOULD_BLOCK:
            pass
        except OSError:
            # The reader finds out too, after it has had whatever did arrive.
            self.backlog.clear()

    def _advance(self, sent: int) -> None:
        backlog = self.backlog
        while backlog and sent >= len(backlog[0]):
            sent -= len(backlog.popleft())
        if sent:
            backlog[0] = memoryview(backlog[0])[sent:]

    async def read(self, most: int = _TLS_RECORD_SIZE) -> bytes:
        """Return some bytes. This waits first, which is cheaper than a read that finds nothing."""
        while True:
            if isinstance(self._raw, ssl.SSLSocket) and self._raw.pending():
                await trio.lowlevel.checkpoint()
            else:
                await self._wait(wait_readable)
            try:
                data = self._raw.recv(most)
            except _WOULD_BLOCK:
                continue
            except OSError as error:
                raise _broken(error) from None
            self._heard(len(data))
            return data

    async def fill(self, target: memoryview) -> None:
        filled = 0
        while filled < len(target):
            try:
                filled += self._heard(self._raw.recv_into(target[filled:]))
            except _WOULD_BLOCK:
                await self._wait(wait_readable)
            except OSError as error:
                raise _broken(error) from None

    def _heard(self, count: int) -> int:
        if not count:
            raise Broken(_CLOSED)
        self.heard_at = trio.current_time()
        return count

    async def _wait(self, until_ready: Callable[[int], Awaitable[None]]) -> None:
        if (descriptor := self._raw.fileno()) < 0:
            raise Broken(_CLOSED)
        try:
            await until_ready(descriptor)
        except trio.ClosedResourceError:
            raise Broken(_CLOSED) from None

    def close(self) -> None:
        self.backlog.clear()
        if self._raw.fileno() >= 0:
            trio.lowlevel.notify_closing(self._raw)
            with suppress(OSError):
                self._raw.close()


def _broken(error: OSError) -> Broken:
    return Broken(f"the connection broke: {error.strerror or error}")
