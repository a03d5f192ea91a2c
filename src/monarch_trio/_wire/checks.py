"""Checks of values against the forms that annotations can take.

A check looks at a whole *column* at once: every value that stands in one place of the annotation,
such as all the scores in a ``list[Row]``. Its passes run in C, so the work done in Python grows
with the annotation and not with the data.
"""

import dataclasses
import functools
import reprlib
import sys
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate, chain, islice
from operator import attrgetter, countOf, itemgetter, methodcaller
from typing import Any, TypeAlias

from .tables import Column, Table, Tables, kinds_of, tabulate

Values: TypeAlias = Sequence[Any]

_NUMPY_KINDS: Mapping[type, str] = {bool: "b", int: "iu", float: "iuf", complex: "iufc"}
_PROMOTIONS: Mapping[type, tuple[type, ...]] = {float: (int,), complex: (int, float)}
# Other iterables may be endless, or be used up by looking at them.
_SAFE_TO_ITERATE = (list, tuple, set, frozenset, deque, dict, str, bytes)
_FEW_ITEMS = 16


@dataclasses.dataclass(frozen=True, slots=True)
class Mismatch:
    """What is wrong with the value at ``index`` of a column, and where inside that value."""

    index: int
    problem: str
    path: str = ""

    def within(self, index: int, step: str = "") -> "Mismatch":
        """The same mismatch, seen from the column of the enclosing values."""
        return Mismatch(index, self.problem, step + self.path)


@dataclasses.dataclass(slots=True)
class Walk:
    """The state of one pass over a value."""

    tables: Tables
    seen: dict[tuple[int, int], object] = dataclasses.field(default_factory=dict)
    """The values of recursive forms that have passed or are under way, by (check, value) ids."""


class Check:
    """The base of all checks. It passes everything."""

    def __init__(self, expected: str) -> None:
        self.expected = expected

    def __call__(self, values: Values, walk: Walk) -> Mismatch | None:
        for kind in kinds_of(values):
            if not self.admits(kind):
                index = next(i for i, value in enumerate(values) if not self.admits(type(value)))
                return self.refuse(values, index)
        return self.examine(values, walk) if values else None

    def admits(self, kind: type) -> bool:
        """Whether a value of this type can pass."""
        return True

    def examine(self, values: Values, walk: Walk) -> Mismatch | None:
        """Look further at values whose types are admitted."""
        return None

    def refuse(self, values: Values, index: int) -> Mismatch:
        return Mismatch(index, f"expected {self.expected}, got {_describe(values[index])}")


class Unchecked(Check):
    def __call__(self, values: Values, walk: Walk) -> None:
        return None


class Instance(Check):
    def __init__(self, expected: str, cls: type) -> None:
        super().__init__(expected)
        self._cls = cls
        self._bases = (cls, *_PROMOTIONS.get(cls, ()))

    def admits(self, kind: type) -> bool:
        return (
            issubclass(kind, self._bases)
            or _numpy_kind(kind) in _NUMPY_KINDS.get(self._cls, "")
            or _full_name(self._cls) in map(_full_name, kind.__mro__)  # from a reloaded module
        )


class Predicate(Check):
    def __init__(self, expected: str, accepts: Callable[[Any], bool]) -> None:
        super().__init__(expected)
        self._accepts = accepts

    def examine(self, values: Values, walk: Walk) -> Mismatch | None:
        verdicts = list(map(bool, map(self._accepts, values)))
        return None if all(verdicts) else self.refuse(values, verdicts.index(False))


class OneOf(Check):
    """A ``Literal``. Types count as well as values, since ``True == 1 == 1.0``."""

    def __init__(self, expected: str, options: Iterable[object]) -> None:
        super().__init__(expected)
        self._options = {(type(option), option) for option in options}
        self._kinds = {kind for kind, _ in self._options}

    def admits(self, kind: type) -> bool:
        return kind in self._kinds

    def examine(self, values: Values, walk: Walk) -> Mismatch | None:
        found = list(map(self._options.__contains__, zip(map(type, values), values, strict=True)))
        return None if all(found) else self.refuse(values, found.index(False))


