"""Single numbers that the controller can follow without asking the ranks.

An optimizer keeps its step count in a tensor, and reads it back at every step. So the controller
repeats the ops on tensors of no dimensions that come from nothing but Python numbers.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from ._kernels import leaves
from ._shapes import Plan
from ._tensor import DistributedTensor

# By storage, since a write that we cannot follow is a write to every alias.
_stale: weakref.WeakSet[object] = weakref.WeakSet()


def are_known(tensors: Iterable[DistributedTensor]) -> bool:
    for tensor in tensors:
        value = tensor._handle.value
        if value is None or value.untyped_storage() in _stale:
            return False
    return True


def forget(tensors: Iterable[DistributedTensor]) -> None:
    for tensor in tensors:
        if (value := tensor._handle.value) is not None:
            _stale.add(value.untyped_storage())


def evaluate(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op(*_values(args), **dict(zip(kwargs, _values(kwargs.values()), strict=True)))


def _values(args: Iterable[Any]) -> list[Any]:
    return [
        _values(arg) if type(arg) is list else arg._handle.value if isinstance(arg, Tensor) else arg  # type: ignore[attr-defined]
        for arg in args
    ]


def follow(
    op: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    plan: Plan,
    inputs: Sequence[DistributedTensor],
    result: Any,
) -> None:
    """Bring the known numbers up to date with an op that has been issued."""
    if plan.is_arithmetic and are_known(inputs):
        try:
            values = evaluate(op, args, kwargs)
        except Exception:  # the ranks fail too, and report it
            pass
        else:
            for tensor, value in zip(leaves(result), leaves(values), strict=True):
                if type(tensor) is DistributedTensor:
                    tensor._handle.value = value
            return
    forget(inputs if plan.is_view else [inputs[index] for index in plan.written])
