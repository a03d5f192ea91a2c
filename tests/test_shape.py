"""The mesh algebra, held to what NumPy does to an array of ranks."""

import itertools
import pickle
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monarch_trio._shape import Extent, MeshAlgebra, Point, Region, ValueMesh

EXTENT = Extent.of({"hosts": 2, "gpus": 8})

extents = st.lists(st.integers(1, 6), max_size=4).map(
    lambda sizes: Extent(["a", "b", "c", "d"][: len(sizes)], sizes)
)


class View(MeshAlgebra):
    """A mesh that keeps its base ranks, as meshes of hosts, procs and actors do."""

    def __init__(self, region):
        self._region = region

    def _with_region(self, region):
        return View(region)


def selections(size):
    spans = st.slices(size).filter(lambda span: range(size)[span])
    return st.integers(-size, size - 1) | spans


def draw_slice(draw, labels, array, new_labels):
    choices = {label: selections(size) for label, size in zip(labels, array.shape, strict=True)}
    dims = draw(st.fixed_dictionaries({}, optional=choices))
    index = tuple(dims.get(label, slice(None)) for label in labels)
    kept = [label for label in labels if not isinstance(dims.get(label), int)]
    return lambda mesh: mesh.slice(**dims), kept, np.asarray(array[index])


def draw_split(draw, labels, array, new_labels):
    axis = draw(st.integers(0, array.ndim - 1))
    size = array.shape[axis]
    inner = draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
    parts = {next(new_labels): size // inner, next(new_labels): inner}
    stated = draw(st.sets(st.sampled_from(list(parts)), min_size=1))
    dims = {labels[axis]: tuple(parts)} | {label: parts[label] for label in stated}
    return (
        lambda mesh: mesh.split(**dims),
        [*labels[:axis], *parts, *labels[axis + 1 :]],
        array.reshape(*array.shape[:axis], *parts.values(), *array.shape[axis + 1 :]),
    )


def draw_flatten(draw, labels, array, new_labels):
    name = next(new_labels)
    return lambda mesh: mesh.flatten(name), [name], array.reshape(-1)


def draw_rename(draw, labels, array, new_labels):
    renamed = draw(st.permutations([*labels, next(new_labels)]))[: len(labels)]
    return lambda mesh: mesh.rename(**dict(zip(labels, renamed, strict=True))), renamed, array


@st.composite
def histories(draw):
    """An extent, operations on it, and the labels and array of ranks that they must give."""
    extent = draw(extents)
    labels, array = list(extent.labels), np.arange(extent.nelements).reshape(extent.sizes)
    new_labels = (f"n{number}" for number in itertools.count())
    operations = []
    for _ in range(draw(st.integers(0, 5))):
        kinds = [draw_slice, draw_flatten, draw_rename, *([draw_split] if labels else [])]
        operation, labels, array = draw(st.sampled_from(kinds))(draw, labels, array, new_labels)
        operations.append(operation)
    return extent, operations, labels, array


def apply(operations, mesh):
    for operation in operations:
        mesh = operation(mesh)
    return mesh


@given(histories())
def test_a_view_covers_the_ranks_that_numpy_selects(history):
    extent, operations, labels, array = history
    view = apply(operations, View(Region.whole(extent)))
    assert view.extent == Extent(labels, array.shape)
    assert list(view.region.ranks) == array.ravel().tolist()
    assert len(view) == view.size() == array.size
    assert list(view.sizes.items()) == list(zip(labels, array.shape, strict=True))
    for index, base_rank in np.ndenumerate(array):
        assert view.region.point_of(int(base_rank)) == dict(zip(labels, index, strict=True))


@given(histories())
def test_a_region_is_a_value_with_one_form(history):
    extent, operations, _, array = history
    region = apply(operations, Region.whole(extent))
    assert isinstance(region.ranks, range) == (len(set(np.diff(array.ravel()))) <= 1)
    rebuilt = Region(region.extent, tuple(region.ranks))
    assert {region, rebuilt, pickle.loads(pickle.dumps(region))} == {region}


@given(histories())
def test_values_follow_their_ranks_and_are_renumbered(history):
    extent, operations, labels, array = history
    values = apply(operations, ValueMesh(extent, list(range(extent.nelements))))
    assert values == ValueMesh(Extent(labels, array.shape), array.ravel().tolist())
    assert values == pickle.loads(pickle.dumps(values))
    assert values.region.ranks == range(array.size)
    assert list(values) == list(values.items())
    assert [point.rank for point, _ in values] == list(range(array.size))
    for point, value in values:
        assert value == values.item(**point) == array[tuple(point.values())]


@given(extents)
def test_points_are_in_row_major_order(extent):
    points = [extent.point(rank) for rank in range(extent.nelements)]
    assert [tuple(point.values()) for point in points] == list(np.ndindex(*extent.sizes))
    assert len({*points, *pickle.loads(pickle.dumps(points))}) == extent.nelements


def test_one_rank_of_a_mesh_too_large_to_enumerate():
    region = Region.whole(Extent.of({"hosts": 10**9, "gpus": 10**9}))
    assert region.slice(hosts=3, gpus=-1).ranks == range(4 * 10**9 - 1, 4 * 10**9)


def test_numpy_integers_are_accepted_and_become_ints():
    mesh = View(Region.whole(Extent.of({"gpus": np.int64(8)})))
    assert type(mesh.size("gpus")) is int
    assert mesh.slice(gpus=np.int32(-2)).region.ranks == range(6, 7)
    assert mesh.slice(gpus=slice(np.int8(1), np.int8(3))).region.ranks == range(1, 3)
    assert mesh.split(gpus=("dp", "tp"), tp=np.uint8(2)).sizes == {"dp": 4, "tp": 2}
    assert type(EXTENT.point(np.int64(3)).rank) is int


@pytest.mark.parametrize("label", ["self", "name", "dims", "coords", "cls"])
def test_any_label_works_as_a_keyword(label):
    values = ValueMesh(Extent([label], [4]), list("wxyz"))
    assert values.item(**{label: 1}) == values.slice(**{label: 1}).item() == "x"
    assert values.rename(**{label: "n"}).sizes == {"n": 4}
    assert values.split(**{label: ("m", "n"), "n": 2}).item(m=1, n=0) == "y"


def test_several_dimensions_split_at_once_and_may_keep_their_label():
    mesh = View(Region.whole(EXTENT)).split(hosts=("dp", "pp"), pp=2, gpus=["gpus", "tp"], tp=4)
    assert mesh.extent == {"dp": 1, "pp": 2, "gpus": 2, "tp": 4}
    assert (mesh.size("tp"), mesh.size(["pp", "tp"]), mesh.size(())) == (4, 8, 1)


def test_comparisons_respect_the_order_of_dimensions():
    swapped = Extent.of({"gpus": 8, "hosts": 2})
    assert swapped != EXTENT
    assert swapped != {"hosts": 2, "gpus": 8}
    assert swapped.point(0) != EXTENT.point(0)
    assert Region.whole(swapped) != Region.whole(EXTENT)
    assert ValueMesh(swapped, [0] * 16) != ValueMesh(EXTENT, [0] * 16)
    assert ValueMesh(EXTENT, [1] * 16) != ValueMesh(EXTENT, [0] * 16)


def test_shapes_cannot_be_changed():
    for shape, name in [(EXTENT, "sizes"), (EXTENT.point(0), "rank")]:
        with pytest.raises(AttributeError):
            setattr(shape, name, 1)
    values = ValueMesh(Extent((), ()), ["only"])
    values.values().clear()
    assert values.item() == "only"


def test_text_forms():
    assert str(EXTENT) == "{hosts: 2, gpus: 8}"
    assert str(EXTENT.point(11)) == "hosts=1/2, gpus=3/8"
    assert str(Point(0, Extent((), ()))) == "0"
    assert repr(ValueMesh(Extent.of({"gpus": 2}), ["a", "b"])) == "ValueMesh({gpus: 2}, ['a', 'b'])"


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda m: m.slice(cpus=0), ValueError, "no dimension 'cpus'"),
        (lambda m: m.slice(gpus=8), IndexError, "gpus=8 is out of range"),
        (lambda m: m.slice(gpus=-9), IndexError, "gpus=-9 is out of range"),
        (lambda m: m.slice(gpus=slice(3, 3)), ValueError, "selects nothing"),
        (lambda m: m.slice(gpus=slice(8, 12)), ValueError, "selects nothing"),
        (lambda m: m.slice(gpus=slice(0, 4, 0)), ValueError, "step cannot be zero"),
        (lambda m: m.slice(gpus=slice(0.5)), TypeError, "must be integers"),
        (lambda m: m.slice(gpus=1.0), TypeError, "use an int or a slice"),
        (lambda m: m.slice(gpus=True), TypeError, "use an int or a slice"),
        (lambda m: m.slice(gpus=None), TypeError, "use an int or a slice"),
        (lambda m: m.slice(gpus=[0, 1]), TypeError, "use an int or a slice"),
        (lambda m: m.split(cpus=("a", "b"), a=2), ValueError, "no dimension 'cpus'"),
        (lambda m: m.split(gpus=("a", "b")), ValueError, "all but one"),
        (lambda m: m.split(gpus=("a", "b"), a=3), ValueError, "3, which does not divide"),
        (lambda m: m.split(gpus=("a", "b"), a=2, b=2), ValueError, "4, which is not"),
        (lambda m: m.split(gpus=("a", "b"), a=0), ValueError, "at least 1"),
        (lambda m: m.split(gpus=("a", "b"), a=2, c=2), ValueError, "'c' has a size"),
        (lambda m: m.split(gpus=("hosts", "b"), b=2), ValueError, "'hosts' is used twice"),
        (lambda m: m.split(gpus=("a", "a", "b"), a=2), ValueError, "'a' is used twice"),
        (lambda m: m.split(gpus=()), ValueError, "1, which is not"),
        (lambda m: m.split(gpus="ab"), TypeError, "neither a tuple of labels nor a size"),
        (lambda m: m.split(gpus=(2, 4)), TypeError, "neither a tuple of labels nor a size"),
        (lambda m: m.flatten(0), TypeError, "0 is not a str"),
        (lambda m: m.rename(cpus="x"), ValueError, "no dimension 'cpus'"),
        (lambda m: m.rename(gpus="hosts"), ValueError, "'hosts' is used twice"),
        (lambda m: m.size("cpus"), ValueError, "no dimension 'cpus'"),
        (lambda m: m.size(0), ValueError, "no dimension 0"),
        (lambda m: m.size(["gpus", "gpus"]), ValueError, "twice"),
        (lambda m: m.item(hosts=0), ValueError, "needs a coordinate for 'gpus'"),
        (lambda m: m.item(hosts=2, gpus=0), IndexError, "hosts=2 is out of range"),
        (lambda m: m.extent["cpus"], KeyError, "no dimension 'cpus'"),
        (lambda m: m.extent.point(0)["cpus"], KeyError, "no dimension 'cpus'"),
        (lambda m: m.extent.point(16), IndexError, "rank 16 is out of range"),
        (lambda m: m.extent.point(-1), IndexError, "rank -1 is out of range"),
        (lambda m: ValueMesh(m.extent, [0]), ValueError, "needs 16 values, got 1"),
        (lambda m: Region(m.extent, ()), ValueError, "needs 16 ranks, got 0"),
    ],
)
def test_a_mistake_is_named_beside_the_extent(mistake, error, words):
    with pytest.raises(error, match=re.escape(words)) as caught:
        mistake(ValueMesh(EXTENT, list(range(16))))
    assert "{hosts: 2, gpus: 8}" in str(caught.value)


