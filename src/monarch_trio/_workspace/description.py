"""What is to be synced, and what a sync did."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

import attrs

_AnyPath: TypeAlias = str | os.PathLike[str]


@attrs.frozen(init=False, unsafe_hash=False)
class Workspace:
    """Folders of this machine, for `HostMesh.sync_workspace` to copy.

    Args:
        dirs: A list of folders, or a dict from each to the name of its copy. By default a copy
            has the name of its folder.
    """

    dirs: dict[Path, str]
    """The absolute path of each folder, and the name of its copy."""

    def __init__(self, dirs: Iterable[_AnyPath] | Mapping[_AnyPath, str] = ()) -> None:
        if isinstance(dirs, str | bytes | os.PathLike):
            raise TypeError(f"Workspace() takes a list of folders: write [{dirs!r}]")
        names: dict[Path, str] = {}
        for given in dirs:
            folder = Path(os.path.abspath(os.path.expanduser(given)))
            name = dirs[given] if isinstance(dirs, Mapping) else folder.name
            _check_name(name, folder)
            if clash := [each for each in names if names[each] == name and each != folder]:
                raise ValueError(
                    f"{clash[0]} and {folder} would both be copied as {name!r}; "
                    "pass a dict that gives each a name"
                )
            names[folder] = name
        self.__attrs_init__(names)


def _check_name(name: object, folder: Path) -> None:
    usable = isinstance(name, str) and name.isprintable() and "/" not in name
    if not usable or name in ("", ".", ".."):
        raise ValueError(f"the copy of {folder} needs the name of one folder, not {name!r}")


@attrs.frozen
class WorkspaceChanges:
    """What a sync changed since the last. It is false if nothing did.

    Paths are sorted, and begin with the name of their folder's copy.
    """

    added: list[str]
    modified: list[str]
    removed: list[str]
    conda: bool = False
    """Whether the conda environment was shipped."""

    def __bool__(self) -> bool:
        return bool(self.added or self.modified or self.removed or self.conda)
