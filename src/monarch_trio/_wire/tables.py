"""Long lists of scalars or of like records, seen as columns for both checking and sending.

Pickle spends a microsecond on each object. A table is read and rebuilt by passes that run in C.
"""

import copyreg
import gc
import inspect
import sys
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from operator import attrgetter, countOf, itemgetter, length_hint
from types import MemberDescriptorType, NoneType
from typing import Any, TypeAlias

import msgspec

from .buffers import Reduction
from .hints import field_names

_MIN_ROWS = 64
_SHORT_TEXT = 128
_ATOMS = frozenset({NoneType, bool, int, float, str})
_STOCK_PICKLING = ("builtins", "dataclasses", "attr._make")
_PICKLING_METHODS = ("__reduce_ex__", "__reduce__", "__getstate__", "__setstate__")


class Column(Sequence[Any]):
    """Values, with their types found once."""

    def __init__(self, values: list[Any]) -> None:
        self.values = values
        self.kinds = kinds_of(values)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: Any) -> Any:
        return self.values[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values)

    @property
    def is_flat(self) -> bool:
        return _ATOMS.issuperset(self.kinds)


class Table(Column):
    """The rows of a list. It loads by filling that list, which the pickle has made empty."""

    columns: Mapping[Any, Column]
    reduction: Reduction

    def __reduce__(self) -> Reduction:
        return self.reduction

    @property
    def is_flat(self) -> bool:
        return all(column.is_flat for column in self.columns.values())


Tables: TypeAlias = dict[int, Table]
"""The tables of one message, by the id of the list that each stands for."""


def kinds_of(values: Sequence[Any]) -> Collection[type]:
    """The types in a sequence, in order of appearance."""
    if type(values) is list and len(values) == 1:  # as at each level of a deep record
        return (type(values[0]),)
    if type(values) is Column or type(values) is Table:
        return values.kinds
    kinds = list(map(type, values))
    return kinds[:1] if kinds and kinds.count(kinds[0]) == len(kinds) else dict.fromkeys(kinds)


def tabulate(value: Any, tables: Tables, *, typed: bool) -> Table | None:
    """If ``value`` can travel as a table, add that to ``tables`` and return it.

    A row that nothing else refers to has no identity to lose. The rows of a ``typed`` list may
    arrive as a tree, so they need only be free of cycles, as flat rows are.
    """
    if type(value) is not list or len(value) < _MIN_ROWS:
        return None
    if id(value) in tables:
        return tables[id(value)]
    if type(value[0]) in _ATOMS:
        lay_out = _lay_out_scalars
    elif _looks_tabular(value[0], typed) and (typed or _are_private(value)):
        lay_out = _lay_out_dicts if type(value[0]) is dict else _lay_out_records
    else:
        return None
    table = Table(value)
    try:
        done = (len(table.kinds) == 1 or lay_out is _lay_out_scalars) and lay_out(table)
    except (AttributeError, LookupError, OverflowError, UnicodeError):
        return None  # a row lacks a field, or MessagePack cannot hold one
    # An object in one table could be built from the list of another that is not yet filled. So
    # only one table may hold objects, and it is loaded last.
    if done and not table.is_flat:
        done = _are_private(value) and all(other.is_flat for other in tables.values())
    return tables.setdefault(id(value), table) if done else None


def _looks_tabular(row: Any, typed: bool) -> bool:
    cls: Any = type(row)
    if cls is dict:
        # Pickle is quick with dicts. A table gains only where a check reads the columns anyway.
        return typed and bool(row) and _ATOMS.issuperset(map(type, row.values()))
    fields = field_names(cls)
    if not fields or not _pickles_as_usual(cls):
        return False
    if issubclass(cls, tuple):
        return not hasattr(row, "__dict__")
    if hasattr(row, "__dict__"):
        members = (inspect.getattr_static(cls, name, None) for name in vars(row))
        is_plain = not _slots(cls) and not any(map(inspect.isdatadescriptor, members))
    else:
        is_plain = _slots(cls) == set(fields)
    return is_plain and cls.__new__ is object.__new__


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


def _columns(rows: list[Any], keys: Iterable[Any], getter: Any = itemgetter) -> dict[Any, Column]:
    return {key: Column(list(map(getter(key), rows))) for key in keys}


def _lay_out_scalars(table: Table) -> bool:
    table.columns = {}
    return _as_msgpack(table, [table])


def _lay_out_dicts(table: Table) -> bool:
    rows = table.values
    # A dict shows the collector its values, and its keys only if one is not exactly a `str`.
    # So this one quick count rules out both extra keys and keys of other types.
    if len(gc.get_referents(*rows)) != len(rows[0]) * len(rows):
        return False
    table.columns = _columns(rows, rows[0])
    return _as_msgpack(table, table.columns.values())


def _as_msgpack(table: Table, columns: Iterable[Column]) -> bool:
    """MessagePack would convert values other than scalars, so their types are checked."""
    if not all(_ATOMS.issuperset(each.kinds) and not _has_long_text(each) for each in columns):
        return False
    table.reduction = _fill_from_msgpack, (table.values, msgspec.msgpack.encode(table.values))
    return True


def _has_long_text(column: Column) -> bool:
    """Many rows may share one long string, which pickle would send once."""
    length = len if len(column.kinds) == 1 else length_hint
    return str in column.kinds and sum(map(length, column)) > _SHORT_TEXT * len(column)


def _lay_out_records(table: Table) -> bool:
    rows, (cls,) = table.values, table.kinds
    if hasattr(rows[0], "__dict__"):
        dicts = list(map(vars, rows))
        if not dicts[0] or sum(map(len, dicts)) != len(dicts[0]) * len(rows):
            return False
        table.columns = _columns(dicts, dicts[0])
    else:
        table.columns = _columns(rows, field_names(cls) or (), attrgetter)
    columns = {name: column.values for name, column in table.columns.items()}
    table.reduction = _fill_with_records, (rows, cls, columns)
    return True


def _fill_from_msgpack(rows: list[Any], packed: bytes) -> None:
    rows += msgspec.msgpack.decode(packed)


def _fill_with_records(rows: list[Any], cls: Any, columns: dict[str, list[Any]]) -> None:
    if issubclass(cls, tuple):
        rows += map(tuple.__new__, repeat(cls), zip(*columns.values(), strict=True))
        return
    rows += map(object.__new__, repeat(cls, len(next(iter(columns.values())))))
    # `setattr` is the quicker, but a class may be frozen, or convert what it is given.
    assign: Any = setattr if cls.__setattr__ is object.__setattr__ else object.__setattr__
    for name, column in columns.items():
        deque(map(assign, rows, repeat(name), column), maxlen=0)
