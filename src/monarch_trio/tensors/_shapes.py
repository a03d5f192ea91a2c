"""Work out what an op returns from the layouts of its arguments, and remember the answer."""

from __future__ import annotations

import contextlib
import functools
import logging
import pickle
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor
from torch._library import custom_ops
from torch._ops import OpOverload
from torch._subclasses import fake_tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from ._kernels import Kernel, leaves
from ._layout import CPU, Layout

NEEDS_DATA = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)

# A view may reach any part of its base, of which we know nothing. The ranks check the bounds.
_ANY_SIZE = 1 << 56
_NUMBER_TYPES = frozenset({"Tensor", "number", "Optional[number]", "List[number]"})
_SIZED_BY_NUMBERS = ("aten::arange", "aten::range")
# Told no, a transformer in eval mode keeps its padding instead of making a nested tensor.
_IS_NESTABLE = torch.ops.aten._nested_tensor_from_mask_left_aligned.default


@attrs.frozen
class Argument:
    """Stands in a result for the tensor argument that has this index."""

    index: int


@attrs.frozen(eq=False)
class Plan:
    """What one op does to arguments of certain layouts. Indices count its tensor arguments."""

    kernel: bytes
    """A pickled `Kernel`. As bytes, it costs a batch next to nothing, and a rank one look-up."""

    result: Any
    """The result, with a `Layout` for each new tensor and an `Argument` for each old one."""

    outputs: Sequence[Layout]
    written: Sequence[int]
    reshaped: Sequence[tuple[int, Layout]]
    is_view: bool

    is_arithmetic: bool
    """Whether it is a fixed function from single numbers to single numbers."""


class Traits:
    """What is true of an op whatever its arguments."""

    def __init__(self, op: OpOverload) -> None:
        schema = op._schema
        self.name = str(op)
        self.is_seeded = torch.Tag.nondeterministic_seeded in op.tags
        self.makes_tensors = any("Tensor" in str(result.type) for result in schema.returns)
        self.names = [argument.name for argument in schema.arguments]
        self.written = {a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write}
        ignores = op.namespace == "aten" and schema.name not in _SIZED_BY_NUMBERS
        # The arguments in which a number's type matters to the result's layout, and not its value.
        # An optimizer's step size is new at every step, and would otherwise never be in the cache.
        self.by_type = {a.name: ignores and str(a.type) in _NUMBER_TYPES for a in schema.arguments}

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.names, args, strict=False)) | kwargs


traits_of = functools.cache(Traits)


def _drop(record: logging.LogRecord) -> bool:
    return False


@contextlib.contextmanager
def faking(layouts: Sequence[Layout]) -> Iterator[list[Tensor]]:
    """Yield tensors that have these layouts and no data, in a mode that makes more of the kind."""
    mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
    mode.cache_enabled = False  # its cache has no bound
    fake_tensor.log.addFilter(_drop)  # it would log each error before raising it
    try:
        with _disable_current_modes(), torch.inference_mode(False):
            fakes = [_fake(mode, layout) for layout in layouts]
            with mode:
                yield fakes
    finally:
        fake_tensor.log.removeFilter(_drop)


def _fake(mode: fake_tensor.FakeTensorMode, layout: Layout) -> Tensor:
    base = torch.empty(_ANY_SIZE, dtype=layout.dtype, device="meta")
    meta = base.as_strided(layout.shape, layout.strides, layout.offset).data
    layout.mark(meta)
    return fake_tensor.FakeTensor(mode, meta, layout.device)


def make_plan(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Plan | None:
    """Run `op` without data. None means that it cannot be done; an invalid call raises."""
    flat, spec = pytree.tree_flatten((args, kwargs))
    layouts = [Layout.of(leaf) for leaf in flat if isinstance(leaf, Tensor)]
    with faking(layouts) as fakes:
        supply = iter(fakes)
        flat = [next(supply) if isinstance(leaf, Tensor) else leaf for leaf in flat]
        args, kwargs = pytree.tree_unflatten(flat, spec)
        try:
            result = False if op is _IS_NESTABLE else op(*args, **kwargs)
        except NEEDS_DATA:
            return None
    traits = traits_of(op)
    named = traits.bind(args, kwargs)
    indices = {id(fake): index for index, fake in enumerate(fakes)}
    # Batch norm's schemas do not own up to what it writes.
    unlisted = {"running_mean", "running_var"} if named.get("training") else set()
    targets = leaves([named.get(name) for name in traits.written | unlisted])
    written = sorted(indices[id(target)] for target in targets if id(target) in indices)
    after = {index: Layout.of(fakes[index]) for index in written}
    rebinds = torch.Tag.inplace_view in op.tags
    template = _template(result, indices)
    outputs = {at: leaf for at, leaf in enumerate(leaves(template)) if type(leaf) is Layout}
    kernel = Kernel(traits.name, _home(op), outputs, op.is_view, torch.get_default_dtype())
    involved = [*layouts, *outputs.values(), *after.values()]
    return Plan(
        kernel=pickle.dumps(kernel),
        result=template,
        outputs=list(outputs.values()),
        written=written,
        reshaped=[(at, now) for at, now in after.items() if rebinds or now != layouts[at]],
        is_view=op.is_view or rebinds,
        is_arithmetic=(
            op.namespace == "aten"
            and not (traits.is_seeded or rebinds or "empty" in traits.name)
            and all(not layout.shape and layout.device == CPU for layout in involved)
        ),
    )


def _home(op: OpOverload) -> str | None:
    """The module in which ``torch.library.custom_op`` defined an op, if a rank can import it."""
    definition = custom_ops.OPDEFS.get(op._schema.name)
    module: str | None = definition and definition._init_fn.__module__
    return None if module == "__main__" else module


def _template(result: Any, indices: dict[int, int]) -> Any:
    if isinstance(result, Tensor):
        return Argument(indices[id(result)]) if id(result) in indices else Layout.of(result)
    if isinstance(result, list | tuple):
        items = [_template(item, indices) for item in result]
        return items if isinstance(result, list) else tuple(items)
    return result
