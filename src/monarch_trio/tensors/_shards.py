"""The shards that one rank holds, and the faults that stand in for some of them."""

import weakref
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ._faults import Fault, Poisoned
from ._layout import Layout


class Shards:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._entries: dict[int, Tensor | Fault] = {}
        # A write that fails spoils memory, and so every view of it, even those made earlier.
        self._spoilt: weakref.WeakKeyDictionary[object, Fault] = weakref.WeakKeyDictionary()

    def __getitem__(self, shard_id: int) -> Tensor:
        entry = self._entries[shard_id]
        if isinstance(entry, Fault):
            raise Poisoned(entry)
        if self._spoilt and (fault := self._spoilt.get(entry.untyped_storage())):
            raise Poisoned(fault)
        return entry

    def store(self, ids: Sequence[int], tensors: Sequence[Tensor]) -> None:
        self._entries.update(zip(ids, tensors, strict=True))

    def free(self, shard_id: int) -> None:
        self._entries.pop(shard_id, None)

    def poison(self, fault: Fault, unmade: Iterable[int], unwritten: Iterable[int]) -> None:
        self._entries.update(dict.fromkeys(unmade, fault))
        for shard_id in unwritten:
            if isinstance(entry := self._entries[shard_id], Tensor):
                self._spoilt.setdefault(entry.untyped_storage(), fault)

    def place(self, device: torch.device) -> torch.device:
        """What the controller means by a device, on this rank."""
        return self._device if device.type == self._device.type else device

    def allocate(self, layout: Layout) -> Tensor:
        return layout.allocate(self.place(layout.device))

    def conform(self, tensor: Tensor, layout: Layout) -> Tensor:
        """Give a tensor from the user's code the layout that the controller believes it has."""
        actual = Layout.of(tensor)
        if (actual.shape, actual.dtype) != (layout.shape, layout.dtype):
            raise ValueError(
                f"the result has {actual}, but the controller worked out {layout}:"
                " correct the propagate function"
            )
        is_placed = tensor.device == self.place(layout.device)
        if actual == layout and is_placed and not tensor.is_inference():
            return tensor.detach()
        return self.allocate(layout).copy_(tensor.detach())
