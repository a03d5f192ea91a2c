"""The files of the controller's folders, and which of them have changed. This blocks."""

import hashlib
import io
import os
import stat
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

import trio

from .folder import Mark
from .ignore import Rules

Stamp: TypeAlias = tuple[int, int, int, int]

_SECOND = 10**9
_CLOCK_TICK = 50 * 10**6
_COARSE_CLOCK_TICK = 2 * _SECOND


class File(NamedTuple):
    source: str
    stamp: Stamp | None
    """While the source has this, it is unchanged. None if it was too fresh to tell."""
    digest: bytes
    mark: Mark


def open_source(source: str, mode: int) -> io.BytesIO | io.BufferedReader:
    """The content of a link is its text. Nothing is followed."""
    if stat.S_ISLNK(mode):
        return io.BytesIO(os.fsencode(os.readlink(source)))
    return open(os.open(source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb")


def walk(folder: str, name: str, rules: Rules | None) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """Give each file and link with the path of its copy, which begins with ``name``."""
    top, pending = folder, [(folder, name, rules)]
    while pending:
        trio.from_thread.check_cancelled()
        folder, name, rules = pending.pop()
        try:
            entries = list(os.scandir(folder))
        except FileNotFoundError:
            continue
        if rules and folder != top and any(entry.name == "pyvenv.cfg" for entry in entries):
            continue  # a virtual environment is for one machine, and must never be reloaded
        rules = rules and rules.within(folder)
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                if not (rules and rules.ignores(entry.path + "/")):
                    pending.append((entry.path, f"{name}/{entry.name}", rules))
            elif (entry.is_symlink() or entry.is_file()) and not (
                rules and rules.ignores(entry.path)
            ):
                yield f"{name}/{entry.name}", entry


class Scanner:
    def __init__(self, rules: Rules | None) -> None:
        self._rules = rules
        self._known: dict[str, File] = {}
        """The last version of each file, even of one that is gone."""

    def scan(self, dirs: Mapping[str, Path]) -> dict[str, File]:
        files = {}
        for name, given in dirs.items():
            folder = given.resolve()
            os.scandir(folder).close()  # one that is missing is not one that has been emptied
            for path, entry in walk(str(folder), name, self._rules and self._rules.above(folder)):
                try:
                    files[path] = self._examine(path, entry)
                except FileNotFoundError:
                    continue  # an editor's temporary file
        return files

    def distrust(self, path: str) -> None:
        """What was sent is not what was scanned, so the next scan must find a change."""
        self._known[path] = self._known[path]._replace(stamp=None, digest=b"")

    def _examine(self, path: str, entry: os.DirEntry[str]) -> File:
        status, known = entry.stat(follow_symlinks=False), self._known.get(path)
        stamp = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        if known is not None and known.stamp == stamp and known.source == entry.path:
            return known
        trio.from_thread.check_cancelled()
        settled, mode = _is_settled(status), _mode_of_copy(status.st_mode)
        with open_source(entry.path, mode) as content:
            digest = hashlib.file_digest(content, "sha256").digest()
            size = content.seek(0, os.SEEK_END)
        if known is not None and (known.digest, known.mark[0]) == (digest, mode):
            mark = known.mark
        else:
            # Python takes a source of the same size and second for the one that it has compiled.
            earliest = 0 if known is None else known.mark[2] + 1
            mark = mode, size, max(earliest, status.st_mtime_ns // _SECOND)
        file = self._known[path] = File(entry.path, stamp if settled else None, digest, mark)
        return file


def _is_settled(status: os.stat_result) -> bool:
    """Whether another write would change the file's times, which advance in ticks."""
    tick = _CLOCK_TICK if status.st_ctime_ns % _SECOND else _COARSE_CLOCK_TICK
    return time.time_ns() - status.st_ctime_ns > tick


def _mode_of_copy(mode: int) -> int:
    if stat.S_ISLNK(mode):
        return stat.S_IFLNK | 0o777
    return stat.S_IFREG | (0o755 if mode & stat.S_IXUSR else 0o644)
