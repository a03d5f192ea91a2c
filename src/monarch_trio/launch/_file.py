"""The config file: where it is, and what its tables may hold."""

import functools
import os
import tomllib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import attrs

from .._mesh.host_mesh import HostMesh, read_certificates
from .._network.address import Address
from .._network.keys import Key
from ._fields import Names, count, name, option
from ._slurm import Slurm
from ._ssh import SSH

Open: TypeAlias = Callable[..., AbstractAsyncContextManager[HostMesh]]

_LARGEST_FILE = 1 << 20


@attrs.frozen(kw_only=True)
class _Local:
    # Never a mesh without dimensions, so that a program sees the same shape under every kind.
    hosts: int = count(default=1)

    def opener(self, folder: Path) -> Open:
        return functools.partial(HostMesh.local, self.hosts)


@attrs.frozen(kw_only=True)
class _Attach:
    urls: Sequence[str] = option(Names, 'a list of addresses, such as ["node1", "node2:7471"]')
    key: str = name()
    ca: str | None = name(default=None)

    def opener(self, folder: Path) -> Open:
        with _blaming("'urls'"):
            for url in self.urls:
                Address.parse(url)
        ca = None
        if self.ca is not None:
            with _blaming("'ca'"):
                read_certificates(ca := folder / os.path.expanduser(self.ca))
        with _blaming("'key'"):
            key = Key.load(folder / os.path.expanduser(self.key))
        return functools.partial(HostMesh.attach, self.urls, key=key, ca=ca)


_KINDS: dict[str, type[_Local | _Attach | SSH | Slurm]] = {
    "local": _Local,
    "attach": _Attach,
    "ssh": SSH,
    "slurm": Slurm,
}


def read_hosts(name: str, path: str | os.PathLike[str] | None) -> Open:
    file = _find() if path is None else Path(os.path.expanduser(path)).absolute()
    prefix = "tool.monarch-trio." * _is_pyproject(file)
    tables = _tables(file) or {}
    if not isinstance(tables.get(name), dict):
        found = [f"[{prefix}{each}]" for each, table in tables.items() if isinstance(table, dict)]
        raise ValueError(f"{file} has no table [{prefix}{name}]; it has {_listed(found)}")
    with _blaming(f"{file}: [{prefix}{name}]"):
        return _opener(tables[name], file.parent)


@contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"{place}: cannot read {error.filename}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{place}: {error}") from None


def _is_pyproject(file: Path) -> bool:
    return file.name.lower() == "pyproject.toml"


def _find() -> Path:
    here = Path.cwd()
    for folder in (here, *here.parents):
        for file in (folder / "monarch.toml", folder / "pyproject.toml"):
            if file.is_file() and _tables(file) is not None:
                # The file chooses commands to run, and anybody can leave one in /tmp.
                if folder != here and file.stat().st_uid not in (0, os.getuid()):
                    raise ValueError(f"{file} belongs to another user; to trust it, give its path")
                return file
    raise ValueError(
        f"there is no monarch.toml, nor a pyproject.toml with [tool.monarch-trio], in {here} "
        "or above it"
    )


def _tables(file: Path) -> dict[str, Any] | None:
    try:
        if file.stat().st_size > _LARGEST_FILE:
            raise ValueError("it is larger than 1 MiB")
        document: Any = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not saved as UTF-8, which TOML must be") from None
    except ValueError as error:
        raise ValueError(f"cannot read {file} as TOML: {error}") from None
    for key in ("tool", "monarch-trio") * _is_pyproject(file):
        if not isinstance(document := document.get(key), dict):
            return None
    return dict(document)


def _opener(table: dict[str, Any], folder: Path) -> Open:
    kind = table.pop("kind", None)
    if not isinstance(kind, str) or kind not in _KINDS:
        problem = "is missing" if kind is None else f"cannot be {kind!r}"
        raise ValueError(f"'kind' {problem}; the kinds are {_listed(_KINDS)}")
    fields = attrs.fields_dict(_KINDS[kind])
    allowed = f"the keys of the kind {kind} are {_listed(sorted(fields))}"
    for key in table:
        if key not in fields:
            raise ValueError(f"{key!r} is unknown; {allowed}")
    for key, field in fields.items():
        if field.default is attrs.NOTHING and key not in table:
            raise ValueError(f"{key!r} is missing; {allowed}")
    hosts = _KINDS[kind](**table)
    return hosts.open if isinstance(hosts, SSH | Slurm) else hosts.opener(folder)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(names) or "none"
