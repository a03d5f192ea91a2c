"""Payloads: the bytes that stand for a call's arguments, a result or a piece of code.

A payload is a *body*, and a *blob* of shared memory if it is large. Without a blob the body is a
pickle. With one, the blob holds the pickle's large buffers, each aligned, and the body is::

    _WITH_BLOB, the number of buffers, where the index starts in the blob, its length

followed by the *index* itself if it is small. The index is the size of each buffer, and then the
pickle.
"""

import pickle
import struct
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any, Generic, TypeVar

from .blame import explain
from .buffers import LARGE
from .definitions import CodePickler, MessagePickler
from .pickler import Pickler, Unpicklable
from .signature import SCALARS, Form, Signature
from .tables import Tables, tabulate

B = TypeVar("B")

_WITH_BLOB = 0  # no pickle starts with this byte
_HEADER = struct.Struct("<BQQQ")
_ALIGNMENT = 64  # what torch's allocator gives, and vectorised kernels like
_SHORT_TEXT = 4096


class Resident(TypeError):
    """A call holds a value that is in the receivers' procs already, such as a distributed tensor.

    Its ``_escort_(target, label, args, kwargs)`` returns what to send in place of the arguments.
    """

    def __init__(self, label: str, value: Any) -> None:
        super().__init__(f"{label}() cannot take a {type(value).__name__}: pass it to an endpoint")
        self.value = value


class Codec(Generic[B]):
    """Checks and encodes values. It keeps no state, so any thread may use it at any time.

    ``allocate(size, parts)`` copies each view to its offset in a new blob of ``size`` bytes.
    ``limit`` is the size of the largest payload.
    """

    def __init__(
        self, allocate: Callable[[int, Sequence[tuple[int, memoryview]]], B], limit: int
    ) -> None:
        self._allocate = allocate
        self._limit = limit
        self._largest_body = min(limit, LARGE)

    def encode_call(
        self, signature: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[bytes, B | None]:
        """Check and encode a call. It decodes to ``(args, kwargs)``."""
        tables: Tables = {}
        signature.check(args, kwargs, tables)
        values = (*args, *kwargs.values()) if kwargs else args
        if _are_small_scalars(values):
            body = pickle.dumps((args, kwargs), 5)
            if len(body) <= self._largest_body:
                return body, None
        for value in values:
            tabulate(value, tables, typed=False)
        pickler = MessagePickler()
        try:
            pickler.dump((args, kwargs), tables)
        except (Unpicklable, RecursionError) as failure:
            if isinstance(failure, Unpicklable) and hasattr(type(failure.culprit), "_escort_"):
                raise Resident(signature.label, failure.culprit) from None
            for form, name, value in signature.bind(args, kwargs):
                _dump(MessagePickler(), value, form, name)  # raises if this one is to blame
            whole = Form(Any, f"{signature.label}()")
            raise explain(whole, "", None, failure) from failure.__cause__
        return self._pack(pickler, f"{signature.label}()")

    def encode_value(self, form: Form, value: object) -> tuple[bytes, B | None]:
        """Check and encode one value."""
        tables: Tables = {}
        form.check(value, "", tables)
        if _are_small_scalars((value,)):
            body = pickle.dumps(value, 5)
            if len(body) <= self._largest_body:
                return body, None
        tabulate(value, tables, typed=False)
        return self._pack(_dump(MessagePickler(), value, form, "", tables), form.label)

    def encode_code(self, value: object, label: str) -> tuple[bytes, B | None]:
        """Encode a value unchecked, with its by-value classes and their globals as they are now."""
        return self._pack(_dump(CodePickler(), value, Form(Any, label)), label)

    def _pack(self, pickler: Pickler, label: str) -> tuple[bytes, B | None]:
        size = pickler.size()
        if size > self._limit:
            raise ValueError(
                f"{label}: a message of {size:,} bytes is over the limit of {self._limit:,} bytes;"
                " send it in parts"
            )
        buffers = pickler.buffers.large
        if size <= LARGE and not buffers:
            return b"".join(pickler.chunks), None
        sizes = [buffer.size for buffer in buffers]
        *offsets, end = _offsets(sizes)
        parts = [(offset, buffer.read()) for offset, buffer in zip(offsets, buffers, strict=True)]
        index = [struct.pack(f"<{len(sizes)}Q", *sizes), *pickler.chunks]
        length = sum(map(len, index))
        body = _HEADER.pack(_WITH_BLOB, len(sizes), end, length)
        if len(body) + length < LARGE:
            return b"".join([body, *index]), self._allocate(end, parts)
        starts = accumulate(map(len, index), initial=end)
        parts += [
            (at, memoryview(chunk)) for at, chunk in zip(starts, index, strict=False) if chunk
        ]
        return body, self._allocate(end + length, parts)


def decode(body: bytes, bulk: memoryview | None) -> Any:
    """Rebuild a value. Its large tensors and arrays point into ``bulk``, and keep it alive."""
    if bulk is None:
        return pickle.loads(body)
    _, count, start, length = _HEADER.unpack_from(body)
    index = memoryview(body)[_HEADER.size :] or bulk[start : start + length]
    sizes = struct.unpack_from(f"<{count}Q", index)
    buffers = [bulk[at : at + size] for at, size in zip(_offsets(sizes), sizes, strict=False)]
    return pickle.loads(index[8 * count :], buffers=buffers)


def dumps_inline(value: object) -> bytes:
    """Encode a value unchecked, as a body that needs no blob whatever its size."""
    return _dump(MessagePickler(), value, Form(Any, "the value")).inline()


def _are_small_scalars(values: Iterable[Any]) -> bool:
    for value in values:
        kind = type(value)
        if kind not in SCALARS or ((kind is str or kind is bytes) and len(value) > _SHORT_TEXT):
            return False
    return True


def _offsets(sizes: Iterable[int]) -> list[int]:
    """Where each buffer starts in a blob, and lastly where they end."""
    return list(accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0))


def _dump(
    pickler: Pickler, value: object, form: Form, name: str = "", tables: Tables | None = None
) -> Pickler:
    try:
        pickler.dump(value, tables)
    except (Unpicklable, RecursionError) as failure:
        raise explain(form, name, value, failure) from failure.__cause__
    return pickler
