"""A rank's state as tensors for ``torch.distributed.checkpoint`` and a pickle of all the rest."""

import io
import pickle
from collections.abc import Iterator
from typing import Any, Self

import attrs
import cloudpickle  # type: ignore[import-untyped]
import torch
from torch.distributed.tensor import DTensor

from ._values import checksum

Digests = dict[str, tuple[str, tuple[int, ...], int]]


def _tensors_within(name: str, value: object) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        if value.layout == torch.strided and not value.is_quantized:
            yield name, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors_within(f"{name}.{key}", item)


def _named_tensors(state: dict[str, Any]) -> dict[str, torch.Tensor]:
    """Name tensors as other tools expect, ``model.head.weight`` for one, and mark the rest."""
    named: dict[str, torch.Tensor] = {}
    sections = {f"_{key}": section for key, section in state.items() if key != "parts"}
    for root, value in (*state["parts"].items(), *sections.items()):
        for name, tensor in _tensors_within(root, value):
            while name in named:  # the keys 1 and "1" read alike
                name += "'"
            named[name] = tensor
    return named


@attrs.frozen
class Snapshot:
    """A copy of a state, which the trainer's next step cannot change."""

    skeleton: bytes
    tensors: dict[str, torch.Tensor]

    @classmethod
    def take(cls, state: dict[str, Any]) -> Self:
        names = {id(tensor): name for name, tensor in _named_tensors(state).items()}
        copies: dict[str, torch.Tensor] = {}

        class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
            def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
                if (name := names.get(id(value))) is None:
                    return None
                if name not in copies:
                    copies[name] = value.detach().to("cpu", copy=True)
                return name, tuple(value.shape), value.dtype, value.device.type != "cpu"

        skeleton = io.BytesIO()
        Pickler(skeleton).dump(state)
        return cls(skeleton.getvalue(), copies)

    def digests(self) -> Digests:
        return {
            name: (str(tensor.dtype), tuple(tensor.shape), checksum(tensor))
            for name, tensor in self.tensors.items()
            if not isinstance(tensor, DTensor)
        }

    def storage_keys(self, rank: int, ours: Digests, first: Digests) -> dict[str, str]:
        """Choose the key of each tensor, given its digests here and on the first rank.

        Torch keeps one tensor for each key, from any rank, so those that differ must not share one.
        """
        keys = {}
        for name, tensor in self.tensors.items():
            if isinstance(tensor, DTensor):
                owner = int(tensor.device_mesh.mesh.min())
            else:
                owner = 0 if ours[name] == first.get(name) else rank
            keys[name] = f"{name}@{owner}" if owner else name
        return keys


def unpack(
    skeleton: bytes, layouts: dict[str, Any], device: torch.device
) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Rebuild a state around empty tensors, and return them too, by name, to be filled."""
    sharded = {name: t for name, t in _named_tensors(layouts).items() if isinstance(t, DTensor)}
    blanks: dict[str, torch.Tensor] = {}

    def blank(name: str, shape: tuple[int, ...], dtype: torch.dtype, on_device: bool) -> Any:
        # An optimizer's "state.3.exp_avg" takes after the parameter at "state.3".
        like = sharded.get(name, sharded.get(name.rpartition(".")[0]))
        if like is not None and shape and like.shape == shape:
            return torch.empty_like(like, dtype=dtype, requires_grad=False)
        return torch.empty(shape, dtype=dtype, device=device if on_device else "cpu")

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, description: Any) -> torch.Tensor:
            name = description[0]
            if name not in blanks:
                blanks[name] = blank(*description)
            return blanks[name]

    return Unpickler(io.BytesIO(skeleton)).load(), blanks
