"""What is asked of an allocator."""

from collections.abc import Mapping

import attrs

from .._shape import Extent


def _labels(labels: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(labels, Mapping) or not all(
        isinstance(text, str) for pair in labels.items() for text in pair
    ):
        raise TypeError(f"match_labels must be a dict from str to str, not {labels!r}")
    return dict(labels)


@attrs.frozen
class AllocConstraints:
    """Which hosts will do."""

    match_labels: dict[str, str] = attrs.field(factory=dict, converter=_labels)
    """A daemon must have been given each of these with ``--label``."""


@attrs.frozen(init=False)
class AllocSpec:
    """So many procs, as in ``AllocSpec(AllocConstraints(), hosts=2, gpus=8)``."""

    constraints: AllocConstraints
    """Which hosts will do. The default is any."""

    extent: Extent
    """The dimensions, in the order in which they were given."""

    def __init__(self, constraints: AllocConstraints | None = None, **dims: int) -> None:
        if not isinstance(constraints, AllocConstraints | None):
            raise TypeError(f"expected AllocConstraints and then the sizes, got {constraints!r}")
        object.__setattr__(self, "constraints", constraints or AllocConstraints())
        object.__setattr__(self, "extent", Extent.of(dims))
