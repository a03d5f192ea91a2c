"""How torch tensors travel. Imported only when a message holds one.

Every kind of tensor is taken apart into plain dense ones, and those travel as their own bytes.
"""

import contextlib
import ctypes
import sys
import threading
import warnings
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from .buffers import LARGE, Data, Reduction, defer

_CPU = torch.device("cpu")
_STOCK_REDUCERS = (Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)
_ROW_MAJOR = (torch.sparse_csr, torch.sparse_bsr)
_filters_lock = threading.Lock()  # two threads in `catch_warnings` can leave its filter in place


class _Memory(ctypes.c_ubyte * sys.maxsize):  # type: ignore[misc]
    """Exposes a tensor's memory as a buffer, without NumPy. One type serves every length."""

    owner: Tensor


def reduce_tensor(tensor: Tensor, sent: dict[Hashable, Tensor]) -> Reduction | None:
    """``sent`` maps memory to the first tensor on it in this pickle. None leaves it to torch."""
    if type(tensor) is not Tensor or tensor.requires_grad or tensor.__dict__:
        return _reduce_dressed(tensor)
    if tensor.is_nested:
        return None
    if tensor.layout is not torch.strided:
        return _reduce_sparse(tensor) if not tensor.is_mkldnn else None
    if tensor.is_quantized:
        return _reduce_quantized(tensor)
    if tensor.is_meta:
        return _meta, (tuple(tensor.shape), tensor.stride(), tensor.dtype)
    return _reduce_dense(tensor, sent)


def _reduce_dressed(tensor: Tensor) -> Reduction | None:
    """A plain tensor, plus a class, ``requires_grad`` and attributes."""
    cls = type(tensor)
    wraps_others = cls.__torch_dispatch__ is not Tensor.__torch_dispatch__
    if wraps_others or cls.__reduce_ex__ not in _STOCK_REDUCERS:
        return None
    with torch._C.DisableTorchFunctionSubclass():
        arguments = (tensor.detach(), cls, tensor.requires_grad)
    state = tensor.__getstate__() or None
    return _dress, arguments, state, None, None, _set_state


def _dress(plain: Tensor, cls: type[Tensor], requires_grad: bool) -> Tensor:
    return Tensor._make_subclass(cls, plain, requires_grad)


def _set_state(tensor: Tensor, state: Any) -> None:
    if type(tensor).__setstate__ is not Tensor.__setstate__:
        tensor.__setstate__(state)  # type: ignore[no-untyped-call]
        return
    # Tensor's own `__setstate__` reads a legacy format, not attributes.
    for attributes in state if isinstance(state, tuple) else (state,):
        for name, value in (attributes or {}).items():
            setattr(tensor, name, value)


def _reduce_dense(tensor: Tensor, sent: dict[Hashable, Tensor]) -> Reduction:
    size, shape, dtype = tensor.nbytes, tuple(tensor.shape), tensor.dtype
    device = None if tensor.is_cpu else tensor.device
    contiguous = tensor.is_contiguous()
    order = None if contiguous else _memory_order(tensor)
    strides = tensor.stride() if contiguous or order else None
    # Tensors that fill the same memory share it whatever their shapes; others only if identical.
    extent = size if strides is not None else (shape, tensor.stride())
    address, is_conj, is_neg = tensor.data_ptr(), tensor.is_conj(), tensor.is_neg()
    if size and not device and not (address and _fits_storage(tensor, contiguous)):
        raise ValueError("the tensor's storage has been freed or shrunk")
    memory = (address, device, dtype, extent, is_conj, is_neg)
    if size and address and (first := sent.setdefault(memory, tensor)) is not tensor:
        return _alias, (first, shape, strides)
    source = tensor.permute(order) if order else tensor
    data: object
    if size >= LARGE:
        data = defer(size, lambda: _view(_flat(source)))
    else:
        flat = source if contiguous and not (device or is_conj or is_neg) else _flat(source)
        data = ctypes.string_at(flat.data_ptr(), size)
    name = str(dtype).removeprefix("torch.")
    return _dense, (data, name, shape, strides, device and device.type)


def _fits_storage(tensor: Tensor, contiguous: bool) -> bool:
    """Sharded training frees the storage under live tensors. Reading one would crash us."""
    if contiguous:
        span = tensor.numel()
    else:
        span = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    return (
        int(tensor.storage_offset()) + span
    ) * tensor.itemsize <= tensor.untyped_storage().nbytes()


