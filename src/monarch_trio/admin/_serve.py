"""The block that serves the view."""

import ipaddress
import os
import re
import secrets
import socket
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from urllib.parse import urlsplit

from .._mesh.host_mesh import HostMesh
from .._nurseries import open_hidden_nursery

_URL_VARIABLE = "MONARCH_ADMIN_URL"
_advertised: list[str | None] = []
"""What the variable was at first, and then each open view's URL."""


@asynccontextmanager
async def serve_admin(
    host_meshes: HostMesh | Iterable[HostMesh],
    admin_addr: str | None = None,
    telemetry_url: str | None = None,
) -> AsyncIterator[str]:
    """Serve a read-only view of host meshes and all that runs on them, and yield its URL.

    The URL holds the token, which is random unless ``MONARCH_ADMIN_TOKEN`` is set. For the length
    of the block, the URL is also in ``MONARCH_ADMIN_URL``. This needs the ``admin`` extra.

    Args:
        admin_addr: ``host:port`` to listen on. The default is ``MESH_ADMIN_ADDR``, and then a free
            port on loopback.
        telemetry_url: An ``http`` or ``https`` address for the page to link to.
    """
    # Procs and the command line import this package too, and need no web server.
    try:
        from ._app import Application
    except ModuleNotFoundError as error:
        raise ImportError(
            "serve_admin needs an extra: pip install 'monarch-trio[admin]'"
        ) from error
    from ._survey import Surveyor

    meshes = list(host_meshes) if isinstance(host_meshes, Iterable) else [host_meshes]
    if not meshes or not all(isinstance(mesh, HostMesh) for mesh in meshes):
        raise TypeError(f"serve_admin() takes a HostMesh or a list of them, not {host_meshes!r}")
    for mesh in meshes:
        mesh._node.check_usable()
    if telemetry_url is not None and not re.match("https?://", telemetry_url, re.IGNORECASE):
        raise ValueError(f"telemetry_url must begin with http:// or https://: {telemetry_url!r}")
    token = _token()
    application = Application(Surveyor(meshes, telemetry_url), token)
    with _listen(admin_addr or os.environ.get("MESH_ADMIN_ADDR") or "127.0.0.1:0") as listener:
        url = f"http://{_authority(listener)}/{token}"
        async with open_hidden_nursery() as nursery:
            nursery.start_soon(application.serve, listener)
            with _advertising(url):
                yield url
            nursery.cancel_scope.cancel()


def _token() -> str:
    token = os.environ.get("MONARCH_ADMIN_TOKEN") or secrets.token_urlsafe(24)
    if not re.fullmatch(r"[\w-]{16,}", token, re.ASCII):
        raise ValueError("MONARCH_ADMIN_TOKEN must be 16 or more letters, digits, '-' or '_'")
    return token


def _listen(address: str) -> socket.socket:
    try:
        parts = urlsplit(f"//{address.strip()}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if host is None or port is None or parts.path:
        raise ValueError(f"the admin address must be like 127.0.0.1:8265 or [::1]:0: {address!r}")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise OSError(error.errno, f"cannot serve on {address}: {error.strerror}") from None


def _authority(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = socket.gethostname()
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@contextmanager
def _advertising(url: str) -> Iterator[None]:
    """The newest view is the one in the environment. A notebook may close them in any order."""
    if len(_advertised) < 2:
        _advertised[:] = [os.environ.get(_URL_VARIABLE)]
    _advertised.append(url)
    os.environ[_URL_VARIABLE] = url
    try:
        yield
    finally:
        _advertised.remove(url)
        if (previous := _advertised[-1]) is None:
            os.environ.pop(_URL_VARIABLE, None)
        else:
            os.environ[_URL_VARIABLE] = previous
