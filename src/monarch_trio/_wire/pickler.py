"""The pickler under every message: cloudpickle, with our own ways for tensors and the like."""

import copyreg
import functools
import importlib
import operator
import pickle
import sys
import types
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias

import cloudpickle  # type: ignore[import-untyped]

from .buffers import Buffers, Reduction
from .containers import container_base, reduce_container
from .hints import with_readable_annotations
from .reducers import REDUCERS, reduce_exception
from .tables import Table, Tables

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

    def dump(self, value: object, tables: Tables | None = None) -> None:
        if tables:
            value = self._with_tables(value, sorted(tables.values(), key=lambda t: not t.is_flat))
        try:
            pickle.Pickler.dump(self, value)
        except (Unpicklable, RecursionError, MemoryError):
            raise
        except Exception as error:
            raise Unpicklable(self._latest) from error

    def _with_tables(self, value: object, tables: list[Table]) -> object:
        """Have each table fill its list first, wherever in the value that list may be.

        Pickle has no hook for lists. So the stream begins by putting empty ones in the receiver's
        memo, and our memo says that the real ones have been written there.
        """
        self.chunks.append((pickle.EMPTY_LIST + pickle.MEMOIZE + pickle.POP) * len(tables))
        self.memo = {id(table.values): (slot, table.values) for slot, table in enumerate(tables)}
        return _Call(operator.getitem, (*tables, value), -1)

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
        if base := container_base(kind):
            return lambda _, value: reduce_container(base, value)
        return None

    def reduce_definition(self, definition: Any) -> Reduction | None:
        """Cloudpickle's way with a function or class. None means that it travels by name."""
        if str(definition.__module__).startswith(__package__):
            return None  # every tensor names a function of ours, so skip the search
        try:
            reduction = cloudpickle.Pickler.reducer_override(self, definition)
        except NameError:  # from Python 3.14, reading an annotation evaluates it
            twin = with_readable_annotations(definition)
            reduction = cloudpickle.Pickler.reducer_override(self, twin)
        return None if reduction is NotImplemented else tuple(reduction)

    def reduce_class(self, cls: type) -> Reduction | None:
        return self.reduce_definition(cls)

    def _reduce_tensor(self, tensor: Any) -> Any:
        return _late_import("tensors").reduce_tensor(tensor, self._tensors)

    def _reduce_array(self, array: Any) -> Any:
        return _late_import("arrays").reduce_array(array)

    def inline(self) -> bytes:
        """All that was pickled, as one self-contained pickle."""
        stream = b"".join(self.chunks)
        if not self.buffers.large:
            return stream
        copies = [bytearray(buffer.read()) for buffer in self.buffers.large]
        return pickle.dumps(_Call(_load_with_buffers, stream, copies), 5)


@functools.cache  # an import statement takes a microsecond each time that it runs
def _late_import(name: str) -> Any:
    return importlib.import_module(f".{name}", __package__)


class _Call:
    """Loads as the result of a call."""

    def __init__(self, function: Callable[..., Any], *arguments: object) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> Reduction:
        return self._reduction


def _load_with_buffers(stream: bytes, buffers: list[bytearray]) -> Any:
    return pickle.loads(stream, buffers=buffers)
