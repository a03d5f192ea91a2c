"""Long lists of like records, seen as columns for both checking and sending.

Pickle spends microseconds on each object. A table is read and rebuilt by passes that run in C.
"""

import copyreg
import gc
import marshal
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import repeat
from operator import attrgetter, countOf, itemgetter, setitem
from pickle import PickleBuffer
from types import MemberDescriptorType, NoneType
from typing import Any, TypeAlias

from .buffers import Data, Reduction
from .hints import field_names

_MIN_ROWS = 64
_ATOMS = frozenset({NoneType, bool, int, float, str})
_STOCK_PICKLING = ("builtins", "dataclasses", "attr._make")
_PICKLING_METHODS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")


class Column(Sequence[Any]):
    """One field of every row, read on demand: a copy would cost as much as the check."""

    def __init__(self, rows: list[Any], get: Callable[[Any], Any]) -> None:
        self._rows = rows
        self._get = get
        self.kinds = _scan_kinds(self)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        return self._get(self._rows[index])

    def __iter__(self) -> Iterator[Any]:
        return map(self._get, self._rows)


class Table(Sequence[Any]):
    """The rows of a list. It loads by filling that list, which the pickle has made empty."""

    def __init__(self, rows: list[Any], columns: Mapping[str | int, Column]) -> None:
        self.rows = rows
        self.columns = columns
        self.kinds = (type(rows[0]),)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        return self.rows[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.rows)

    def __reduce__(self) -> Reduction:
        (cls,) = self.kinds
        if cls in (dict, tuple):
            # Marshal is quicker than pickle, but turns any buffer into bytes. Atoms are safe.
            return _fill_with_builtins, (self.rows, PickleBuffer(marshal.dumps(self.rows)))
        columns = {name: list(column) for name, column in self.columns.items()}
        return _fill_with_records, (self.rows, cls, columns)


Tables: TypeAlias = dict[int, Table]
"""The tables of one message, by the id of the list that each stands for."""


def kinds_of(values: Sequence[Any]) -> Collection[type]:
    """The types in a sequence, in order of appearance."""
    return values.kinds if type(values) is Column or type(values) is Table else _scan_kinds(values)


def _scan_kinds(values: Sequence[Any]) -> Collection[type]:
    if values and countOf(map(type, values), type(values[0])) == len(values):
        return (type(values[0]),)
    return dict.fromkeys(map(type, values))


def tabulate(value: Any, tables: Tables, *, typed: bool) -> Table | None:
    """If ``value`` can travel as a table, add that to ``tables`` and return it.

    A row that nothing else refers to has no identity to lose. The rows of a ``typed`` list may
    arrive as a tree, so they need only be free of cycles, as rows of atoms are.
    """
    if type(value) is not list or len(value) < _MIN_ROWS:
        return None
    if id(value) in tables:
        return tables[id(value)]
    cls = type(value[0])
    if not _looks_tabular(value[0]) or len(_scan_kinds(value)) > 1:
        return None
    columns = _columns(value, cls) if typed or cls is tuple or _are_private(value) else None
    if not columns:
        return None
    is_flat = all(_ATOMS.issuperset(column.kinds) for column in columns.values())
    if not is_flat and (cls in (dict, tuple) or not _are_private(value)):
        return None
    return tables.setdefault(id(value), Table(value, columns))


def _looks_tabular(row: Any) -> bool:
    cls: Any = type(row)
    if cls in (dict, tuple):
        return _ATOMS.issuperset(map(type, row.values() if cls is dict else row))
    fields = field_names(cls)
    if fields is None or not _pickles_as_usual(cls):
        return False
    if issubclass(cls, tuple):
        return not hasattr(row, "__dict__")
    slots = set() if hasattr(row, "__dict__") else set(fields)
    return _slots(cls) == slots and cls.__new__ is object.__new__


def _pickles_as_usual(cls: type) -> bool:
    # Known by their globals, since attrs gives its methods the `__module__` of the user's class.
    homes = (getattr(getattr(cls, name, None), "__globals__", {}) for name in _PICKLING_METHODS)
    is_stock = all(home.get("__name__", "builtins") in _STOCK_PICKLING for home in homes)
    return is_stock and cls not in copyreg.dispatch_table


def _slots(cls: type) -> set[str]:
    attributes = (item for base in cls.__mro__ for item in vars(base).items())
    return {name for name, value in attributes if isinstance(value, MemberDescriptorType)}


def _are_private(rows: list[Any]) -> bool:
    """Whether each row is referred to by this list, once, and by nothing else."""
    (alone,) = map(sys.getrefcount, [object()])
    return countOf(map(sys.getrefcount, rows), alone) == len(rows)


def _columns(rows: list[Any], cls: type) -> dict[str | int, Column] | None:
    """The columns, or None if the rows differ in their fields."""
    try:
        if issubclass(cls, tuple):
            width = len(rows[0])
            if sum(map(len, rows)) != width * len(rows):
                return None
            return {index: Column(rows, itemgetter(index)) for index in range(width)}
        if cls is not dict and not hasattr(rows[0], "__dict__"):
            return {name: Column(rows, attrgetter(name)) for name in sorted(_slots(cls))}
        dicts = rows if cls is dict else list(map(vars, rows))
        # A dict shows the collector its keys only if one is not exactly a `str`. So this one quick
        # count rules out both extra keys and keys of other types.
        if len(gc.get_referents(*dicts)) != len(dicts[0]) * len(dicts):
            return None
        return {key: Column(dicts, itemgetter(key)) for key in dicts[0]}
    except (AttributeError, LookupError):
        return None


def _fill_with_builtins(rows: list[Any], packed: Data) -> None:
    rows += marshal.loads(packed)


def _fill_with_records(rows: list[Any], cls: Any, columns: dict[str, list[Any]]) -> None:
    if issubclass(cls, tuple):
        rows += map(tuple.__new__, repeat(cls), zip(*columns.values(), strict=True))
        return
    rows += map(object.__new__, repeat(cls, len(next(iter(columns.values())))))
    dicts: list[Any] = [] if _slots(cls) else list(map(vars, rows))
    for name, column in columns.items():
        if dicts:
            deque(map(setitem, dicts, repeat(name), column), maxlen=0)
        else:
            deque(map(getattr(cls, name).__set__, rows, column), maxlen=0)
