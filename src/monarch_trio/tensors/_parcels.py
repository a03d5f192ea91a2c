"""Take the tensors out of any value, and put others in their places."""

import contextvars
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple, Self, TypeVar

from torch import Tensor
from torch.nn import Parameter

from .._wire.blame import explain
from .._wire.definitions import MessagePickler
from .._wire.pickler import Unpicklable
from .._wire.signature import Form

T = TypeVar("T", bound=Tensor)

_fillings: contextvars.ContextVar[Sequence[object]] = contextvars.ContextVar("fillings")


class _Splitter(MessagePickler):
    def __init__(self, kind: type[Tensor]) -> None:
        super().__init__()
        self._kind = kind
        self.taken: list[Any] = []

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, self._kind):
            return super().reducer_override(value)
        self.taken.append(value)
        return _filling, (len(self.taken) - 1,)


class Dress(NamedTuple):
    """What a tensor has beyond its values, and a copy of those values may need too."""

    is_parameter: bool
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(isinstance(tensor, Parameter), tensor.requires_grad)

    def put_on(self, tensor: Tensor) -> Tensor:
        if self.is_parameter:
            return Parameter(tensor, self.requires_grad)
        return tensor.requires_grad_() if self.requires_grad else tensor


def _filling(index: int) -> object:
    return _fillings.get()[index]


def split(value: object, kind: type[T], label: str) -> tuple[bytes, list[T]]:
    """Return a snapshot of `value` that has a hole for each tensor of that kind, and those."""
    splitter = _Splitter(kind)
    try:
        splitter.dump(value)
    except (Unpicklable, RecursionError) as failure:
        raise explain(Form(Any, label), "", value, failure) from failure.__cause__
    return splitter.inline(), splitter.taken


def join(snapshot: bytes, fillings: Sequence[object]) -> Any:
    token = _fillings.set(fillings)
    try:
        return pickle.loads(snapshot)
    finally:
        _fillings.reset(token)