class Items(Instance):
    """A collection whose items all have one form."""

    def __init__(self, expected: str, cls: type, item: Check) -> None:
        super().__init__(expected, cls)
        self._item = item

    def examine(self, values: Values, walk: Walk) -> Mismatch | None:
        if not issubclass(self._cls, _SAFE_TO_ITERATE):
            values = [value if isinstance(value, _SAFE_TO_ITERATE) else () for value in values]
        values = _without_repeats(values)
        items = _flatten(values)
        if items is values[0]:
            items = tabulate(items, walk.tables, typed=True) or items
        if (mismatch := self._item(items, walk)) is None:
            return None
        index, position = _locate(values, mismatch.index)
        ordered = isinstance(values[index], Sequence)
        return mismatch.within(index, f"[{position}]" if ordered else "{...}")


class Entries(Instance):
    """A mapping."""

    def __init__(self, expected: str, cls: type, key: Check, value: Check) -> None:
        super().__init__(expected, cls)
        self._key = key
        self._value = value

    def examine(self, values: Values, walk: Walk) -> Mismatch | None:
        if type(values) is Table and self._passes(values.columns, walk):
            return None
        values = _without_repeats(values)
        if mismatch := self._key(_flatten(values), walk):
            return mismatch.within(_locate(values, mismatch.index)[0], ".keys()")
        if isinstance(self._value, Unchecked):
            return None
        entries = _flatten(list(map(methodcaller("values"), values)))
        if (mismatch := self._value(entries, walk)) is None:
            return None
        index, position = _locate(values, mismatch.index)
        key = next(islice(values[index], position, None))
        return mismatch.within(index, f"[{reprlib.repr(key)}]")

    def _passes(self, columns: Mapping[Any, Column], walk: Walk) -> bool:
        """A quicker answer for the rows of a table, which all have the same keys."""
        return not self._key(list(columns), walk) and not any(
            self._value(column, walk) for column in columns.values()
        )


@dataclasses.dataclass(frozen=True)
class Field:
    key: str | int
    check: Check
    is_attribute: bool = False
    required: bool = False

    @property
    def step(self) -> str:
        return f".{self.key}" if self.is_attribute else f"[{self.key!r}]"

    @functools.cached_property
    def get(self) -> Callable[[Any], Any]:
        return attrgetter(str(self.key)) if self.is_attribute else itemgetter(self.key)

    def column(self, records: Values) -> tuple[Sequence[int], Values]:
        """The indices of the records that have this field, and its value in each."""
        if type(records) is Table and self.key in records.columns:
            return range(len(records)), records.columns[self.key]
        get = self.get
        try:
            return range(len(records)), list(map(get, records))
        except (AttributeError, KeyError):
            owners = [index for index, record in enumerate(records) if _has(record, get)]
        return owners, [get(records[index]) for index in owners]


class Record(Instance):
    """A value with a fixed set of fields: attributes, keys or positions."""

    def __init__(self, expected: str, cls: type, fields: Iterable[Field]) -> None:
        super().__init__(expected, cls)
        self._fields = [f for f in fields if f.required or not isinstance(f.check, Unchecked)]

    def examine(self, values: Values, walk: Walk) -> Mismatch | None:
        for field in self._fields:
            owners, column = field.column(values)
            if field.required and len(owners) < len(values):
                index = min(set(range(len(values))).difference(owners))
                return Mismatch(index, f"missing, but {self.expected} requires it", field.step)
            if mismatch := field.check(column, walk):
                return mismatch.within(owners[mismatch.index], field.step)
        return None


