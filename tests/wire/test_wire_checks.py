"""G6: arguments and results are checked against annotations, and never converted."""

import dataclasses
import enum
import functools
import typing
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Generic, Literal, NamedTuple, NotRequired, TypedDict, TypeVar

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from wire_support import assert_same, codec, encode, receive, reply, send, signature_taking

from monarch_trio._wire.signature import Signature

T = TypeVar("T")
UserId = typing.NewType("UserId", int)


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Row:
    name: str
    score: float


@dataclasses.dataclass
class TaggedRow(Row):
    tag: int


@attrs.frozen
class Batch:
    rows: list[Row]


class Pair(NamedTuple):
    left: int
    right: str


class Options(TypedDict):
    rate: float
    note: "NotRequired[str]"


@dataclasses.dataclass
class Box(Generic[T]):
    items: list[T]


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    value: int
    left: "Node | None" = None
    right: "Node | None" = None


class Even:
    @classmethod
    def _accepts_(cls, value):
        return isinstance(value, int) and value % 2 == 0


class Ordinary: ...


FITTING = [
    (None, None),
    (int, 1 << 70),
    (int, True),
    (int, np.int32(3)),
    (bool, np.True_),
    (float, 3),
    (float, np.float32(0.5)),
    (complex, 1.5),
    (str, "\ud800"),
    (bytes, b"x"),
    (UserId, 7),
    (Annotated[int, {"unhashable": []}], 7),
    (Colour, Colour.RED),
    (Literal["a", 1], 1),
    (int | None, None),
    (list[int] | list[str], ["a"]),
    (list, [1, "a"]),
    (list[float], [1, 2.0]),
    (tuple[int, ...], (1, 2)),
    (tuple[int, str], Pair(1, "a")),
    (tuple[()], ()),
    (set[int], {1}),
    (frozenset[str], frozenset("a")),
    (deque[int], deque([1], maxlen=3)),
    (Sequence[int], (1, 2)),
    (Iterable[int], range(1 << 60)),
    (Mapping[str, int], OrderedDict(a=1)),
    (dict[str, list[int]], defaultdict(list, a=[1])),
    (Row, TaggedRow("a", 1, 2)),
    (Batch, Batch([Row("a", 0.5), TaggedRow("b", 1, 2)])),
    (Pair, Pair(1, "a")),
    (Options, {"rate": 1}),
    (Options, {"rate": 0.1, "note": "a", "extra": None}),
    (Box[int], Box([1])),
    (Box, Box(["a"])),
    (np.ndarray, np.arange(3)),
    (list[Even], [2, 4]),
]

MISFITS = [
    (str, None, "'x': expected str, got None"),
    (int, 3.9, "'x': expected int, got float 3.9"),
    (bool, "false", "'x': expected bool, got str 'false'"),
    (list[str], "abc", "'x': expected list[str], got str 'abc'"),
    (bool, 1, "'x': expected bool, got int 1"),
    (None, 0, "'x': expected None, got int 0"),
    (float, 1j, "'x': expected float, got complex 1j"),
    (bytes, "a", "'x': expected bytes, got str 'a'"),
    (int, np.float64(1), "'x': expected int, got float64"),
    (UserId, "7", "'x': expected int, got str '7'"),
    (Annotated[int, "note"], "7", "'x': expected int, got str '7'"),
    (Colour, 1, "'x': expected Colour, got int 1"),
    (Literal["a", "b"], "c", "'x': expected Literal['a', 'b'], got str 'c'"),
    (Literal[1], True, "'x': expected Literal[1], got bool True"),
    (int | None, "a", "'x': expected int | None, got str 'a'"),
    (list[int] | None, [1, "a"], "'x[1]': expected int, got str 'a'"),
    (list[int] | list[str], [1, "a"], "'x': expected list[int] | list[str], got list [1, 'a']"),
    (list[int], (1,), "'x': expected list[int], got tuple (1,)"),
    (list[list[int]], [[1], [], [2, None]], "'x[2][1]': expected int, got None"),
    (list[list[int]], [[0] * 40] * 2 + [[None] * 40], "'x[2][0]': expected int, got None"),
    (tuple[int, ...], (1, "a"), "'x[1]': expected int"),
    (tuple[int, str], (1, 2), "'x[1]': expected str"),
    (tuple[int, str], (1,), "'x': expected tuple[int, str], got tuple (1,)"),
    (set[int], {"a"}, "'x{...}': expected int"),
    (Sequence[int], deque([1, "a"]), "'x[1]': expected int"),
    (dict[str, int], {1: 1}, "'x.keys()': expected str, got int 1"),
    (Mapping[str, int], {"a": 1, "b": None}, "'x['b']': expected int, got None"),
    (Row, {"name": "a", "score": 1.0}, "'x': expected Row, got dict"),
    (TaggedRow, Row("a", 1.0), "'x': expected TaggedRow, got Row(name='a', score=1.0)"),
    (TaggedRow, TaggedRow(1, 1.0, 1), "'x.name': expected str"),
    (Batch, Batch([Row("a", 1), Row("b", "n/a")]), "'x.rows[1].score': expected float, got str"),
    (Pair, (1, "a"), "'x': expected Pair, got tuple"),
    (Pair, Pair(1, 2), "'x.right': expected str"),
    (Options, {}, "'x['rate']': missing, but Options requires it"),
    (Options, {"rate": 1, "note": 2}, "'x['note']': expected str"),
    (Box[int], Box([1, "a"]), "'x.items[1]': expected int"),
    (Node, Node(1, Node(2, None, Node("a"))), "'x.left.right.value': expected int"),
    (np.ndarray, [1], "'x': expected ndarray, got list [1]"),
    (Even, 3, "'x': expected Even, got int 3"),
    (dict[str, Even | None], {"a": None, "b": 3}, "'x['b']': expected Even | None, got int 3"),
]


