"""The door to the launchers, which are imported only when it is used."""

import os
from contextlib import AbstractAsyncContextManager

from ._mesh.host_mesh import HostMesh
from ._settings import Settings


def hosts_from_config(
    name: str,
    *,
    path: str | os.PathLike[str] | None = None,
    stream_logs: bool = True,
    fold_logs: bool = False,
    settings: Settings | None = None,
) -> AbstractAsyncContextManager[HostMesh]:
    """Open the hosts that the table ``name`` of the config file describes.

    The file is ``monarch.toml``, or a ``pyproject.toml`` with ``[tool.monarch-trio]``, in the
    working directory or the nearest one above it.

    Args:
        path: The file to read instead.

    Raises:
        ValueError: At once, naming the file and the key that is wrong.
        ConnectionError: On entry, if the hosts cannot be started or reached.
    """
    from .launch._file import read_hosts

    return read_hosts(name, path)(stream_logs=stream_logs, fold_logs=fold_logs, settings=settings)
