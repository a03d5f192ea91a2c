"""Take the tensors out of any value, and put others in their places."""

import contextvars
import pickle
from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor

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
