"""Finding the way from a value to the part of it that could not be pickled."""

import contextlib
import functools
import reprlib
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from .hints import declared_signature
from .pickler import Pickler, Unpicklable
from .signature import SCALARS, Form, too_deep

_SEARCH_LIMIT = 1_000_000


class _Route(NamedTuple):
    path: str
    code: str = ""
    """The last function or class on the way, in words that the path continues."""
    outer_path: str = ""
    """The path up to the first function or class."""

    def then(self, step: str) -> "_Route":
        return self._replace(path=self.path + step)

    def into(self, code: str, name: str) -> "_Route":
        return _Route(name, code, self.outer_path if self.code else self.path)


def explain(
    form: Form, name: str, value: object, failure: Unpicklable | RecursionError
) -> Exception:
    """The error for a value, called ``name``, that could not be pickled."""
    if isinstance(failure, RecursionError):
        return too_deep(form.place(name))
    route = _search(value, failure.culprit, _Route(name)) or _Route(name)
    reason = str(failure.__cause__) or type(failure.__cause__).__name__
    if route.code:
        where = f"{form.place(route.outer_path)} cannot be sent: {route.code} '{route.path}'"
        return TypeError(f"{where}: {reason}")
    return TypeError(f"{form.place(route.path)} cannot be sent: {reason}")


def _search(root: object, culprit: object, start: _Route) -> _Route | None:
    queue = deque([(root, start)])
    seen = {id(root): root}
    while queue and len(seen) < _SEARCH_LIMIT:
        value, route = queue.popleft()
        if value is culprit:
            return route
        # The search runs the user's code, whose errors must not hide the one being explained.
        with contextlib.suppress(Exception):
            for part, onward in _parts(value, route):
                if type(part) not in SCALARS and id(part) not in seen:
                    seen[id(part)] = part
                    queue.append((part, onward))
    return None


def _parts(value: Any, route: _Route) -> Iterator[tuple[object, _Route]]:
    if isinstance(value, type | types.FunctionType):
        if Pickler().reduce_definition(value) is not None:
            yield from (_class_parts if isinstance(value, type) else _function_parts)(value, route)
    elif isinstance(value, types.MethodType | classmethod | staticmethod):
        yield value.__func__, route
        yield getattr(value, "__self__", None), route.then(".__self__")
    elif isinstance(value, property):
        yield from ((accessor, route) for accessor in (value.fget, value.fset, value.fdel))
    elif not isinstance(value, types.ModuleType):
        yield from ((part, route.then(step)) for step, part in _contents(value))
        yield type(value), route


def _contents(value: Any) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield ".keys()", key
            yield f"[{reprlib.repr(key)}]", item
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        yield from ((f".{name}", getattr(value, name)) for name in value._fields)
    elif isinstance(value, list | tuple | deque):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif isinstance(value, set | frozenset):
        yield from (("{...}", item) for item in value)
    elif isinstance(value, functools.partial):
        yield from ((f".{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
    state = object.__getstate__(value)
    for attributes in state if isinstance(state, tuple) else (state,):
        yield from ((f".{name}", item) for name, item in (attributes or {}).items())


def _class_parts(cls: Any, route: _Route) -> Iterator[tuple[object, _Route]]:
    for name, attribute in vars(cls).items():
        yield attribute, route.into(f"{cls.__name__} has the class attribute", name)
    yield from ((base, route) for base in cls.__bases__)


def _function_parts(function: Any, route: _Route) -> Iterator[tuple[object, _Route]]:
    title = f"{function.__qualname__.rpartition('<locals>.')[2]}()"
    for name in _names(function.__code__):
        if name in function.__globals__:
            yield function.__globals__[name], route.into(f"{title} uses the global", name)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            yield cell.cell_contents, route.into(f"{title} uses the enclosing variable", name)
    for name, parameter in declared_signature(function).parameters.items():
        yield parameter.default, route.into(f"{title} has a default for", name)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)
