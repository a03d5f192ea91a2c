"""A trainer's plain attributes, such as counters, and which of them have changed.

Only those that have changed since the constructor are saved. That leaves out the data set, and
lets a rerun bring new settings.
"""

import copy
import dataclasses
import enum
import io
import pickle
import types
import zlib
from collections import deque
from typing import Any

import attrs
import numpy as np
import torch
from torch.distributed.tensor import DTensor

LARGEST_READ = 256 << 20
"""A larger array is not read to learn whether it has changed."""


def checksum(tensor: torch.Tensor) -> int:
    """The CRC-32 of the bytes of a tensor's elements."""
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
    return zlib.crc32(flat.view(torch.uint8).numpy().data) if flat.numel() else 0


def is_stateful(value: object) -> bool:
    kind = type(value)
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")


class _NotPlain(Exception):
    pass


class _Fingerprinter(pickle.Pickler):
    """Pickles a summary of a value. The C pickler gets through a long list faster than we could."""

    def __init__(self, value: object) -> None:
        self.unread: list[object] = []
        summary = io.BytesIO()
        super().__init__(summary)
        self.dump(value)
        self.fingerprint = zlib.crc32(summary.getbuffer())

    def reducer_override(self, value: Any) -> Any:
        return NotImplemented if value is tuple else (tuple, (self._summary(value),))

    def _summary(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, torch.Tensor):
            return self._tensor_summary(value)
        if isinstance(value, np.ndarray):
            if value.nbytes > LARGEST_READ or not value.flags.writeable:
                self.unread.append(value)
                return (id(value),)
            return value.shape, zlib.crc32(value.tobytes())
        if isinstance(value, np.generic | enum.Enum | complex | range):
            return (repr(value),)
        if is_stateful(value):
            raise _NotPlain
        if isinstance(value, dict):
            return tuple(value.items())
        if isinstance(value, list | tuple | deque):
            return tuple(value)
        if isinstance(value, types.SimpleNamespace):
            return (vars(value),)
        if dataclasses.is_dataclass(type(value)):
            return tuple(getattr(value, field.name, None) for field in dataclasses.fields(value))
        if attrs.has(type(value)):
            return attrs.astuple(value, recurse=False)
        raise _NotPlain

    def _tensor_summary(self, tensor: torch.Tensor) -> tuple[Any, ...]:
        if tensor.requires_grad and tensor.is_leaf:
            raise _NotPlain  # a parameter: others refer to it, so it must not be replaced
        local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
        if (
            local.requires_grad
            or local.is_meta
            or local.layout != torch.strided
            or local.untyped_storage().nbytes() > LARGEST_READ
        ):
            self.unread.append(tensor)
            return id(tensor), 0 if tensor.is_inference() else tensor._version
        # The storage, because overlapping windows on a text are many times its size.
        storage = torch.empty(0, dtype=torch.uint8, device=local.device)
        storage.set_(local.untyped_storage())
        return tuple(local.shape), local.stride(), local.storage_offset(), checksum(storage)


def _fingerprint(value: object) -> _Fingerprinter | None:
    try:
        return _Fingerprinter(value)
    except (_NotPlain, RecursionError):
        return None


class Values:
    """Watches the attributes of an object from the moment that it is given them."""

    def __init__(self, attributes: dict[str, Any]) -> None:
        self._attributes = attributes
        self._names = set(attributes)
        self._first: dict[str, int] = {}
        # Holding these keeps their ids, which stand for them, from being used again.
        self._unread: dict[int, object] = {}
        for name, value in attributes.items():
            if summary := _fingerprint(value):
                self._first[name] = summary.fingerprint
                self._unread |= {id(array): array for array in summary.unread}

    def sort(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the plain attributes that have changed, and those that are not plain."""
        changed, others = {}, {}
        for name, value in self._attributes.items():
            summary = _fingerprint(value)
            if summary is None:
                others[name] = value
            elif summary.fingerprint != self._first.get(name):
                changed[name] = value
        return changed, others

    def not_plain_at_first(self) -> dict[str, Any]:
        return {name: self._attributes[name] for name in self._attributes.keys() - self._first}

    def copy(self) -> dict[str, Any]:
        """Copy the plain attributes, which must not have changed yet, for `revert`."""
        plain = {name: self._attributes[name] for name in self._first}
        return copy.deepcopy(plain, dict(self._unread))

    def revert(self, first: dict[str, Any]) -> None:
        for name in self.sort()[0]:
            if name in first:
                self._attributes[name] = first[name]
            elif name not in self._names:
                del self._attributes[name]
