"""What the controller and the ranks tell each other. The controller need not import torch."""

from typing import NamedTuple

import attrs

from ._metrics import Row

Call = tuple[int, str, bytes]
"""A recorded call: the step after which it was made, the method, and its pickled arguments."""


class Order(NamedTuple):
    """Go as far as a step. Giving an order twice does no harm."""

    serial: int
    target: int
    entered: int
    """The last step whose metrics the controller has."""
    first_call: int
    calls: list[Call]
    """The run's recorded calls, from that index on."""


@attrs.frozen
class Summary:
    """What a checkpoint says of the run as a whole."""

    step: int
    ranks: int
    seed: int
    seen: bool
    """Whether the loop's body is done with this step."""
    calls: list[Call]
    rows: list[list[Row]]
    """For each rank, the metrics that the controller may not have had yet."""