@pytest.mark.parametrize(("annotation", "value"), FITTING)
def test_g6_a_value_that_fits_arrives_unconverted(annotation, value):
    assert_same(send(value, annotation), value)
    assert_same(reply(value, annotation), value)


@pytest.mark.parametrize(("annotation", "value", "words"), MISFITS)
def test_g6_a_mismatch_names_the_parameter_and_the_path(annotation, value, words):
    with pytest.raises(TypeError) as caught:
        encode(value, annotation)
    assert str(caught.value).startswith(f"Trainer.step() argument {words}")


def test_g6_a_result_is_checked():
    with pytest.raises(TypeError, match=r"^Trainer.step\(\) result: expected int, got None$"):
        reply(None, int)
    with pytest.raises(TypeError, match=r"result '\[0\].score': expected float"):
        reply([Row("a", None)], list[Row])


@pytest.mark.parametrize("annotation", [Any, T, Ordinary, Callable[[], int], type[int], "Unknown"])
def test_g6_an_unchecked_form_takes_anything(annotation):
    assert send("a", annotation) == "a"


def test_what_is_known_of_a_partly_unknown_annotation_is_checked():
    with pytest.raises(TypeError, match="expected list"):
        encode("a", "list[Unknown]")


def test_checking_does_not_use_up_an_iterator():
    assert list(send(iter([1, 2]), Iterable[int])) == [1, 2]


def containers_of(inner):
    return st.one_of(
        inner.map(lambda form: list[form]),
        inner.map(lambda form: tuple[form, ...]),
        inner.map(lambda form: dict[str, form]),
        inner.map(lambda form: form | None),
        st.tuples(inner, inner).map(lambda forms: tuple[forms]),
        st.tuples(inner, inner).map(lambda forms: forms[0] | forms[1]),
    )


LEAVES = {
    int: st.integers(),
    str: st.text(max_size=2),
    Row: st.builds(Row, st.just("a"), st.just(1)),
}
forms = st.recursive(st.sampled_from(list(LEAVES)), containers_of, max_leaves=4)


def values_of(form):
    origin, parts = typing.get_origin(form), typing.get_args(form)
    if origin is None:
        return LEAVES.get(form, st.none())
    if origin is list or ... in parts:
        return st.lists(values_of(parts[0]), max_size=3).map(origin)
    if origin is dict:
        return st.dictionaries(*map(values_of, parts), max_size=3)
    return (st.tuples if origin is tuple else st.one_of)(*map(values_of, parts))


def fits(value, form):
    """The rules, one value at a time."""
    origin, parts = typing.get_origin(form), typing.get_args(form)
    if origin not in (None, list, tuple, dict):
        return any(fits(value, part) for part in parts)
    if not isinstance(value, origin or form):
        return False
    if origin is dict:
        return all(fits(item, parts[1]) for item in value.values())
    if origin is list or ... in parts:
        return all(fits(item, parts[0]) for item in value)
    return not parts or (len(value) == len(parts) and all(map(fits, value, parts)))


