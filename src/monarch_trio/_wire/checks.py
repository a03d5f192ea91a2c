"""Checks of values against the forms that annotations can take.

A check looks at a whole *column* at once: every value that stands in one place of the annotation,
such as all the scores in a ``list[Row]``. Its passes run in C, so the work done in Python grows
with the annotation and not with the data.
"""

import dataclasses
import operator
import reprlib
import sys
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import accumulate, chain, islice
from typing import Any, TypeAlias

Column: TypeAlias = Sequence[Any]
Ancestors: TypeAlias = frozenset[tuple[int, int]]
"""The ids of the (check, value) pairs that are under way further out."""

_NUMPY_KINDS: Mapping[type, str] = {bool: "b", int: "iu", float: "iuf", complex: "iufc"}
_PROMOTIONS: Mapping[type, tuple[type, ...]] = {float: (int,), complex: (int, float)}
# Other iterables may be endless, or be used up by looking at them.
_SAFE_TO_ITERATE = (list, tuple, set, frozenset, deque, dict, str, bytes)


@dataclasses.dataclass(frozen=True, slots=True)
class Mismatch:
    """What is wrong with the value at ``index`` of a column, and where inside that value."""

    index: int
    problem: str
    path: str = ""

    def within(self, index: int, step: str = "") -> "Mismatch":
        """The same mismatch, seen from the column of the enclosing values."""
        return Mismatch(index, self.problem, step + self.path)


class Check:
    """The base of all checks. It passes everything."""

    def __init__(self, expected: str) -> None:
        self.expected = expected

    def __call__(self, values: Column, ancestors: Ancestors) -> Mismatch | None:
        for kind in _kinds(values):
            if not self.admits(kind):
                index = next(i for i, value in enumerate(values) if not self.admits(type(value)))
                return self.refuse(values, index)
        return self.examine(values, ancestors)

    def admits(self, kind: type) -> bool:
        """Whether a value of this type can pass."""
        return True

    def examine(self, values: Column, ancestors: Ancestors) -> Mismatch | None:
        """Look further at values whose types are admitted."""
        return None

    def refuse(self, values: Column, index: int) -> Mismatch:
        return Mismatch(index, f"expected {self.expected}, got {_describe(values[index])}")


class Unchecked(Check):
    def __call__(self, values: Column, ancestors: Ancestors) -> None:
        return None


class Instance(Check):
    def __init__(self, expected: str, cls: type) -> None:
        super().__init__(expected)
        self._cls = cls
        self._bases = (cls, *_PROMOTIONS.get(cls, ()))

    def admits(self, kind: type) -> bool:
        return issubclass(kind, self._bases) or _numpy_kind(kind) in _NUMPY_KINDS.get(self._cls, "")


class Predicate(Check):
    def __init__(self, expected: str, accepts: Callable[[Any], bool]) -> None:
        super().__init__(expected)
        self._accepts = accepts

    def examine(self, values: Column, ancestors: Ancestors) -> Mismatch | None:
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

    def examine(self, values: Column, ancestors: Ancestors) -> Mismatch | None:
        found = list(map(self._options.__contains__, zip(map(type, values), values, strict=True)))
        return None if all(found) else self.refuse(values, found.index(False))


class Items(Instance):
    """A collection whose items all have one form."""

    def __init__(self, expected: str, cls: type, item: Check) -> None:
        super().__init__(expected, cls)
        self._item = item

    def examine(self, values: Column, ancestors: Ancestors) -> Mismatch | None:
        if not issubclass(self._cls, _SAFE_TO_ITERATE):
            values = [value if isinstance(value, _SAFE_TO_ITERATE) else () for value in values]
        if (mismatch := self._item(_flatten(values), ancestors)) is None:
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

    def examine(self, values: Column, ancestors: Ancestors) -> Mismatch | None:
        if mismatch := self._key(_flatten(values), ancestors):
            return mismatch.within(_locate(values, mismatch.index)[0], ".keys()")
        if isinstance(self._value, Unchecked):
            return None
        entries = list(chain.from_iterable(map(operator.methodcaller("values"), values)))
        if (mismatch := self._value(entries, ancestors)) is None:
            return None
        index, position = _locate(values, mismatch.index)
        key = next(islice(values[index], position, None))
        return mismatch.within(index, f"[{reprlib.repr(key)}]")


@dataclasses.dataclass(frozen=True, slots=True)
class Field:
    step: str
    get: Callable[[Any], Any]
    check: Check
    required: bool = False


