"""All that the controller knows of a shard: everything but its values."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

CPU = torch.device("cpu")


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device
    conjugate: bool = False
    negative: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise TypeError("a distributed tensor cannot be sparse, nested or quantized")
        device = tensor.device
        return cls(
            tuple(tensor.shape),
            tensor.stride(),
            int(tensor.storage_offset()),
            tensor.dtype,
            # Each rank has one accelerator, and to the controller that is always the first.
            device if device.index is None else torch.device(device.type, 0),
            tensor.is_conj(),
            tensor.is_neg(),
        )

    @classmethod
    def of_copy(cls, tensor: Tensor) -> Layout:
        """The layout that `Tensor.clone` gives, which has no gaps and no overlaps."""
        given = cls.of(tensor)
        dense = torch.empty_like(torch.empty_strided(given.shape, given.strides, device="meta"))
        return cls(given.shape, dense.stride(), 0, given.dtype, given.device)

    def contiguous(self, shape: tuple[int, ...]) -> Layout:
        """The layout of a new tensor of this kind that has that shape."""
        strides = torch.empty(shape, device="meta").stride()
        return Layout(shape, strides, 0, self.dtype, self.device)

    def mark(self, tensor: Tensor) -> None:
        """Set the bits by which a view defers a conjugation or a negation."""
        torch._C._set_conj(tensor, self.conjugate)
        torch._C._set_neg(tensor, self.negative)

    def allocate(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def __str__(self) -> str:
        return f"shape={self.shape}, dtype={self.dtype}, device='{self.device.type}'"
