"""A folder of checkpoints: its layout, its lock, and the renames that make changes atomic."""

import fcntl
import os
import re
import shutil
import time
import uuid
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import attrs
import msgspec

from ._errors import CheckpointError, whole_number

FORMAT_VERSION = 1

LOCK_PATIENCE = 5.0
"""How long to wait for the procs of a run that has just been killed to let go of the folder."""

_COMPLETE = re.compile(r"step-(\d{8,})(?:\+(\d+))?")
_PARTIAL = re.compile(r"partial-[0-9a-f]{32}")
_MANIFEST = "manifest.json"

Checksums = dict[str, tuple[int, int]]
"""The size and CRC-32 of files, by name."""


def _absolute(path: str | os.PathLike[str]) -> Path:
    if not os.fspath(path):
        raise ValueError("the folder for checkpoints has an empty name")
    return Path(path).expanduser().absolute()


def _at_least_one(_: object, field: "attrs.Attribute[int]", value: int) -> None:
    whole_number(field.name, value)


@attrs.frozen
class Checkpoints:
    """Where and how often a run saves its state."""

    folder: Path = attrs.field(converter=_absolute)
    """A folder that all the ranks see under this name."""

    every: int = attrs.field(validator=_at_least_one)
    """The number of steps from one checkpoint to the next."""

    keep: int = attrs.field(default=3, validator=_at_least_one)
    """How many of the latest checkpoints stay."""

    deadline: float = attrs.field(default=25.0, validator=attrs.validators.gt(0))
    """The seconds that saving may take after Ctrl-C, SIGTERM or cancellation."""


def try_lock(file: IO[Any]) -> bool:
    """Lock a file for as long as it is open, unless someone else has."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def _sync_names(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksums(checkpoint: Path, names: Iterable[str]) -> Checksums:
    found = {}
    for name in names:
        size = crc = 0
        with (checkpoint / name).open("rb") as file:
            while chunk := file.read(1 << 20):
                size, crc = size + len(chunk), zlib.crc32(chunk, crc)
        found[name] = size, crc
    return found


def find_damage(checkpoint: Path, share: slice = slice(None)) -> str | None:
    """Say what is wrong with a share of a checkpoint's files, if anything is."""
    try:
        manifest = msgspec.json.decode((checkpoint / _MANIFEST).read_bytes(), type=Checksums)
        for name, (size, crc) in checksums(checkpoint, sorted(manifest)[share]).items():
            if size != manifest[name][0]:
                return f"{name} has {size} bytes instead of {manifest[name][0]}"
            if crc != manifest[name][1]:
                return f"{name} does not match its checksum"
    except (FileNotFoundError, NotADirectoryError) as error:
        return f"{Path(error.filename).name} is missing"
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        return f"{_MANIFEST} cannot be read: {error}"
    return None if manifest else f"{_MANIFEST} lists no files"


class Folder:
    """The right to change a folder of checkpoints, which one process has at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(parents=True, exist_ok=True)
        self._lock = (path / "lock").open("a")
        try:
            self._wait_for_lock()
            self._check_format()
            for entry in path.iterdir():
                if _PARTIAL.fullmatch(entry.name):
                    shutil.rmtree(entry)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._lock.close()

    def _wait_for_lock(self) -> None:
        deadline = time.monotonic() + LOCK_PATIENCE
        while not try_lock(self._lock):
            if time.monotonic() > deadline:
                raise CheckpointError(f"another run is using {self.path}")
            time.sleep(0.01)

    def _check_format(self) -> None:
        marker = self.path / "format.json"
        if not marker.exists():
            if found := self.newest_first():
                raise CheckpointError(
                    f"{self.path} holds {found[0].name} but no format.json. If the checkpoint was "
                    "copied here, copy that file too; if it is another program's, use a new folder"
                )
            draft = marker.with_suffix(".draft")
            write_durably(draft, msgspec.json.encode({"version": FORMAT_VERSION}) + b"\n")
            draft.rename(marker)
        try:
            version = msgspec.json.decode(marker.read_bytes(), type=dict[str, object])["version"]
        except (msgspec.DecodeError, UnicodeDecodeError, KeyError):
            raise CheckpointError(f"{marker} is damaged: it should give a version") from None
        if version != FORMAT_VERSION:
            raise CheckpointError(
                f"{self.path} has format version {version!r}, and this release of monarch_trio "
                f"reads version {FORMAT_VERSION}"
            )

    def _complete(self) -> list[tuple[int, int, Path]]:
        matches = ((_COMPLETE.fullmatch(path.name), path) for path in self.path.iterdir())
        found = [(int(match[1]), int(match[2] or 0), path) for match, path in matches if match]
        return sorted(found, reverse=True)

    def newest_first(self) -> list[Path]:
        return [path for _, _, path in self._complete()]

    def _partial_name(self) -> Path:
        return self.path / f"partial-{uuid.uuid4().hex}"

    def begin(self) -> Path:
        """Make a folder to write a checkpoint in. Until `commit`, it does not count."""
        partial = self._partial_name()
        partial.mkdir()
        return partial

    def commit(self, partial: Path, step: int, manifest: Checksums) -> None:
        write_durably(partial / _MANIFEST, msgspec.json.encode(manifest, order="sorted"))
        _sync_names(partial)
        # A recorded call can change the state without a step. The earlier one goes only afterwards.
        earlier = [revision for other, revision, _ in self._complete() if other == step]
        partial.rename(self.path / (f"step-{step:08}" + (f"+{earlier[0] + 1}" if earlier else "")))
        _sync_names(self.path)

    def prune(self, keep: int) -> None:
        kept: set[int] = set()
        for step, _, path in self._complete():
            if step in kept or len(kept) == keep:
                # Half of a checkpoint must never be left under the name of a whole one.
                shutil.rmtree(path.rename(self._partial_name()))
            else:
                kept.add(step)

    def set_aside(self, damaged: Path) -> Path:
        """Give a damaged checkpoint a name under which it is neither loaded nor pruned."""
        return damaged.rename(self.path / f"damaged-{damaged.name}-{uuid.uuid4().hex[:8]}")
