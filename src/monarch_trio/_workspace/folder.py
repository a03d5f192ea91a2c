"""The copy on a host. This runs in a proc of its own, and follows no link when it writes.

Files arrive in pieces in ``incoming``, under numbers. Only when all are whole are they renamed.
"""

import contextlib
import os
import shutil
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Concatenate, ParamSpec, TypeAlias, TypeVar

from .._runtime.context import current_node

P = ParamSpec("P")
T = TypeVar("T")

Mark: TypeAlias = tuple[int, int, int]
"""The mode, size and second of a copy. Each version of a file has another second."""

Piece: TypeAlias = tuple[int, bytes]
"""A file's number, and the next of its bytes."""

CODE = "dirs"
"""The subfolder that holds the copies of the user's folders."""

_INCOMING = "incoming"
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def on_own_folder(
    folders: Mapping[str, str],
    function: Callable[Concatenate[str, P], T],
    *args: P.args,
    **kwargs: P.kwargs,
) -> T:
    """Call a function with this host's folder first."""
    return function(folders[current_node().identity.host.id], *args, **kwargs)


def survey(folder: str, marks: Mapping[str, Mark]) -> list[str]:
    """Clear away what an interrupted sync has left, and return the files that are not as marked."""
    lacking = []
    with _descend(folder, ()) as root:
        _remove(root, _INCOMING)
        for path, (mode, size, second) in marks.items():
            try:
                found = os.lstat(path, dir_fd=root)
            except OSError:
                lacking.append(path)
            else:
                if found.st_mtime != second or found.st_size != size or found.st_mode != mode:
                    lacking.append(path)
    return lacking


def receive(folder: str, pieces: Iterable[Piece]) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
    with _descend(folder, [_INCOMING]) as incoming:
        for number, data in pieces:
            with open(os.open(str(number), flags, 0o600, dir_fd=incoming), "ab") as file:
                file.write(data)


def commit(folder: str, arrived: Mapping[int, tuple[str, Mark]], removed: Iterable[str]) -> None:
    for path in removed:
        _delete(folder, _parts(path))
    by_parent: dict[tuple[str, ...], list[tuple[str, str, Mark]]] = {}
    for number, (path, mark) in arrived.items():
        *parent, name = _parts(path)
        by_parent.setdefault(tuple(parent), []).append((str(number), name, mark))
    with _descend(folder, [_INCOMING]) as incoming:
        for parts, files in by_parent.items():
            with _descend(folder, parts) as target:
                for staged, name, mark in files:
                    _finish(incoming, staged, mark)
                    _move(incoming, staged, target, name)


def _parts(path: str) -> list[str]:
    parts = path.split("/")
    if not {"", ".", ".."}.isdisjoint(parts):
        raise ValueError(f"{path!r} is not a path inside the workspace")
    return parts


@contextlib.contextmanager
def _descend(folder: str, parts: Sequence[str], *, make: bool = True) -> Iterator[int]:
    """Open a subfolder. With ``make``, a folder replaces whatever else is on the way."""
    fd = os.open(folder, _FOLDER)
    try:
        for part in parts:
            if make and not _is_folder(fd, part):
                _remove(fd, part)
                os.mkdir(part, dir_fd=fd)
            outer, fd = fd, os.open(part, _FOLDER, dir_fd=fd)
            os.close(outer)
        yield fd
    finally:
        os.close(fd)


def _is_folder(parent: int, name: str) -> bool:
    try:
        return stat.S_ISDIR(os.lstat(name, dir_fd=parent).st_mode)
    except FileNotFoundError:
        return False


def _remove(parent: int, name: str) -> None:
    if _is_folder(parent, name):
        shutil.rmtree(name, dir_fd=parent)
    else:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(name, dir_fd=parent)


def _finish(incoming: int, staged: str, mark: Mark) -> None:
    mode, _, second = mark
    with open(os.open(staged, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=incoming), "rb") as file:
        if stat.S_ISLNK(mode):
            os.unlink(staged, dir_fd=incoming)
            os.symlink(file.read(), staged, dir_fd=incoming)
        else:
            os.chmod(file.fileno(), stat.S_IMODE(mode))
    os.utime(staged, (second, second), dir_fd=incoming, follow_symlinks=False)


def _move(incoming: int, staged: str, target: int, name: str) -> None:
    if _is_folder(target, name):
        _remove(target, name)
    os.rename(staged, name, src_dir_fd=incoming, dst_dir_fd=target)


def _delete(folder: str, parts: list[str]) -> None:
    """Delete a file, and then the folders that it leaves empty, which Python would import."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        with _descend(folder, parts[:-1], make=False) as parent:
            if not _is_folder(parent, parts[-1]):
                os.unlink(parts[-1], dir_fd=parent)
        for depth in range(len(parts) - 1, 1, -1):
            with _descend(folder, parts[:depth], make=False) as inner:
                if set(os.listdir(inner)) - {"__pycache__"}:
                    return
            with _descend(folder, parts[: depth - 1], make=False) as outer:
                _remove(outer, parts[depth - 1])
