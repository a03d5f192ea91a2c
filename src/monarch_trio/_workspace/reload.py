"""What a running proc does after a sync: it mends its import path, and reloads if asked to."""

import ast
import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType

from .._runtime.context import current_node
from .._wire.definitions import forget_classes_that_use
from .folder import CODE

_NEVER_RELOADED = ("__main__", "monarch_trio")


def adopt(
    folder: str,
    path: Sequence[str],
    originals: Mapping[str, str],
    changed: Collection[str],
    reload: bool,
) -> None:
    """Paths are relative to the folder. ``originals`` maps the user's folders to their copies."""
    others = [entry for entry in sys.path if not str(entry).startswith(f"{folder}/")]
    sys.path[:] = [*(f"{folder}/{entry}" for entry in path), *others]
    importlib.invalidate_caches()
    files = dict(_workspace_modules(folder, originals, changed))
    for name, file in files.items():
        if file.endswith("/__init__.py"):  # it may have been imported from the original
            _point_at(sys.modules[name], f"{folder}/{os.path.dirname(file)}")
    stale: set[str] = current_node().extensions.setdefault(adopt, set())
    stale.update(name for name, file in files.items() if file in changed)
    if reload and stale:
        _reload(stale, {name: Path(folder, file) for name, file in files.items()})


def _workspace_modules(
    folder: str, originals: Mapping[str, str], changed: Collection[str]
) -> Iterator[tuple[str, str]]:
    """The loaded modules whose source is in the workspace, or just was, in the order of loading."""
    places = {f"{folder}/": "", **{f"{source}/": f"{copy}/" for source, copy in originals.items()}}
    for name, module in list(sys.modules.items()):
        if not issubclass(type(module), ModuleType) or name.partition(".")[0] in _NEVER_RELOADED:
            continue
        file = object.__getattribute__(module, "__dict__").get("__file__")  # wakes no lazy module
        if not (isinstance(file, str) and file.endswith(".py")):
            continue
        for place, copy in places.items():
            if file.startswith(place) and (path := copy + file[len(place) :]).startswith(CODE):
                known = path in changed or place == f"{folder}/"
                if known or os.path.exists(f"{folder}/{path}"):
                    yield name, path
                    break


def _point_at(package: ModuleType, copy: str) -> None:
    path = getattr(package, "__path__", None)
    if isinstance(path, list) and copy not in path:
        path[:1] = [copy]


def _reload(stale: set[str], files: Mapping[str, Path]) -> None:
    """Reload these modules and those that import them. What fails stays in ``stale``."""
    stale.intersection_update(files)
    imports = {name: _imports(name, files) for name in files}
    while importers := {name for name in files.keys() - stale if imports[name] & stale}:
        stale |= importers
    forget_classes_that_use(stale)

    def reload(name: str) -> None:
        _reload_one(name, files[name])
        stale.remove(name)

    while ready := [name for name in files if name in stale and not imports[name] & stale]:
        for name in ready:
            reload(name)
    # No order suits modules that import each other, so a first round lays out the new names.
    tangled = [name for name in files if name in stale]
    for name in tangled:
        with contextlib.suppress(Exception):
            _reload_one(name, files[name])
    for name in tangled:
        reload(name)


def _reload_one(name: str, file: Path) -> None:
    module = sys.modules[name]
    if not file.exists():
        del sys.modules[name]
        package, _, attribute = name.rpartition(".")
        if getattr(sys.modules.get(package), attribute, None) is module:
            delattr(sys.modules[package], attribute)
        return
    try:
        importlib.reload(module)
    except ModuleNotFoundError as error:
        if error.name != name:  # or it was loaded by its path, and has no name to be found by
            raise
    except SystemExit as error:  # it would end the proc, and the actors that run there
        raise ImportError(f"{name} raised {error!r} as it was reloaded") from error


def _imports(name: str, files: Mapping[str, Path]) -> set[str]:
    """Those of these modules that one may import as it is loaded."""
    file = files[name]
    package = name if file.name == "__init__.py" else name.rpartition(".")[0]
    found: set[str] = set()
    try:
        for node in _run_on_import(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                found.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                parts = (f"{base}.{alias.name}" for alias in node.names)
                found.update(part if part in files else base for part in parts)
    except (OSError, SyntaxError, ValueError, ImportError):
        pass  # reloading it will tell
    return found.intersection(files) - {name}


def _run_on_import(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.expr():
            return
        case ast.If(test=ast.Name(id="TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING")):
            children: Iterable[ast.AST] = node.orelse
        case _:
            children = ast.iter_child_nodes(node)
    for child in children:
        yield from _run_on_import(child)
