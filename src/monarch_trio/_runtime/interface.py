"""What an actor class offers to its callers."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import attrs

from .._wire.signature import Signature

MARK = "__monarch_trio_endpoint__"


class Options(NamedTuple):
    concurrent: bool
    explicit_response_port: bool


@attrs.frozen
class Method:
    name: str
    signature: Signature
    is_async: bool
    concurrent: bool
    explicit_response_port: bool


@attrs.frozen
class Interface:
    """Made where the class was written, since only there do its annotations resolve."""

    cls: type
    methods: dict[str, Method]

    @classmethod
    def of(cls, actor_class: type) -> Self:
        members = {
            name: member
            for base in reversed(actor_class.__mro__)
            for name, member in vars(base).items()
        }
        methods = {
            name: _method(actor_class, name, member, options)
            for name, member in members.items()
            if isinstance(options := getattr(member, MARK, None), Options)
        }
        return cls(actor_class, methods)

    @property
    def threaded(self) -> bool:
        return bool(self.methods) and not any(each.is_async for each in self.methods.values())


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function))))


def _method(actor_class: type, name: str, function: Callable[..., Any], options: Options) -> Method:
    label = f"{actor_class.__name__}.{name}"
    signature = Signature.of(function, label, skip=1 + options.explicit_response_port)
    return Method(name, signature, is_async(function), *options)