class FixedTuple(Record):
    def __init__(self, expected: str, items: Sequence[Check]) -> None:
        fields = (Field(index, item) for index, item in enumerate(items))
        super().__init__(expected, tuple, fields)
        self._length = len(items)

    def examine(self, values: Values, walk: Walk) -> Mismatch | None:
        if countOf(map(len, values), self._length) == len(values):
            return super().examine(values, walk)
        return self.refuse(values, next(i for i, v in enumerate(values) if len(v) != self._length))


class AnyOf(Check):
    """A union."""

    def __init__(self, expected: str, members: Sequence[Check]) -> None:
        super().__init__(expected)
        self._members = members

    def admits(self, kind: type) -> bool:
        return any(member.admits(kind) for member in self._members)

    def examine(self, values: Values, walk: Walk) -> Mismatch | None:
        for kind in kinds_of(values):
            candidates = [member for member in self._members if member.admits(kind)]
            if any(type(member) in (Instance, Unchecked) for member in candidates):
                continue  # the type alone settles it
            owners = [i for i, value in enumerate(values) if type(value) is kind]
            if mismatch := self._try(candidates, [values[i] for i in owners], walk):
                return mismatch.within(owners[mismatch.index])
        return None

    def _try(self, candidates: Sequence[Check], values: Values, walk: Walk) -> Mismatch | None:
        if len(candidates) == 1:
            mismatch = candidates[0].examine(values, walk)
            return (
                mismatch if not mismatch or mismatch.path else self.refuse(values, mismatch.index)
            )
        for index, value in enumerate(values):
            if all(candidate.examine([value], walk) for candidate in candidates):
                return self.refuse(values, index)
        return None


class Recursion(Check):
    """Stands for a form inside that same form, and looks at each value there once."""

    target: Check

    def admits(self, kind: type) -> bool:
        return self.target.admits(kind)

    def examine(self, values: Values, walk: Walk) -> Mismatch | None:
        seen, known, owners, fresh = walk.seen, len(walk.seen), [], []
        for index, value in enumerate(values):
            if (key := (id(self), id(value))) not in seen:
                seen[key] = value
                owners.append(index)
                fresh.append(value)
        if not fresh or (mismatch := self.target.examine(fresh, walk)) is None:
            return None
        while len(seen) > known:  # a union may go on to try another member
            seen.popitem()
        return mismatch.within(owners[mismatch.index])


def _full_name(cls: type) -> tuple[str, str]:
    return cls.__module__, cls.__qualname__


def _numpy_kind(kind: type) -> str:
    numpy = sys.modules.get("numpy")
    return str(numpy.dtype(kind).kind) if numpy and issubclass(kind, numpy.generic) else "O"


def _without_repeats(collections: Values) -> Values:
    """Empty the later appearances of a collection, or ``[row] * n`` would cost n times its size."""
    if len(collections) == 1 or sum(map(len, collections)) < _FEW_ITEMS * len(collections):
        return collections
    firsts: dict[int, int] = {}
    return [
        collection if firsts.setdefault(id(collection), index) == index else {}
        for index, collection in enumerate(collections)
    ]


def _flatten(collections: Values) -> Values:
    if len(collections) != 1:
        return list(chain.from_iterable(collections))
    only: Values = collections[0]
    return only if type(only) in (list, tuple) else list(only)


def _locate(collections: Values, flat_index: int) -> tuple[int, int]:
    """Which collection an item of the flattened column came from, and its position there."""
    starts = list(accumulate(map(len, collections), initial=0))
    index = bisect_right(starts, flat_index) - 1
    return index, flat_index - starts[index]


def _has(value: object, get: Callable[[Any], Any]) -> bool:
    try:
        get(value)
    except (AttributeError, KeyError):
        return False
    return True


def _describe(value: object) -> str:
    if value is None:
        return "None"
    name, text = type(value).__name__, " ".join(reprlib.repr(value).split())
    return text if text.startswith(name) else f"{name} {text}"