class Record(Instance):
    """A value with a fixed set of fields: attributes, keys or positions."""

    def __init__(self, expected: str, cls: type, fields: Iterable[Field]) -> None:
        super().__init__(expected, cls)
        self._fields = [f for f in fields if f.required or not isinstance(f.check, Unchecked)]

    def examine(self, values: Column, ancestors: Ancestors) -> Mismatch | None:
        for field in self._fields:
            owners, column = _column(values, field.get)
            if field.required and len(owners) < len(values):
                index = min(set(range(len(values))).difference(owners))
                return Mismatch(index, f"missing, but {self.expected} requires it", field.step)
            if mismatch := field.check(column, ancestors):
                return mismatch.within(owners[mismatch.index], field.step)
        return None


class FixedTuple(Record):
    def __init__(self, expected: str, items: Sequence[Check]) -> None:
        fields = (Field(f"[{i}]", operator.itemgetter(i), item) for i, item in enumerate(items))
        super().__init__(expected, tuple, fields)
        self._length = len(items)

    def examine(self, values: Column, ancestors: Ancestors) -> Mismatch | None:
        if operator.countOf(map(len, values), self._length) == len(values):
            return super().examine(values, ancestors)
        return self.refuse(values, next(i for i, v in enumerate(values) if len(v) != self._length))


class AnyOf(Check):
    """A union."""

    def __init__(self, expected: str, members: Sequence[Check]) -> None:
        super().__init__(expected)
        self._members = members

    def admits(self, kind: type) -> bool:
        return any(member.admits(kind) for member in self._members)

    def examine(self, values: Column, ancestors: Ancestors) -> Mismatch | None:
        for kind in _kinds(values):
            candidates = [member for member in self._members if member.admits(kind)]
            if any(type(member) in (Instance, Unchecked) for member in candidates):
                continue  # the type alone settles it
            owners = [i for i, value in enumerate(values) if type(value) is kind]
            if mismatch := self._try(candidates, [values[i] for i in owners], ancestors):
                return mismatch.within(owners[mismatch.index])
        return None

    def _try(
        self, candidates: Sequence[Check], values: Column, ancestors: Ancestors
    ) -> Mismatch | None:
        if len(candidates) == 1:
            mismatch = candidates[0].examine(values, ancestors)
            return (
                mismatch if not mismatch or mismatch.path else self.refuse(values, mismatch.index)
            )
        for index, value in enumerate(values):
            if all(candidate.examine([value], ancestors) for candidate in candidates):
                return self.refuse(values, index)
        return None


class Recursion(Check):
    """Stands for a form inside that same form, and stops at values that contain themselves."""

    target: Check

    def admits(self, kind: type) -> bool:
        return self.target.admits(kind)

    def examine(self, values: Column, ancestors: Ancestors) -> Mismatch | None:
        fresh = {(id(self), id(value)): index for index, value in enumerate(values)}
        owners = [index for key, index in fresh.items() if key not in ancestors]
        if not owners:
            return None
        mismatch = self.target.examine([values[i] for i in owners], ancestors.union(fresh))
        return mismatch and mismatch.within(owners[mismatch.index])


def _kinds(values: Column) -> Collection[type]:
    """The types in a column, in order of appearance."""
    if values and operator.countOf(map(type, values), type(values[0])) == len(values):
        return (type(values[0]),)
    return dict.fromkeys(map(type, values))


def _numpy_kind(kind: type) -> str:
    numpy = sys.modules.get("numpy")
    return str(numpy.dtype(kind).kind) if numpy and issubclass(kind, numpy.generic) else "O"


def _flatten(collections: Column) -> Column:
    if len(collections) == 1 and type(collections[0]) in (list, tuple):
        only: Column = collections[0]
        return only
    return list(chain.from_iterable(collections))


def _locate(collections: Column, flat_index: int) -> tuple[int, int]:
    """Which collection an item of the flattened column came from, and its position there."""
    starts = list(accumulate(map(len, collections), initial=0))
    index = bisect_right(starts, flat_index) - 1
    return index, flat_index - starts[index]


def _column(values: Column, get: Callable[[Any], Any]) -> tuple[Sequence[int], Column]:
    """The indices of the values that have a field, and that field of each."""
    try:
        return range(len(values)), list(map(get, values))
    except (AttributeError, KeyError):
        owners = [index for index, value in enumerate(values) if _has(value, get)]
    return owners, [get(values[index]) for index in owners]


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