@pytest.mark.parametrize(
    ("labels", "sizes", "error", "words"),
    [
        (["a", "a"], [1, 2], ValueError, "{a: 1, a: 2}: the label 'a' is used twice"),
        (["a", "b"], [2, 0], ValueError, "{a: 2, b: 0}: the size of 'b' must be at least 1"),
        (["a"], [-1], ValueError, "{a: -1}: the size of 'a' must be at least 1"),
        (["a"], [2.0], TypeError, "{a: 2.0}: the size of 'a' is not an int"),
        (["a"], ["2"], TypeError, "{a: '2'}: the size of 'a' is not an int"),
        (["a"], [True], TypeError, "{a: True}: the size of 'a' is not an int"),
        ([7], [2], TypeError, "{7: 2}: the label 7 is not a str"),
        (["a"], [1, 2], ValueError, "one size for each label"),
        ("ab", [1, 2], TypeError, "a sequence of labels"),
    ],
)
def test_an_invalid_extent_is_refused(labels, sizes, error, words):
    with pytest.raises(error, match=re.escape(words)):
        Extent(labels, sizes)


def test_a_bare_number_is_not_an_extent():
    with pytest.raises(TypeError, match="a mapping from label to size"):
        Extent.of(4)


def test_a_rank_outside_a_region_has_no_point():
    with pytest.raises(ValueError, match="rank 3 is not in"):
        Region.whole(EXTENT).slice(gpus=slice(2)).point_of(3)
