"""One torch op, as a rank runs it."""

import contextlib
import functools
import importlib
import operator
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from ._layout import Layout

CACHE_SIZE = 4096
"""How many ops, each with its arguments' layouts, the controller and the ranks remember."""


def leaves(value: Any) -> list[Any]:
    """Flatten the lists and tuples in which ops take and return their tensors."""
    if isinstance(value, list | tuple) and type(value) is not Layout:
        return [leaf for item in value for leaf in leaves(item)]
    return [value]


@contextlib.contextmanager
def defaulting_to(dtype: torch.dtype) -> Iterator[None]:
    usual = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(usual)


@attrs.frozen(slots=False)
class Kernel:
    name: str
    module: str | None
    """The module that registers the op, if torch does not."""

    outputs: dict[int, Layout]
    """The new tensors, by their positions among the result's leaves."""

    is_view: bool
    default_dtype: torch.dtype

    @functools.cached_property
    def _op(self) -> Callable[..., Any]:
        if self.module is not None:
            importlib.import_module(self.module)
        try:
            op: Callable[..., Any] = operator.attrgetter(self.name)(torch.ops)._op
        except AttributeError:
            raise LookupError(
                f"the op {self.name} is not registered on this rank: define it in a module,"
                " and name that in spawn_procs(preload=[...])"
            ) from None
        return op

    def run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        if torch.get_default_dtype() is self.default_dtype:
            result = self._op(*args, **kwargs)
        else:
            with defaulting_to(self.default_dtype):
                result = self._op(*args, **kwargs)
        flat = (result,) if type(result) is Tensor else leaves(result)
        if self.is_view:
            return [flat[at] for at in self.outputs]
        return [_with_strides(flat[at], layout) for at, layout in self.outputs.items()]


def _with_strides(tensor: Tensor | None, layout: Layout) -> Tensor:
    """Bear out the controller, which decides by the predicted strides what can be viewed."""
    if tensor is None:  # a gradient that nobody asked for
        return layout.allocate(torch.device(layout.device.type)).zero_()
    if tensor.stride() == layout.strides or tensor.shape != layout.shape:
        return tensor
    return layout.allocate(tensor.device).copy_(tensor)


load_kernel: Callable[[bytes], Kernel] = functools.lru_cache(CACHE_SIZE)(pickle.loads)
