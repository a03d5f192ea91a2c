"""What an endpoint takes and returns, in a form that can travel and check values."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from inspect import Parameter
from types import NoneType
from typing import Any, Self, get_args

from . import hints
from .checks import Check, Walk
from .tables import Tables

SCALARS = frozenset({NoneType, bool, int, float, complex, str, bytes})
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def too_deep(label: str) -> ValueError:
    return ValueError(f"{label} is nested too deeply to send; flatten it")


class Form:
    """The check for one value. ``label`` names that value in errors."""

    def __init__(self, annotation: Any, label: str) -> None:
        self.annotation = annotation
        self.label = label
        self._check: Check | None = None
        self._plain_type = NoneType if annotation is None else annotation

    def __reduce__(self) -> tuple[Any, ...]:
        return Form, (self.annotation, self.label)

    def __repr__(self) -> str:
        return f"Form({self.annotation!r}, {self.label!r})"

    def check(self, value: object, name: str = "", tables: Tables | None = None) -> None:
        """Raise `TypeError` unless the value fits. The path in the error starts with ``name``.

        The long lists of records met on the way are added to ``tables``.
        """
        kind = type(value)
        if self._plain_type is Any or (kind is self._plain_type and not _has_fields(kind)):
            return
        walk = Walk({} if tables is None else tables)
        try:
            mismatch = (self._check or self._compile())((value,), walk)
        except RecursionError:
            raise too_deep(self.place(name)) from None
        if mismatch:
            raise TypeError(f"{self.place(name + mismatch.path)}: {mismatch.problem}")

    def place(self, path: str) -> str:
        """Words for a place inside the value."""
        return f"{self.label} '{path}'" if path else self.label

    def _compile(self) -> Check:
        # Imported late: a process whose messages are scalars and tensors never loads cattrs.
        from .converter import compile_check

        self._check = compile_check(self.annotation)
        return self._check


def _has_fields(kind: type) -> bool:
    return kind not in SCALARS and kind.__module__ not in ("torch", "numpy")


class Signature:
    """The parameters that a caller fills in, and the form of the result."""

    def __init__(
        self, label: str, parameters: Sequence[tuple[str, int, bool, Any]], result: Form
    ) -> None:
        """Each parameter is its name, kind, whether it has a default, and annotation."""
        self.label = label
        self.result = result
        self._parameters = parameters
        self._forms = {name: Form(hint, f"{label}() argument") for name, *_, hint in parameters}
        self._positional = [
            (name, self._forms[name]) for name, kind, *_ in parameters if kind in _POSITIONAL
        ]
        self._keywords = {name for name, kind, *_ in parameters if kind in _NAMED}
        self._required = [
            name for name, kind, optional, _ in parameters if not optional and kind not in _VARIADIC
        ]
        # The numbers of arguments that make a whole call without any keyword.
        fewest = list(self._forms).index(self._required[-1]) + 1 if self._required else 0
        self._plain_counts = range(fewest, len(self._positional) + 1)

    @classmethod
    def of(cls, function: Callable[..., Any], label: str, *, skip: int) -> Self:
        """Read a function's signature, less the ``skip`` parameters that the callee fills in.

        With ``skip=2`` the second parameter is a response port, which gives the result's form.
        """
        if function is object.__init__:
            return cls(label, (), Form(None, f"{label}() result"))
        declared = hints.declared_signature(function)
        resolve = _resolver(function)
        parameters = list(declared.parameters.values())
        skipped = [p for p in parameters[:skip] if p.kind in _POSITIONAL]
        if skip < 2:
            result = resolve(declared.return_annotation)
        else:
            port = resolve(skipped[1].annotation) if len(skipped) > 1 else Any
            result = next(iter(get_args(port)), Any)
        sent = [
            (p.name, int(p.kind), p.default is not p.empty, resolve(p.annotation))
            for p in parameters[len(skipped) :]
        ]
        return cls(label, sent, Form(result, f"{label}() result"))

    def __reduce__(self) -> tuple[Any, ...]:
        return Signature, (self.label, self._parameters, self.result)

    def __repr__(self) -> str:
        return f"<Signature of {self.label}>"

    def check(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any], tables: Tables | None = None
    ) -> None:
        """Raise `TypeError` unless the arguments fit, in number and in type."""
        if not kwargs and len(args) in self._plain_counts:
            for index, value in enumerate(args):
                name, form = self._positional[index]
                form.check(value, name, tables)
        else:
            for form, name, value in self.bind(args, kwargs):
                form.check(value, name, tables)

    def bind(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Iterator[tuple[Form, str, Any]]:
        """Yield each argument with its form and its name."""
        given = {name: value for (name, _), value in zip(self._positional, args, strict=False)}
        given.update(kwargs)
        if (
            len(given) == len(args) + len(kwargs)
            and self._keywords.issuperset(kwargs)
            and all(map(given.__contains__, self._required))
        ):
            return ((self._forms[name], name, value) for name, value in given.items())
        return self._bind_in_full(args, kwargs)

    def _bind_in_full(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Iterator[tuple[Form, str, Any]]:
        try:
            bound = self._binder.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.label}({', '.join(self._forms)}): {error}") from None
        for name, value in bound.arguments.items():
            form, kind = self._forms[name], self._binder.parameters[name].kind
            if kind is Parameter.VAR_POSITIONAL:
                yield from ((form, f"{name}[{i}]", item) for i, item in enumerate(value))
            elif kind is Parameter.VAR_KEYWORD:
                yield from ((form, key, item) for key, item in value.items())
            else:
                yield form, name, value

    @cached_property
    def _binder(self) -> inspect.Signature:
        kinds = {int(kind): kind for kind in (*_POSITIONAL, *_NAMED, *_VARIADIC)}
        return inspect.Signature(
            [
                Parameter(name, kinds[kind], default=None if optional else Parameter.empty)
                for name, kind, optional, _ in self._parameters
            ]
        )


def _resolver(function: Callable[..., Any]) -> Callable[[object], Any]:
    """Resolves annotations with the names that a function's body can see."""
    function = inspect.unwrap(function)
    module_names = getattr(function, "__globals__", {})
    enclosing = {}
    for index, cell in enumerate(getattr(function, "__closure__", None) or ()):
        with contextlib.suppress(ValueError):  # not assigned yet
            enclosing[function.__code__.co_freevars[index]] = cell.cell_contents

    def resolve(annotation: object) -> Any:
        if annotation is Parameter.empty:
            return Any
        return hints.resolve(annotation, module_names, enclosing)

    return resolve
