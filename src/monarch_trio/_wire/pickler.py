"""The pickler under every message: cloudpickle, with our own ways for tensors and the like."""

import copyreg
import pickle
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import cloudpickle  # type: ignore[import-untyped]

from .buffers import Buffers, Reduction
from .reducers import REDUCERS, reduce_exception

_Reducer: TypeAlias = Callable[[Any, Any], Reduction | None]


class Unpicklable(Exception):
    """Pickling stopped at ``culprit``; ``__cause__`` says why."""

    def __init__(self, culprit: object) -> None:
        self.culprit = culprit


class _Chunks(list[Any]):
    """A file that copies nothing: pickle hands over large strings of bytes as they are."""

    write = list.append


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles one value into ``chunks`` and ``buffers``."""

    # Cloudpickle's table is a ChainMap, in which each miss takes a microsecond.
    dispatch_table = copyreg.dispatch_table

    def __init__(self) -> None:
        self.chunks = _Chunks()
        self.buffers = Buffers()
        self.globals_ref: dict[int, Any] = {}
        self._reducers: dict[type, _Reducer | None] = {}
        self._tensors: dict[Hashable, Any] = {}
        self._latest: object = None
        pickle.Pickler.__init__(self, self.chunks, 5, buffer_callback=self.buffers.keep_inline)

    def dump(self, value: object) -> None:
        try:
            pickle.Pickler.dump(self, value)
        except (Unpicklable, RecursionError, MemoryError):
            raise
        except Exception as error:
            raise Unpicklable(self._latest) from error

    def size(self) -> int:
        return sum(map(len, self.chunks)) + sum(buffer.size for buffer in self.buffers.large)

    def reducer_override(self, value: object) -> Any:
        self._latest = value
        try:
            reducer = self._reducers[type(value)]
        except KeyError:
            reducer = self._reducers[type(value)] = self._choose(type(value))
        return (reducer and reducer(self, value)) or NotImplemented

    def _choose(self, kind: type) -> _Reducer | None:
        if kind is types.FunctionType:
            return Pickler.reduce_definition
        if issubclass(kind, type):
            return type(self).reduce_class
        if kind in copyreg.dispatch_table and kind not in REDUCERS:
            return None
        # If a module has not been imported, no value can be of its class.
        if (torch := sys.modules.get("torch")) and issubclass(kind, getattr(torch, "Tensor", ())):
            return Pickler._reduce_tensor
        if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
            return Pickler._reduce_array
        if issubclass(kind, BaseException):
            return lambda _, error: reduce_exception(error)
        if reduce := REDUCERS.get(kind) or cloudpickle.Pickler.dispatch_table.maps[0].get(kind):
            return lambda _, value: reduce(value)
        return None

    def reduce_definition(self, definition: Any) -> Reduction | None:
        """Cloudpickle's way with a function or class. None means that it travels by name."""
        if str(definition.__module__).startswith(__package__):
            return None  # every tensor names a function of ours, so skip the search
        reduction = cloudpickle.Pickler.reducer_override(self, definition)
        return None if reduction is NotImplemented else tuple(reduction)

    def reduce_class(self, cls: type) -> Reduction | None:
        return self.reduce_definition(cls)

    def _reduce_tensor(self, tensor: Any) -> Reduction | None:
        from . import tensors

        return tensors.reduce_tensor(tensor, self._tensors)

    def _reduce_array(self, array: Any) -> Reduction:
        from . import arrays

        return arrays.reduce_array(array)

    def inline(self) -> bytes:
        """All that was pickled, as one self-contained pickle."""
        stream = b"".join(self.chunks)
        if not self.buffers.large:
            return stream
        copies = [bytearray(buffer.read()) for buffer in self.buffers.large]
        return pickle.dumps(_Bundle(stream, copies), 5)


class _Bundle:
    """Loads as the pickle that it holds, with that pickle's buffers."""

    def __init__(self, stream: bytes, buffers: list[bytearray]) -> None:
        self._contents = stream, buffers

    def __reduce__(self) -> Reduction:
        return _load_bundle, self._contents


def _load_bundle(stream: bytes, buffers: list[bytearray]) -> Any:
    return pickle.loads(stream, buffers=buffers)
