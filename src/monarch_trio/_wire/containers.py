"""Subclasses of the standard containers, which arrive whole and with no constructor run again.

Pickle calls such a class with its base's arguments, and drops the attributes of some.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

from .buffers import Reduction
from .reducers import set_attributes

_BASES = (OrderedDict, defaultdict, Counter, dict, list, deque, set, frozenset, tuple)
_HOOKS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")


def container_base(cls: type) -> type | None:
    """The container from which a class derives, unless the class has its own way of pickling."""
    if not issubclass(cls, _BASES) or cls in _BASES:
        return None
    base = next(base for base in _BASES if issubclass(cls, base))
    is_stock = all(getattr(cls, hook, None) is getattr(base, hook, None) for hook in _HOOKS)
    return base if is_stock else None


def reduce_container(base: Any, value: Any) -> Reduction:
    cls, state = type(value), object.__getstate__(value)
    attributes = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state
    items = list(base.items(value) if issubclass(base, dict) else base.__iter__(value))
    if base in (tuple, frozenset):
        return _new, (base, cls, items), attributes, None, None, set_attributes
    # The items are state and not arguments, since they may refer back to the container.
    option = value.maxlen if base is deque else base is defaultdict and value.default_factory
    return _new, (base, cls), (base, items, option, attributes or {}), None, None, _fill


def _new(base: Any, cls: type, *arguments: object) -> Any:
    return base.__new__(cls, *arguments)


def _fill(container: Any, state: tuple[Any, ...]) -> None:
    base, items, option, attributes = state
    set_attributes(container, attributes)
    if base is OrderedDict:  # its constructor would call the subclass's `__setitem__`
        for key, item in items:
            OrderedDict.__setitem__(container, key, item)
    elif base is defaultdict:
        defaultdict.__init__(container, option, items)
    elif base is deque:
        deque.__init__(container, items, option)
    else:
        (dict if base is Counter else base).__init__(container, items)
