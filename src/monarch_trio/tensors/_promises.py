"""What the controller expects of the user's code, which it has not waited for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
from torch import Tensor
from torch.utils import _pytree as pytree

from ._layout import Layout
from ._shards import Shards


def _outline(result: object) -> tuple[dict[str, Tensor], list[Any], pytree.TreeSpec]:
    """The tensors of a result by their paths, its leaves and its structure."""
    pairs, structure = pytree.tree_flatten_with_path(result)
    tensors = {}
    for path, leaf in pairs:
        place = "result" + pytree.keystr(path)
        if isinstance(leaf, Tensor):
            tensors[place] = leaf
        elif leaf is not None:
            raise TypeError(
                f"{place} is of type {type(leaf).__name__}, but only tensors can stay on the ranks:"
                " return a tensor, or get the value with `await ....call()`"
            )
    return tensors, [leaf for _, leaf in pairs], structure


@attrs.frozen
class Promise:
    layouts: dict[str, Layout]
    """The tensors of the result, by their paths in it."""

    @classmethod
    def of(cls, example: object) -> Promise:
        tensors, _, _ = _outline(example)
        return cls({place: Layout.of_copy(tensor) for place, tensor in tensors.items()})

    def keep(self, result: object, shards: Shards) -> list[Tensor]:
        """On a rank: check the real result, and return its tensors in the promised order."""
        tensors, _, _ = _outline(result)
        if tensors.keys() != self.layouts.keys():
            raise ValueError(
                f"the tensors returned are {list(tensors)}, but the controller worked out"
                f" {list(self.layouts)}: correct the propagate function"
            )
        return [shards.conform(tensors[place], layout) for place, layout in self.layouts.items()]


def fill(example: object, tensors: Sequence[Tensor]) -> Any:
    """Return `example` with these tensors in place of its own."""
    _, leaves, structure = _outline(example)
    supply = iter(tensors)
    return structure.unflatten([None if leaf is None else next(supply) for leaf in leaves])