def _memory_order(tensor: Tensor) -> list[int] | None:
    """The dimensions from outermost to innermost, if the tensor has no gaps or overlaps."""
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return order if tensor.permute(order).is_contiguous() else None


def _flat(tensor: Tensor) -> Tensor:
    """The same values, as contiguous bytes on the host."""
    return tensor.cpu().resolve_conj().resolve_neg().contiguous()


def _view(flat: Tensor) -> memoryview:
    memory = _Memory.from_address(flat.data_ptr())
    memory.owner = flat
    return memoryview(memory).cast("B")[: flat.nbytes]


def _dense(
    data: Data,
    dtype_name: str,
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    device_type: str | None,
) -> Tensor:
    dtype = getattr(torch, dtype_name)
    if dtype_name.endswith("complex32"):  # allocating one prints a notice, but a view does not
        return _dense(data, "int32", shape, strides, device_type).view(dtype)
    # The receiver's dispatch mode, if it has one, could make a tensor that has no memory to fill.
    with torch._C._DisableTorchDispatch():
        if isinstance(data, memoryview):
            storage = torch.frombuffer(data, dtype=torch.uint8).untyped_storage()
            tensor = torch.empty(0, dtype=dtype, device=_CPU).set_(storage, 0, shape, strides or ())
        else:
            if strides is None:
                tensor = torch.empty(shape, dtype=dtype, device=_CPU)
            else:
                tensor = torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
            ctypes.memmove(tensor.data_ptr(), bytes(data), tensor.nbytes)
        return tensor if device_type is None else tensor.to(_local_device(device_type))


def _local_device(device_type: str) -> torch.device:
    """The current device of that type, or the CPU where there is none."""
    backend = getattr(torch, device_type, None)
    return torch.device(device_type) if backend and backend.is_available() else _CPU


def _alias(first: Tensor, shape: tuple[int, ...], strides: tuple[int, ...] | None) -> Tensor:
    return (first if strides is None else first.as_strided(shape, strides)).detach()


def _meta(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="meta")


def _reduce_sparse(tensor: Tensor) -> Reduction:
    shape = tuple(tensor.shape)
    if tensor.layout is torch.sparse_coo:
        return _coordinates, (tensor._indices(), tensor._values(), shape, tensor.is_coalesced())
    if tensor.layout in _ROW_MAJOR:
        indices = tensor.crow_indices(), tensor.col_indices()
    else:
        indices = tensor.ccol_indices(), tensor.row_indices()
    return _compressed, (*indices, tensor.values(), shape, tensor.layout)


def _coordinates(
    indices: Tensor, values: Tensor, shape: tuple[int, ...], coalesced: bool
) -> Tensor:
    with _without_notices():
        return torch.sparse_coo_tensor(
            indices,
            values,
            shape,
            device=values.device,
            is_coalesced=coalesced,
            check_invariants=False,
        )


def _compressed(
    outer: Tensor, inner: Tensor, values: Tensor, shape: tuple[int, ...], layout: torch.layout
) -> Tensor:
    with _without_notices():
        return torch.sparse_compressed_tensor(
            outer, inner, values, shape, layout=layout, device=values.device, check_invariants=False
        )


def _reduce_quantized(tensor: Tensor) -> Reduction:
    scheme: tuple[Any, ...]
    if tensor.qscheme() is torch.per_tensor_affine:
        scheme = tensor.q_scale(), tensor.q_zero_point(), None
    else:
        scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        scheme = scales, zero_points, tensor.q_per_channel_axis()
    return _quantized, (tensor.int_repr().contiguous(), tuple(tensor.shape), tensor.dtype, *scheme)


def _quantized(
    codes: Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype,
    scale: Any,
    zero_point: Any,
    axis: int | None,
) -> Tensor:
    with _without_notices(), torch._C._DisableTorchDispatch():
        if axis is None:
            tensor = torch._empty_affine_quantized(
                shape, scale=scale, zero_point=zero_point, dtype=dtype, device=codes.device
            )
        else:
            tensor = torch._empty_per_channel_affine_quantized(
                shape,
                scales=scale,
                zero_points=zero_point,
                axis=axis,
                dtype=dtype,
                device=codes.device,
            )
    # By storage, since the codes of 4-bit and 2-bit types are packed and have another shape.
    return tensor.set_(codes.untyped_storage(), 0, shape, tensor.stride())


@contextlib.contextmanager
def _without_notices() -> Iterator[None]:
    """Torch tells each process that a feature is new or old. The sender has been told."""
    with _filters_lock, warnings.catch_warnings(action="ignore", category=UserWarning):
        yield