@given(forms, forms, st.data())
def test_g6_checks_by_column_agree_with_checks_by_value(form, other, data):
    values = data.draw(st.lists(values_of(form) | values_of(other), max_size=3))
    if fits(values, list[form]):
        assert_same(send(values, list[form]), values)
    else:
        with pytest.raises(TypeError, match=r"argument 'x\["):
            encode(values, list[form])


def test_g6_a_typed_cycle_is_checked_and_arrives_as_a_cycle():
    root = Node(1)
    root.left = Node(2, root)
    arrived = send(root, Node)
    assert arrived.left.left is arrived
    root.left.value = "a"
    with pytest.raises(TypeError, match=r"'x\.left\.value'"):
        encode(root, Node)


def test_a_value_refused_by_one_member_of_a_union_is_not_taken_as_checked():
    bad = Node(1, Node("a"))
    with pytest.raises(TypeError):
        encode((bad, bad), tuple[Node, int] | tuple[Node, Node])


def test_shared_parts_are_checked_once():
    doubling = functools.reduce(lambda node, _: Node(0, node, node), range(60), None)
    arrived = send(doubling, Node)
    assert arrived.left is arrived.right
    grid = send([[0] * 100_000] * 100_000, list[list[int]])
    assert grid[0] is grid[-1]


def test_a_chain_of_a_hundred_records_passes():
    chain = functools.reduce(lambda node, value: Node(value, node), range(100), None)
    assert send(chain, Node).left.value == 98


@pytest.mark.parametrize("annotation", [Node, Any])
def test_a_value_that_is_too_deep_is_refused(annotation):
    chain = functools.reduce(lambda node, value: Node(value, node), range(100_000), None)
    with pytest.raises(ValueError, match="argument 'x' is nested too deeply"):
        encode(chain, annotation)


def train(self, a: int, /, b: str, c: float = 0.0, *rest: int, d: bool, **more: str) -> int: ...


def plain(self, a: int, b: str = "", *, c: bool = False): ...


@given(
    st.sampled_from([train, plain]),
    st.integers(0, 5),
    st.sets(st.sampled_from("abcde")).map(sorted),
)
def test_arity_is_judged_as_python_judges_it(function, count, names):
    samples = {"a": 1, "b": "b", "c": True, "d": True, "e": "e"}
    if function is train:
        samples["a"] = "goes to **more"
    args, kwargs = (1, "b", 2.0, 3, 4)[:count], {name: samples[name] for name in names}
    signature = Signature.of(function, "Trainer.f", skip=1)
    try:
        function(None, *args, **kwargs)
    except TypeError:
        with pytest.raises(TypeError, match=r"^Trainer\.f\(a, b"):
            signature.check(args, kwargs)
    else:
        assert receive(codec.encode_call(signature, args, kwargs)) == (args, kwargs)


@pytest.mark.parametrize(
    ("args", "kwargs", "name"),
    [
        ((1,), {"b": 2, "d": True}, "'b'"),
        ((1, "b", 0.0, 1, "a"), {"d": True}, "'rest[1]'"),
        ((1, "b"), {"d": True, "colour": 1}, "'colour'"),
    ],
)
def test_keywords_and_variadic_arguments_are_named(args, kwargs, name):
    with pytest.raises(TypeError) as caught:
        Signature.of(train, "Trainer.train", skip=1).check(args, kwargs)
    assert f"argument {name}: expected" in str(caught.value)


def test_a_response_port_gives_the_form_of_the_result():
    def answer(self, port: Box[int], x: str) -> None: ...

    signature = Signature.of(answer, "A.answer", skip=2)
    signature.check(("a",), {})
    with pytest.raises(TypeError, match=r"A.answer\(\) result: expected int"):
        signature.result.check("a")


def test_a_class_without_a_constructor_takes_no_arguments():
    signature = Signature.of(Ordinary.__init__, "Ordinary", skip=1)
    signature.check((), {})
    with pytest.raises(TypeError, match="too many"):
        signature.check((1,), {})


def test_a_signature_checks_alike_after_travelling():
    with pytest.raises(TypeError, match=r"Trainer.step\(\) argument 'x\[0\].name'"):
        send(signature_taking(list[Row])).check(([Row(1, 1)],), {})
