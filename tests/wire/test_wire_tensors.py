"""G6 for tensors and arrays."""

import warnings
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from torch._subclasses import FakeTensorMode
from wire_support import encode, receive, send, size_of

from monarch_trio._wire import tensors
from monarch_trio._wire.buffers import LARGE

DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)}, key=str)
QUANTIZED = [dtype for dtype in DTYPES if str(dtype).startswith("torch.q")]
small_and_large = pytest.mark.parametrize("side", [4, 256], ids=["small", "large"])


def matrix(side, dtype=torch.float32):
    return torch.randn(side, side, dtype=dtype, generator=torch.Generator().manual_seed(0))


def assert_equal(arrived, sent):
    assert type(arrived) is type(sent)
    assert arrived.requires_grad == sent.requires_grad
    torch.testing.assert_close(arrived, sent, rtol=0, atol=0)


def quietly():
    """Torch announces that these features are new or old. The receiver must not do so."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


@pytest.mark.parametrize("size", [64, LARGE])
@pytest.mark.parametrize("dtype", [d for d in DTYPES if d not in QUANTIZED], ids=str)
def test_g6_every_dtype(dtype, size):
    data = (torch.arange(size) % (2 if dtype is torch.bool else 251)).to(torch.uint8)
    with quietly():
        sent = data.view(dtype)
    arrived = send(sent, torch.Tensor)
    assert (arrived.dtype, arrived.shape) == (dtype, sent.shape)
    assert torch.equal(arrived.view(torch.uint8), data)


VIEWS = {
    "row": lambda m: m[1],
    "column": lambda m: m[:, 1],
    "tail": lambda m: m[1:],
    "stepped": lambda m: m[::2, 1::2],
    "transpose": lambda m: m.T,
    "expanded": lambda m: m[0].expand(len(m), -1),
    "overlapping": lambda m: m.flatten().unfold(0, 4, 2),
    "conjugate": lambda m: m.conj(),
    "conjugate transpose": lambda m: m.mH,
    "negative": lambda m: m.conj().imag,
    "contiguous negative": torch._neg_view,
    "empty": lambda m: m[:0],
    "0-d": lambda m: m[1, 1],
    "channels last": lambda m: m.view(2, 2, 2, -1).to(memory_format=torch.channels_last),
}


@small_and_large
@pytest.mark.parametrize("view", VIEWS)
def test_g6_a_view_arrives_with_its_values_and_costs_its_own_bytes(view, side):
    sent = VIEWS[view](matrix(side, torch.complex64))
    arrived = send(sent)
    assert_equal(arrived, sent)
    assert size_of(sent) < sent.nbytes + 400
    arrived += 1


@small_and_large
@pytest.mark.parametrize("view", ["transpose", "channels last"])
def test_a_dense_layout_is_kept(view, side):
    sent = VIEWS[view](matrix(side))
    assert send(sent).stride() == sent.stride()


@given(st.data())
def test_g6_any_views_of_one_tensor_arrive_with_their_values(data):
    base = torch.arange(24.0).view(2, 3, 4)

    def draw_view():
        view = base.permute(data.draw(st.permutations(range(3))))
        starts, steps = st.sampled_from([0, 0, 1]), st.sampled_from([1, 1, 2])
        return view[tuple(slice(data.draw(starts), None, data.draw(steps)) for _ in range(3))]

    sent = [draw_view() for _ in range(3)]
    for pair in zip(send(sent), sent, strict=True):
        assert_equal(*pair)


@small_and_large
@pytest.mark.parametrize("library", [torch, np], ids=["torch", "numpy"])
def test_g6_what_arrives_is_writable_and_private(library, side):
    sent = library.zeros((side, side))
    payload = encode(sent)
    sent += 1
    ((first,), _), ((second,), _) = receive(payload), receive(payload)
    first += 2
    assert [float(data.mean()) for data in (sent, first, second)] == [1, 2, 0]


def test_large_tensors_are_aligned_views_of_the_blob():
    body, blob = payload = encode([torch.ones(LARGE + 1, dtype=torch.uint8), matrix(256)])
    ((first, second),), _ = receive(payload)
    assert len(body) < 400 < len(blob)
    assert second.data_ptr() - first.data_ptr() == LARGE + 64


@small_and_large
def test_tensors_are_freed_at_once(side):
    sent = torch.nn.Parameter(matrix(side))
    references = [weakref.ref(sent), weakref.ref(send(sent))]
    del sent
    assert [reference() for reference in references] == [None, None]


class Tagged(torch.Tensor):
    pass


@small_and_large
@pytest.mark.parametrize(
    "dress",
    [
        torch.nn.Parameter,
        lambda m: torch.nn.Parameter(m, requires_grad=False),
        lambda m: m.requires_grad_(),
        lambda m: m.requires_grad_() * 2,
        lambda m: m.as_subclass(Tagged),
        lambda m: m,
    ],
)
def test_g6_class_attributes_and_requires_grad_arrive(dress, side):
    sent = dress(matrix(side))
    sent.note = "kept"
    arrived = send(sent, torch.Tensor)
    assert_equal(arrived, sent)
    assert (arrived.note, arrived.is_leaf) == ("kept", True)


def test_tensors_are_checked():
    with pytest.raises(TypeError, match=r"'x\['w'\]': expected Tensor, got ndarray"):
        encode({"w": np.zeros(1)}, dict[str, torch.Tensor])
    with pytest.raises(TypeError, match="expected Parameter, got Tensor"):
        encode(torch.zeros(1), torch.nn.Parameter)


def tied_model(side):
    model = torch.nn.Sequential(torch.nn.Embedding(side, side), torch.nn.Linear(side, side))
    model[1].weight = model[0].weight
    return model


@small_and_large
def test_g6_tied_weights_stay_tied_and_are_sent_once(side):
    model = tied_model(side)
    arrived = send(model)
    assert arrived[0].weight is arrived[1].weight
    state = send(model.state_dict(), dict[str, torch.Tensor])
    assert_equal(state["1.weight"], model[0].weight.detach())
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
    assert state._metadata == model.state_dict()._metadata
    assert size_of(state) < side * side * 4 + 2000


@small_and_large
def test_g6_a_model_and_its_optimizer_go_on_training_together(side):
    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.arange(4)).square().sum().backward()
        optimizer.step()

    model = tied_model(side)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    step(model, optimizer)
    model_there, optimizer_there = send((model, optimizer))
    step(model, optimizer)
    step(model_there, optimizer_there)
    torch.testing.assert_close(model_there.state_dict(), model.state_dict())


def test_a_state_dict_of_many_small_tensors():
    state = {f"layer{n}": torch.full((4,), n) for n in range(2000)}
    arrived = send(state, dict[str, torch.Tensor])
    assert list(arrived) == list(state)
    assert torch.equal(torch.stack(list(arrived.values())), torch.stack(list(state.values())))
    assert size_of(state) < 100 * len(state)


@small_and_large
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_g6_sparse(layout, requires_grad, side):
    blocks = (2, 2) if layout.startswith("b") else None
    with quietly():
        sent = matrix(side).relu()
        sent = sent.to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=blocks)
    arrived = send(sent.requires_grad_(requires_grad))
    assert (arrived.layout, arrived.requires_grad) == (sent.layout, requires_grad)
    assert torch.equal(arrived.detach().to_dense(), matrix(side).relu())


def test_g6_an_uncoalesced_tensor_stays_so():
    arrived = send(torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,), check_invariants=True))
    assert not arrived.is_coalesced()
    assert arrived.to_dense().tolist() == [0, 5, 0]


@small_and_large
@pytest.mark.parametrize("dtype", QUANTIZED, ids=str)
def test_g6_quantized(dtype, side):
    with quietly():
        sent = [torch.quantize_per_tensor(matrix(side), 0.5, 1, dtype)]
        if dtype in (torch.qint8, torch.quint8):
            scales, zeros = torch.linspace(0.1, 1, side), torch.ones(side, dtype=torch.long)
            sent += [sent[0].t(), torch.quantize_per_channel(matrix(side), scales, zeros, 1, dtype)]
    for there, here in zip(send(sent), sent, strict=True):
        assert there.dtype is dtype
        assert torch.equal(there.dequantize(), here.dequantize())


def test_a_meta_tensor_has_no_bytes_to_send():
    arrived = send(torch.empty(1 << 20, 1 << 20, device="meta"))
    assert (arrived.is_meta, arrived.shape) == (True, (1 << 20, 1 << 20))


def test_a_nested_tensor():
    with quietly():
        sent = torch.nested.nested_tensor([torch.ones(2), torch.zeros(3)])
        assert [part.tolist() for part in send(sent).unbind()] == [[1, 1], [0, 0, 0]]


@small_and_large
@pytest.mark.parametrize("view", ["tail", "column", "transpose"])
@pytest.mark.parametrize("kept", [0, 8])
def test_a_tensor_whose_storage_was_freed_is_refused(kept, view, side):
    sent = VIEWS[view](matrix(side))
    sent.untyped_storage().resize_(kept)
    with pytest.raises(TypeError, match=r"'x\[0\]' cannot be sent: .*storage"):
        encode([sent])


@small_and_large
def test_the_receivers_defaults_do_not_matter(side):
    payload = encode(matrix(side))
    with torch.device("meta"):
        (arrived,), _ = receive(payload)
    assert_equal(arrived, matrix(side))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_the_bytes_of_a_cuda_tensor_arrive_on_the_cpu_where_there_is_no_device():
    rebuild, (*arguments, _) = tensors.reduce_tensor(matrix(4), {})
    assert_equal(rebuild(*arguments, "cuda"), matrix(4))


@small_and_large
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("view", VIEWS)
def test_g6_a_cuda_tensor_arrives_on_the_current_device(view, side):
    sent = VIEWS[view](matrix(side, torch.complex64).to("cuda:0"))
    with torch.cuda.device(torch.cuda.device_count() - 1):
        assert_equal(send(sent), sent.cuda())


def assert_same_array(arrived, sent):
    assert (type(arrived), arrived.dtype, arrived.shape) == (type(sent), sent.dtype, sent.shape)
    assert arrived.flags.writeable
    assert repr(arrived.tolist()) == repr(sent.tolist())


@given(
    arrays.arrays(
        arrays.nested_dtypes(max_leaves=3).filter(lambda dtype: dtype.itemsize < 200),
        arrays.array_shapes(min_dims=0, min_side=0, max_side=3),
    )
)
def test_g6_any_array(array):
    assert_same_array(send(array, np.ndarray), array)
    assert_same_array(send(array.T), array.T)


@pytest.mark.parametrize("side", [4, 128])
@pytest.mark.parametrize(
    "view",
    [
        np.transpose,
        lambda a: a[1],
        lambda a: a[::-1, ::-1],
        lambda a: a.ravel()[::2],
        lambda a: np.broadcast_to(a[0], a.shape),
        lambda a: np.broadcast_to(a[0, 1], a.size),
        lambda a: np.frombuffer(a.tobytes(), a.dtype),
        lambda a: a.astype(">i8"),
        lambda a: a.astype("datetime64[s]"),
        lambda a: a.astype([("a", "i1"), ("b", "f8")]),
        lambda a: a.astype(object),
        lambda a: a.astype(str),
        lambda a: np.ma.masked_less(a, 3),
    ],
)
def test_g6_array_views_and_odd_dtypes(view, side):
    sent = view(np.arange(side * side).reshape(side, side))
    assert_same_array(send(sent), sent)


def test_a_row_of_an_array_costs_its_own_bytes():
    assert size_of(np.zeros((1000, 1000))[3]) < 8400


@small_and_large
def test_a_tensor_arrives_whatever_dispatch_mode_the_receiver_is_in(side):
    sent = matrix(side)
    payload = encode(sent)
    with FakeTensorMode():
        (arrived,), _ = receive(payload)
    assert_equal(arrived, sent)
