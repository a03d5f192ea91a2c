"""Reducers for standard objects that pickle and cloudpickle get wrong or refuse."""

import builtins
import contextlib
import dataclasses
import functools
import io
import marshal
import operator
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

from .buffers import Reduction


def reduce_exception(error: BaseException) -> Reduction | None:
    """Pickle calls an exception's class with its ``args``, which few constructors expect."""
    cls = type(error)
    base = builtin_base(cls)
    if (cls.__reduce__, cls.__reduce_ex__) != (base.__reduce__, base.__reduce_ex__):
        return None
    arguments, attributes = take_apart(error)
    return new_exception, (cls, arguments), attributes, None, None, set_attributes


def builtin_base(cls: type) -> Any:
    """The built-in class that gave this one its layout, and so can make its instances."""
    while getattr(builtins, cls.__name__, None) is not cls:
        bases = (cls.__base__, *cls.__bases__)
        cls = next(base for base in bases if base and issubclass(base, BaseException))
    return cls


def take_apart(error: BaseException) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments for an exception's built-in base, and its attributes."""
    _, arguments, *state = builtin_base(type(error)).__reduce__(error)
    if isinstance(error, BaseExceptionGroup):
        arguments = error.message, list(error.exceptions)
    attributes = dict(*state)
    if isinstance(own := object.__getstate__(error), tuple):
        attributes.update(own[1])  # slots
    return tuple(arguments), attributes


def new_exception(cls: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    """Make an exception without running any constructor written in Python."""
    base = builtin_base(cls)
    error: BaseException = base.__new__(cls, *arguments)
    # This fills fields such as `errno`. A subclass may never have called it with these arguments.
    with contextlib.suppress(TypeError):
        base.__init__(error, *arguments)
    return error


def set_attributes(target: object, attributes: Mapping[str, Any]) -> None:
    for name, value in attributes.items():
        object.__setattr__(target, name, value)  # the class may be frozen


def _reduce_code(code: types.CodeType) -> Reduction:
    # Cloudpickle drops the file name, which tracebacks need. Version 2 gives repeatable bytes,
    # but cannot hold the newer kinds of constant, such as slices.
    bare = code.replace(co_consts=(None,) * len(code.co_consts))
    return _load_code, (marshal.dumps(bare, 2), code.co_consts)


def _load_code(bare: bytes, constants: tuple[object, ...]) -> types.CodeType:
    code: types.CodeType = marshal.loads(bare)
    return code.replace(co_consts=constants)


def _reduce_cached_property(descriptor: "functools.cached_property[Any]") -> Reduction:
    return type(descriptor), (descriptor.func,), {"attrname": descriptor.attrname}


def _reduce_cached_function(wrapper: Any) -> Reduction | None:
    if _is_importable(wrapper):
        return None
    return _cached_function, (wrapper.__wrapped__, wrapper.cache_parameters())


def _cached_function(function: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def _reduce_new_type(new_type: Any) -> Reduction | None:
    if _is_importable(new_type):
        return None
    state = {"__module__": new_type.__module__}
    return typing.NewType, (new_type.__name__, new_type.__supertype__), state


def _reduce_alias(alias: Any) -> Reduction | None:
    # A `type` statement may refer to itself, and cannot be made empty and filled in afterwards.
    return None if _is_importable(alias) else (operator.getitem, ((Any,), 0))


def _reduce_memoryview(view: memoryview) -> Reduction:
    return _memoryview, (bytearray(view), view.format, view.shape)  # cloudpickle would send bytes


def _memoryview(data: bytearray, item_format: Any, shape: tuple[int, ...]) -> object:
    return memoryview(data).cast(item_format, shape) if data else memoryview(data)


def _reduce_text_file(file: io.TextIOWrapper) -> Reduction:
    for name in ("stdout", "stderr"):
        if file is getattr(sys, name):
            return getattr, (sys, name)
    # Cloudpickle would send a StringIO of what the file holds.
    raise TypeError("an open file cannot travel; send its path or its contents")


def _is_importable(named: Any) -> bool:
    name = getattr(named, "__qualname__", named.__name__)
    try:
        found = operator.attrgetter(name)(sys.modules[named.__module__])
    except (AttributeError, KeyError):
        return False
    return found is named and named.__module__ != "__main__"


REDUCERS: Mapping[type, Callable[[Any], Reduction | None]] = {
    types.CodeType: _reduce_code,
    memoryview: _reduce_memoryview,
    io.TextIOWrapper: _reduce_text_file,
    functools.cached_property: _reduce_cached_property,
    type(functools.cache(len)): _reduce_cached_function,
    typing.NewType: _reduce_new_type,
    # From Python 3.14 a reference holds all the globals of its module.
    typing.ForwardRef: lambda reference: (typing.ForwardRef, (reference.__forward_arg__,)),
    type(dataclasses.MISSING): lambda _: (getattr, (dataclasses, "MISSING")),
    **({typing.TypeAliasType: _reduce_alias} if hasattr(typing, "TypeAliasType") else {}),
}
