"""Values that the ranks have made, as the controller hears of them: without their tensors' data."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs
from torch import Tensor

from .._shape import ValueMesh
from ._desk import Ticket
from ._layout import Layout
from ._parcels import join, split
from ._shards import Shards
from ._tensor import issue

if TYPE_CHECKING:
    from ._mesh import DeviceMesh


@attrs.frozen
class Outline:
    snapshot: bytes
    layouts: list[Layout]

    @classmethod
    def of(cls, value: object, label: str) -> tuple[Outline, list[Tensor]]:
        snapshot, tensors = split(value, Tensor, label)
        layouts = [Layout.of_copy(tensor) for tensor in tensors]
        return cls(snapshot, layouts), [tensor.detach() for tensor in tensors]

    def collector(self, tensors: Sequence[Tensor]) -> Callable[..., list[Tensor]]:
        """What to leave on the desk for `adopt`."""

        def collect(shards: Shards, layouts: Sequence[Layout]) -> list[Tensor]:
            return list(map(shards.conform, tensors, layouts))

        return collect

    def adopt(self, mesh: DeviceMesh, what: str, ticket: Ticket) -> Any:
        """Return the value, with the tensors on the ranks' desks as distributed ones."""
        made = issue(mesh, what, "adopt", ticket, self.layouts, outputs=self.layouts)
        return join(self.snapshot, made)

    def _kinds(self) -> list[str]:
        return [f"Tensor({layout})" for layout in self.layouts]

    def sketch(self) -> object:
        return join(self.snapshot, self._kinds())

    def matches(self, other: Outline) -> bool:
        """The ranks can mend unequal strides, and equal values need not have equal pickles."""
        if self.snapshot == other.snapshot:
            return self._kinds() == other._kinds()
        try:
            return bool(self.sketch() == other.sketch())
        except ValueError:  # as arrays raise
            return False


def agree(what: str, outlines: ValueMesh[Outline]) -> Outline:
    (first_point, first), *others = outlines.items()
    for point, other in others:
        if other != first and not first.matches(other):
            abridger = reprlib.Repr()
            abridger.maxstring = abridger.maxother = 100
            raise ValueError(
                f"{what} may differ by rank only in the values of its tensors, but rank"
                f" {first_point} gave {abridger.repr(first.sketch())}"
                f" and rank {point} gave {abridger.repr(other.sketch())}"
            )
    return first
