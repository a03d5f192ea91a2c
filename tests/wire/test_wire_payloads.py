"""G6: what arrives is what was sent."""

import collections
import dataclasses
import functools
import gc
import pickle
import subprocess
import sys
import threading
import weakref

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from wire_support import (
    allocate,
    assert_same,
    codec,
    encode,
    receive,
    reply,
    send,
    signature_taking,
)

from monarch_trio._wire.buffers import LARGE
from monarch_trio._wire.payload import Codec, decode, dumps_inline
from monarch_trio._wire.signature import Form, Signature

keys = st.one_of(st.none(), st.integers(), st.text(st.characters()), st.binary(), st.dates())
leaves = st.one_of(keys, st.booleans(), st.floats(), st.complex_numbers(), st.decimals())
values = st.recursive(
    leaves | st.sets(keys) | st.frozensets(keys) | st.binary().map(bytearray),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
    max_leaves=8,
)


@given(values)
def test_g6_a_value_keeps_its_type_and_value(value):
    assert_same(send(value), value)
    assert_same(reply(value), value)
    assert_same(decode(dumps_inline(value), None), value)


@pytest.mark.parametrize("size", [*range(LARGE - 64, LARGE + 1, 8), 5 * LARGE])
@pytest.mark.parametrize("make", [bytes, bytearray, "é".__mul__])
def test_values_on_both_sides_of_the_size_for_a_blob(make, size):
    assert send(make(size)) == make(size)
    text, array = send([make(size), np.arange(LARGE)])
    assert text == make(size)
    assert (array == np.arange(LARGE)).all()


def test_only_a_large_message_has_a_blob():
    assert encode(bytes(1000))[1] is None
    body, blob = encode(bytes(2 * LARGE))
    assert len(body) < 100
    assert len(blob) > 2 * LARGE


def test_an_inline_body_holds_its_large_arrays():
    arrived = decode(dumps_inline(np.arange(LARGE)), None)
    arrived += 1
    assert (arrived == np.arange(1, LARGE + 1)).all()


@pytest.mark.parametrize("size", [1, 2 * LARGE])
def test_g6_a_payload_is_a_snapshot(size):
    data = bytearray(size)
    payload = encode([data])
    data[0] = 1
    assert receive(payload) == (([bytes(size)],), {})


def test_g6_cycles_and_shared_parts_survive_across_arguments():
    shared = []
    shared.append(shared)
    signature = Signature.of(lambda a, b: None, "f", skip=0)
    (first,), named = receive(codec.encode_call(signature, (shared,), {"b": {"k": shared}}))
    assert first is first[0] is named["b"]["k"]


@dataclasses.dataclass
class Doubled:
    value: int

    def __post_init__(self):
        self.value *= 2


@attrs.frozen
class Converted:
    value: int = attrs.field(converter=lambda value: value * 2)


class Scaled(collections.namedtuple("Scaled", "value")):
    __slots__ = ()

    def __new__(cls, value):
        return super().__new__(cls, value * 2)


class Handmade:
    def __init__(self, value):
        self.value = value * 2


@pytest.mark.parametrize("count", [1, 100])
@pytest.mark.parametrize("cls", [Doubled, Converted, Scaled, Handmade])
def test_g6_no_constructor_runs_again(cls, count):
    for annotation in (list[cls], object):
        arrived = send([cls(1) for _ in range(count)], annotation)
        assert [(type(item), item.value) for item in arrived] == [(cls, 2)] * count


@pytest.mark.parametrize(
    ("base", "arguments"),
    [
        (dict, [{"b": 1, "a": 2}]),
        (collections.OrderedDict, [{"b": 1, "a": 2}]),
        (collections.defaultdict, [list, {"a": [1]}]),
        (collections.Counter, ["aab"]),
        (collections.deque, [[1, 2], 5]),
        (list, [[1, 2]]),
        (set, [[1, 2]]),
        (frozenset, [[1, 2]]),
        (tuple, [[1, 2]]),
    ],
)
def test_g6_a_subclass_of_a_container_arrives_whole(base, arguments):
    class Named(base):
        def __new__(cls, *, name):
            return base.__new__(cls, *arguments)

        def __init__(self, *, name):
            if base not in (tuple, frozenset):
                super().__init__(*arguments)
            self.name = name
            self.itself = self

    sent = Named(name="n")
    arrived = send(sent)
    assert (type(arrived), arrived.name, repr(arrived)) == (Named, "n", repr(sent))
    assert arrived.itself is arrived


