"""The folder of one controller's workspace on this host, and what procs are told of it."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
import trio

from .._wire import messages as wire

if TYPE_CHECKING:
    from .host import Host

COPIERS = "monarch_trio.sync_workspace"
"""The name of the procs that fill the folder. What is in it must not be able to break them."""

_NEVER_SYNCED = ("torch", "monarch_trio")


class HostWorkspace:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._folder: str | None = None
        self._use: wire.UseWorkspace | None = None

    def open(self, source: str, request: wire.OpenWorkspace) -> None:
        try:
            self._folder = self._ensure_folder()
        except OSError as error:
            self._host.reply(source, request.id, error)
        else:
            self._host.reply(source, request.id, self._folder)

    def _ensure_folder(self) -> str:
        """A cleaner of temporary files may have removed it since the last sync."""
        if (scratch := self._host.daemon.scratch) is None:
            raise OSError("its procs are tasks of this process, and import what it imports")
        with contextlib.suppress(FileExistsError):
            os.mkdir(scratch, 0o700)
        found = os.lstat(scratch)
        if found.st_uid != os.geteuid() or found.st_mode & 0o077:
            raise FileExistsError(f"{scratch} is not the daemon's own")
        folder = self._folder or os.path.join(scratch, f"{self._host.daemon.random_id():x}")
        with contextlib.suppress(FileExistsError):
            os.mkdir(folder)
            # Or a project that holds the temporary folder would be synced with its own copies.
            Path(folder, ".gitignore").write_text("*\n")
        return folder

    def use(self, source: str, use: wire.UseWorkspace) -> None:
        if use.conda is None and self._use is not None:
            use = msgspec.structs.replace(use, conda=self._use.conda)
        self._use = use
        procs = [
            address
            for group in self._host.procs.groups.values()
            for address, terminal in group.terminals.items()
            if terminal.expected and not group.ending
        ]
        self._host.reply(source, use.id, procs)

    def adapt(self, order: wire.SpawnProcs) -> wire.SpawnProcs:
        """Have an order's procs import from the workspace, and run in its environment."""
        if (use := self._use) is None or order.name == COPIERS:
            return order
        origin = order.origin
        env = _activation(use.conda, origin) if use.conda else {}
        if any(module.partition(".")[0] not in _NEVER_SYNCED for module in order.preload):
            # Another environment means another fork server, and the last one may hold old code.
            env["MONARCH_TRIO_WORKSPACE_VERSION"] = str(use.version)
        python = use.conda.python if use.conda else None
        procs = [
            msgspec.structs.replace(
                spec,
                command=wire.Command(
                    spec.command.program or python, spec.command.args, env | spec.command.env
                ),
            )
            for spec in order.procs
        ]
        origin = msgspec.structs.replace(origin, path=(*map(os.fsencode, use.path), *origin.path))
        return msgspec.structs.replace(order, procs=procs, origin=origin)

    async def remove(self) -> None:
        if (folder := self._folder) is None:
            return
        await trio.to_thread.run_sync(functools.partial(shutil.rmtree, folder, ignore_errors=True))
        self._folder = self._use = None
        with contextlib.suppress(OSError):  # other controllers may have folders there
            os.rmdir(os.path.dirname(folder))


def _activation(conda: wire.Conda, origin: wire.Origin) -> dict[str, str]:
    path = os.fsdecode((origin.environ or os.environb).get(b"PATH", os.fsencode(os.defpath)))
    return {"CONDA_PREFIX": conda.prefix, "PATH": f"{conda.prefix}/bin{os.pathsep}{path}"}
