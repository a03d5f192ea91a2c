"""Long lists of records take a quicker way, which must not show."""

import dataclasses
import enum
import sys
import uuid
from typing import Any, NamedTuple, TypedDict

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from wire_support import assert_same, codec, encode, receive, send, signature_taking, size_of

from monarch_trio._wire.signature import Signature
from monarch_trio._wire.tables import tabulate

COUNT = 80


@dataclasses.dataclass
class Plain:
    id: int
    data: Any


@dataclasses.dataclass
class Derived(Plain):
    more: int = 5


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    id: int
    data: Any


@attrs.define
class Attrs:
    id: int
    data: Any


class Tuple(NamedTuple):
    id: int
    data: Any


class Dict(TypedDict):
    id: int
    data: Any


class Word(enum.StrEnum):
    DATA = "data"


CLASSES = [Plain, Slotted, Attrs, Tuple, Dict]


def rows_of(cls, data="text"):
    return [cls(id=n, data=data) for n in range(COUNT)]


@pytest.mark.parametrize("cls", CLASSES)
def test_every_kind_of_record_makes_a_table(cls):
    rows = rows_of(cls)
    assert tabulate(rows, {}, typed=True) is not None
    assert_same(send(rows, list[cls]), rows)


cells = st.sampled_from(
    [
        *(None, True, 1, 1 << 63, 1 << 64, -(1 << 63) - 1, 1.0, -0.0, float("nan"), "", "\ud800"),
        *(b"a", bytearray(b"a"), (1,), [1], {1}, Word.DATA, uuid.UUID(int=1), np.float64(1)),
    ]
)


@given(
    st.sampled_from(CLASSES),
    cells,
    st.dictionaries(st.integers(0, COUNT - 1), cells, max_size=2),
    st.booleans(),
)
def test_g6_no_cell_is_converted(cls, usual, unusual, typed):
    rows = [cls(id=n, data=unusual.get(n, usual)) for n in range(COUNT)]
    assert_same(send(rows, list[cls] if typed else object), rows)


@pytest.mark.parametrize("index", [0, COUNT - 1])
@pytest.mark.parametrize(
    "odd",
    [{"data": 1, "id": 2}, {"id": 1, "data": 1, "more": (1,)}, {"id": 1, Word.DATA: 1}],
    ids=["order", "extra key", "key of another type"],
)
def test_g6_an_odd_dict_arrives_as_it_was(odd, index):
    rows = rows_of(Dict)
    rows[index] = odd
    assert_same(send(rows, list[Dict]), rows)


@pytest.mark.parametrize("index", [0, COUNT - 1])
def test_g6_an_odd_object_arrives_as_it_was(index):
    extended, lacking, mixed, unset = rows_of(Plain), rows_of(Plain), rows_of(Plain), rows_of(Attrs)
    extended[index].note = "extra"
    del lacking[index].data
    mixed[index] = Derived(1, 2, 3)
    for rows in (extended, lacking, mixed):
        arrived = send(rows, list[Plain])
        assert [(type(r), vars(r)) for r in arrived] == [(type(r), vars(r)) for r in rows]
    del unset[index].data
    with pytest.raises(TypeError, match=rf"'x\[{index}\]' cannot be sent"):
        encode(unset)


def test_no_setter_runs_again():
    @dataclasses.dataclass
    class Guarded:
        value: int

    rows = [Guarded(1) for _ in range(COUNT)]
    Guarded.value = property(lambda self: vars(self)["value"], lambda self, _: 1 / 0)
    assert send(rows) == rows


def test_a_record_keeps_its_own_way_of_pickling():
    @dataclasses.dataclass
    class Secretive:
        secret: str

        def __getstate__(self):
            return {"secret": "withheld"}

    assert send([Secretive("a") for _ in range(COUNT)]) == [Secretive("withheld")] * COUNT


@pytest.mark.parametrize("cls", CLASSES)
def test_a_mismatch_in_a_table_names_its_row(cls):
    rows = rows_of(cls)
    rows[70] = cls(id="a", data="text")
    with pytest.raises(TypeError, match=r"'x\[70\](\.id|\['id'\])': expected int, got str 'a'"):
        encode(rows, list[cls])


def test_a_table_of_mappings_is_checked():
    rows = rows_of(Dict, data=1)
    assert send(rows, list[dict[str, int]]) == rows
    rows[70]["data"] = None
    with pytest.raises(TypeError, match=r"'x\[70\]\['data'\]': expected int, got None"):
        encode(rows, list[dict[str, int]])


@pytest.mark.parametrize("cls", CLASSES)
def test_g6_untyped_rows_and_their_list_keep_their_identity(cls):
    signature = Signature.of(lambda rows, other: None, "f", skip=0)
    rows = rows_of(cls)
    (arrived, other), _ = receive(codec.encode_call(signature, (rows, [rows]), {}))
    assert other[0] is arrived
    (arrived, other), _ = receive(codec.encode_call(signature, (rows, rows[3]), {}))
    assert other is arrived[3]


@pytest.mark.parametrize("annotation", [object, list[Plain]])
def test_g6_rows_may_refer_to_their_list_and_to_each_other(annotation):
    rows = rows_of(Plain)
    rows[1].data = rows
    arrived = send(rows, annotation)
    assert arrived[1].data is arrived
    rows[2].data = rows[3]
    arrived = send(rows, annotation)
    assert arrived[2].data is arrived[3]


class Copier:
    def __init__(self, rows):
        self.rows = rows

    def __reduce__(self):
        return tuple, (self.rows,)


@pytest.mark.parametrize("data", ["flat", ["not flat"]])
def test_an_object_in_one_table_can_be_built_from_another(data):
    inner = rows_of(Plain, data)
    signature = Signature.of(lambda outer, inner: None, "f", skip=0)
    (outer, _), _ = receive(
        codec.encode_call(signature, (rows_of(Plain, Copier(inner)), inner), {})
    )
    assert outer[0].data == tuple(inner)


@pytest.mark.parametrize("cls", CLASSES)
def test_a_long_string_that_rows_share_is_sent_once(cls):
    assert size_of(rows_of(cls, "a" * 10_000), list[cls]) < 20_000


@pytest.mark.parametrize("cls", CLASSES)
def test_the_work_done_in_python_does_not_grow_with_the_rows(cls):
    signature = signature_taking(list[cls])

    def python_calls(count):
        rows, events = [cls(id=n, data="text") for n in range(count)], []
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            receive(codec.encode_call(signature, (rows,), {}))
        finally:
            sys.setprofile(None)
        return events.count("call")

    assert python_calls(100) + 100 > python_calls(2000)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters())
LOOKALIKES = st.sampled_from([b"b", Word.DATA, (1,), np.float64(1), "\udc80", 2**64, "x" * 9999])


@given(st.lists(SCALARS | LOOKALIKES, min_size=1, max_size=4), st.sampled_from([Any, list]))
def test_a_long_list_of_scalars_arrives_the_same(pattern, annotation):
    values = pattern * COUNT
    assert_same(send(values, annotation), values)


def test_a_list_of_scalars_is_a_table_that_keeps_its_identity():
    numbers = list(range(COUNT))
    assert tabulate(numbers, {}, typed=False) is not None
    first, second = send([numbers, numbers], list[list[int]]), send(numbers, list[int])
    assert first[0] is first[1]
    assert first[0] == second == numbers
    with pytest.raises(TypeError, match=rf"\[{COUNT}\].*expected int, got str"):
        send([*numbers, "many"], list[int])