def test_g6_a_container_that_converts_its_items_does_not_convert_them_again():
    class Doubling(collections.OrderedDict):
        def __setitem__(self, key, value):
            super().__setitem__(key, value * 2)

    assert send(Doubling(a=1)) == {"a": 2}


def test_a_class_keeps_its_own_way_of_pickling():
    class Cache(dict):
        def __reduce__(self):
            return Cache, ()

    assert send(Cache(a=1)) == {}


def test_a_memoryview_stays_one():
    arrived = send(memoryview(bytes(range(24))).cast("i", (2, 3)))
    assert (arrived.format, arrived.shape, bytes(arrived)) == ("i", (2, 3), bytes(range(24)))


def test_an_open_file_is_refused_and_not_converted():
    with open(__file__) as file, pytest.raises(TypeError, match=r"'x\[0\]'.*an open file"):
        encode([file])


def test_a_standard_stream_stands_for_the_receivers_own(monkeypatch):
    monkeypatch.setattr(sys, "stderr", sys.__stderr__)
    payload = encode(sys.stderr)
    monkeypatch.undo()
    assert receive(payload) == ((sys.stderr,), {})


@pytest.mark.parametrize(
    ("wrap", "path"),
    [
        (lambda lock: lock, "x"),
        (lambda lock: {"a": [1, lock]}, "x['a'][1]"),
        (lambda lock: {lock}, "x{...}"),
        (lambda lock: Handmade([lock]), "x.value[0]"),
        (lambda lock: Scaled((lock,)), "x.value[0]"),
        (lambda lock: functools.partial(print, lock), "x.args[0]"),
        (lambda lock: [Doubled([lock] * (n == 70)) for n in range(100)], "x[70].value[0]"),
    ],
)
def test_an_unpicklable_part_is_named(wrap, path):
    with pytest.raises(TypeError) as caught:
        encode(wrap(threading.Lock()))
    assert str(caught.value).startswith(f"Trainer.step() argument '{path}' cannot be sent")
    assert "lock" in str(caught.value)


def test_an_unpicklable_result_is_named():
    with pytest.raises(TypeError, match=r"result '\[1\]' cannot be sent.*generator"):
        reply([1, (n for n in ())])


def test_an_unpicklable_enclosing_variable_is_named():
    guard = threading.Lock()
    with pytest.raises(TypeError, match="uses the enclosing variable 'guard'"):
        encode(lambda: guard)


@pytest.mark.parametrize(
    "value", ["a" * 2000, [0.5] * 2000, np.broadcast_to(0.0, 1 << 40)], ids=type
)
def test_a_message_past_the_limit_is_refused_before_it_is_copied(value):
    strict = Codec(allocate, 1000)
    for attempt in (
        lambda: strict.encode_call(signature_taking(object), (value,), {}),
        lambda: strict.encode_value(Form(object, "Trainer.step() result"), value),
        lambda: strict.encode_code(value, "Trainer.step()"),
    ):
        with pytest.raises(ValueError, match=r"Trainer.step\(\).*over the limit of 1,000 bytes"):
            attempt()


@pytest.fixture
def without_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("without_collector")
@pytest.mark.parametrize("count", [1, 100])
@pytest.mark.parametrize("annotation", [object, list[Doubled], list[str]])
@pytest.mark.parametrize("extra", [0, np.zeros(LARGE), threading.Lock()], ids=type)
def test_values_are_freed_without_the_collector(extra, annotation, count):
    rows = [Doubled(1) for _ in range(count)]
    rows[0].value = extra
    references = [weakref.ref(rows[0])]
    try:
        references.append(weakref.ref(send(rows, annotation)[0]))
    except TypeError:
        assert annotation is not object or not isinstance(extra, int | np.ndarray)
    del rows
    assert [reference() for reference in references] == [None] * len(references)


def test_heavy_modules_are_not_loaded_until_needed():
    script = """
import sys
from monarch_trio._wire.payload import Codec, decode
from monarch_trio._wire.signature import Form, Signature
codec = Codec(None, 1000)
for annotation, value in (int, 1), (None, None):
    assert decode(*codec.encode_value(Form(annotation, "it"), value)) == value
assert decode(*codec.encode_code({"a": [1]}, "it")) == {"a": [1]}
print(sorted({"torch", "numpy", "cattrs"} & set(sys.modules)))
codec.encode_value(Form(list[int], "it"), [1])
print(sorted({"torch", "numpy", "cattrs"} & set(sys.modules)))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.splitlines() == ["[]", "['cattrs']"]


def test_a_foreign_out_of_band_buffer_travels():
    data = bytes(range(256)) * 1024
    assert bytes(send(pickle.PickleBuffer(data))) == data
