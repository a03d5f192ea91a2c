"""Reading annotations: what strings in them mean, and which fields a record class has."""

import dataclasses
import inspect
import sys
import types
import typing
from collections.abc import Mapping
from typing import Any


def resolve(
    annotation: object,
    module_names: dict[str, Any],
    local_names: Mapping[str, Any],
    *,
    keep_extras: bool = False,
) -> Any:
    """Evaluate the strings in an annotation. Whatever cannot be evaluated becomes ``Any``."""
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    names = dict(local_names)
    while True:
        try:
            return typing.get_type_hints(holder, module_names, names, keep_extras)["it"]
        except NameError as error:
            if error.name is None or error.name in names:
                return Any
            names[error.name] = Any  # so that `list[Unknown]` is still a list
        except Exception:
            return Any


def resolve_alias(alias: Any) -> Any:
    """The value of a ``type`` statement, which is evaluated on demand."""
    try:
        return alias.__value__
    except NameError:
        return Any


def is_typed_dict(cls: type) -> bool:
    # `typing.is_typeddict` does not know the classes that typing_extensions makes.
    return issubclass(cls, dict) and hasattr(cls, "__required_keys__")


def field_names(cls: type) -> tuple[str, ...] | None:
    """The fields of a dataclass, attrs class, named tuple or typed dict; otherwise None."""
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    if hasattr(cls, "__attrs_attrs__"):
        return tuple(field.name for field in cls.__attrs_attrs__)
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return tuple(cls._fields)
    if is_typed_dict(cls):
        return tuple(cls.__annotations__)
    return None


def own_field_types(cls: type) -> dict[str, Any]:
    """The resolved annotations of the fields that this very class declares."""
    fields = field_names(cls) or ()
    module_names = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    nested = {name: value for name, value in vars(cls).items() if isinstance(value, type)}
    local_names = {**nested, cls.__name__: cls}
    return {
        name: resolve(annotation, module_names, local_names, keep_extras=True)
        for name, annotation in declared_annotations(cls).items()
        if name in fields
    }


def field_types(cls: type) -> dict[str, Any]:
    """The resolved annotations of a record's fields, inherited ones included."""
    return {
        name: annotation
        for base in reversed(cls.__mro__)
        for name, annotation in own_field_types(base).items()
    }


if sys.version_info >= (3, 14):
    from annotationlib import Format

    # Annotations are evaluated on demand here, and an unknown name must not raise.
    def declared_annotations(cls: type) -> dict[str, Any]:
        return inspect.get_annotations(cls, format=Format.FORWARDREF)

    def declared_signature(function: Any) -> inspect.Signature:
        return inspect.signature(function, annotation_format=Format.FORWARDREF)

    def with_readable_annotations(function: Any) -> Any:
        """A twin with its annotations as strings."""
        twin = types.FunctionType(
            function.__code__, function.__globals__, closure=function.__closure__
        )
        for name in ("module", "name", "qualname", "doc", "defaults", "kwdefaults", "dict"):
            setattr(twin, f"__{name}__", getattr(function, f"__{name}__"))
        twin.__annotations__ = inspect.get_annotations(function, format=Format.STRING)
        return twin

else:

    def declared_annotations(cls: type) -> dict[str, Any]:
        return inspect.get_annotations(cls)

    def declared_signature(function: Any) -> inspect.Signature:
        return inspect.signature(function)

    def with_readable_annotations(function: Any) -> Any:
        return function
