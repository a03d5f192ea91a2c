"""Shipping the active conda environment. conda-pack makes a copy of it that can be moved."""

from __future__ import annotations

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import attrs
import trio

from .._wire import messages as wire
from .copiers import Copiers, open_copiers
from .scan import Scanner, walk

if TYPE_CHECKING:
    from .._mesh.host_mesh import HostMesh

_PACKED, _ARRIVED, _ARCHIVE = "packed", "arrived", "environment.tar"
_READY = ".monarch-trio-ready"


@attrs.frozen
class Environment:
    prefix: Path
    name: str
    """Of its copy. Each version has its own, since running procs still use the earlier ones."""

    @classmethod
    async def active(cls) -> Environment:
        prefix = os.environ.get("CONDA_PREFIX")
        if not prefix:
            raise RuntimeError("conda=True needs an active environment; CONDA_PREFIX is not set")
        if not await trio.Path(prefix, "conda-meta").is_dir():
            raise RuntimeError(f"CONDA_PREFIX is {prefix}, which is not a conda environment")
        if importlib.util.find_spec("conda_pack") is None:
            raise ModuleNotFoundError("conda=True needs conda-pack, the `conda` extra")
        return cls(Path(prefix), f"conda-{await trio.to_thread.run_sync(_fingerprint, prefix)}")

    def on(self, folder: str) -> wire.Conda:
        prefix = f"{folder}/{self.name}"
        runs_controller = self.prefix.resolve() == Path(sys.prefix).resolve()
        return wire.Conda(prefix, f"{prefix}/bin/python" if runs_controller else None)

    async def ship(self, copiers: Copiers, home: HostMesh) -> bool:
        """Return whether any host lacked it."""
        ready = await copiers.run(_is_ready, self.name)
        if all(ready):
            return False
        copiers = copiers.only([index for index, has_it in enumerate(ready) if not has_it])
        # In a proc, which can be killed, and in a folder that the daemon removes.
        async with open_copiers(home) as packer:
            [packed] = await packer.run(_pack, str(self.prefix))
            scanner = Scanner(None)
            files = await trio.to_thread.run_sync(scanner.scan, {_ARRIVED: packed})
            await copiers.send(files, [], scanner)
            await packer.run(_discard_packed)
        await copiers.run(_unpack, self.name)
        return True


def _fingerprint(prefix: str) -> str:
    facts = [
        (path, (status := entry.stat(follow_symlinks=False)).st_size, status.st_mtime_ns)
        for path, entry in walk(prefix, prefix, None)
        if "/__pycache__/" not in path
    ]
    return hashlib.sha256(ascii(sorted(facts)).encode()).hexdigest()[:12]


def _is_ready(folder: str, name: str) -> bool:
    return Path(folder, name, _READY).exists()


def _discard_packed(folder: str) -> None:
    shutil.rmtree(Path(folder, _PACKED), ignore_errors=True)


def _pack(folder: str, prefix: str) -> Path:
    import conda_pack  # type: ignore[import-untyped]

    _discard_packed(folder)
    (packed := Path(folder, _PACKED)).mkdir()
    tempfile.tempdir = str(packed)
    conda_pack.pack(
        prefix=prefix,
        output=str(packed / _ARCHIVE),
        ignore_editable_packages=True,
        ignore_missing_files=True,  # as when pip has upgraded one of conda's packages
    )
    return packed


def _unpack(folder: str, name: str) -> None:
    prefix, archive = Path(folder, name), Path(folder, _ARRIVED, _ARCHIVE)
    shutil.rmtree(prefix, ignore_errors=True)  # an interrupted attempt's
    prefix.mkdir()
    with tarfile.open(archive) as members:
        members.extractall(prefix, filter="tar")
    archive.unlink()
    subprocess.run([sys.executable, "-E", prefix / "bin" / "conda-unpack"], check=True)
    (prefix / _READY).touch(exist_ok=False)
