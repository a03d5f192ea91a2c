"""The routes, as an ASGI application. All lie below a secret first segment, the token."""

import hmac
import socket
from importlib import resources
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

import hypercorn
import msgspec
import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext

from .._errors import logger
from ._metrics import render_metrics
from ._survey import Surveyor
from ._text import render_stacks, render_status

_TEXT, _JSON = "text/plain; charset=utf-8", "application/json"
_FILES = {
    "": ("index.html", "text/html; charset=utf-8"),
    "page.css": ("page.css", "text/css; charset=utf-8"),
    "page.js": ("page.js", "text/javascript; charset=utf-8"),
}
_HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "referrer-policy": "no-referrer",  # the address holds the token
    "x-content-type-options": "nosniff",
}


class Response(NamedTuple):
    body: bytes
    content_type: str = _TEXT
    status: int = 200
    headers: tuple[tuple[str, str], ...] = ()


async def _close_when_cancelled(stream: trio.SocketStream) -> None:
    async with stream:
        await trio.sleep_forever()


class Application:
    def __init__(self, surveyor: Surveyor, token: str) -> None:
        self._surveyor = surveyor
        self._token = token

    async def serve(self, listener: socket.socket) -> None:
        config = hypercorn.Config()
        config.errorlog = logger.getChild("admin")
        application, worker = ASGIWrapper(self), WorkerContext(None)

        # `hypercorn.trio.serve` gives no hold on a connection. Under it, a malformed request ends
        # the whole server, and a client that stops reading keeps it from ever being cancelled.
        async def serve_connection(stream: Any) -> None:
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(_close_when_cancelled, stream)
                    await TCPServer(application, config, worker, {}, stream).run()
                    nursery.cancel_scope.cancel()
            except* Exception as errors:
                logger.debug("the admin view dropped a connection", exc_info=errors)

        trio_listener = trio.SocketListener(trio.socket.from_stdlib_socket(listener))
        await trio.serve_listeners(serve_connection, [trio_listener])

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            query = dict(parse_qsl(scope["query_string"].decode(errors="replace")))
            body, kind, status, extra = await self._respond(scope["method"], scope["path"], query)
            headers = _HEADERS | dict(extra, **{"content-type": kind})
            encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
            await send({"type": "http.response.start", "status": status, "headers": encoded})
            await send({"type": "http.response.body", "body": body})

    async def _respond(self, method: str, path: str, query: dict[str, str]) -> Response:
        token, slash, route = path.removeprefix("/").partition("/")
        if not hmac.compare_digest(token.encode(), self._token.encode()):
            return Response(
                b"Use the whole URL that serve_admin gave, token and all.\n", status=403
            )
        if method not in ("GET", "HEAD"):
            return Response(
                b"This view is read-only.\n", status=405, headers=(("allow", "GET, HEAD"),)
            )
        if not slash:
            return Response(b"", status=307, headers=(("location", f"{token}/"),))
        if route in _FILES:
            name, kind = _FILES[route]
            return Response((resources.files(__package__) / "page" / name).read_bytes(), kind)
        if route in ("status.json", "status.txt", "metrics"):
            return await self._status(route)
        if route in ("stacks.json", "stacks.txt"):
            return await self._stacks(route, query)
        return Response(b"There is no such page.\n", status=404)

    async def _status(self, route: str) -> Response:
        status, _ = await self._surveyor.survey()
        if route == "metrics":
            # A large mesh has enough series to hold up the program's own loop.
            body = await trio.to_thread.run_sync(render_metrics, status)
            return Response(body, "text/plain; version=0.0.4; charset=utf-8")
        if route == "status.txt":
            return Response(render_status(status).encode())
        return Response(msgspec.json.encode(status), _JSON)

    async def _stacks(self, route: str, query: dict[str, str]) -> Response:
        proc = query.get("proc") if route == "stacks.json" else None
        status, stacks = await self._surveyor.survey(stacks=True, proc=proc)
        if route == "stacks.txt":
            return Response(render_stacks(status, stacks, everything="all" in query).encode())
        if proc is not None and proc not in [each.id for each in status.procs]:
            return Response(b"There is no such proc.\n", status=404)
        return Response(msgspec.json.encode(stacks), _JSON)
