"""The errors of a training run, and the check that all its counts share."""

import textwrap
from collections.abc import Sequence

from .._errors import describe_ranks
from .._shape import Point
from .._shape._extent import as_integer


class CheckpointError(Exception):
    """A checkpoint or its folder cannot be written or used. What was there is unharmed."""


class StepTimeout(Exception):
    """A step outlasted its deadline.

    Attributes:
        step: The number of the step.
        points: The ranks that the others wait for, or all that are in the step if none is behind.
        stack: Where the first of them is, unless it does not answer.
    """

    def __init__(self, step: int, deadline: float, points: Sequence[Point], why: str, stack: str):
        super().__init__(step, deadline, points, why, stack)
        self.step = step
        self.points = list(points)
        self.stack = stack
        self.headline = (
            f"step {step} outlasted its step_deadline of {deadline:g} s: "
            f"{describe_ranks(points)} {why}"
        )

    def __str__(self) -> str:
        if not self.stack:
            return self.headline
        stack = textwrap.indent(self.stack.rstrip(), "  ")
        return f"{self.headline}\n\nRank {self.points[0]} is at:\n{stack}"


for _error in (CheckpointError, StepTimeout):
    _error.__module__ = "monarch_trio.train"


def whole_number(name: str, value: object, least: int = 1) -> int:
    number = as_integer(value)
    if number is None:
        raise TypeError(f"{name} must be an int, got {value!r}")
    if number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    return number
