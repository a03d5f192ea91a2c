"""Failures as data: where an instruction came from, and how it went wrong on a rank."""

import linecache
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import TypeAlias

import attrs
import torch

from .._errors import ActorError
from .._shape import Point
from .._wire.reports import ErrorReport

Origin: TypeAlias = tuple[int, str, str, int]
"""An instruction's serial number, its name, and the file and line that issued it."""

_FAULTS_PER_LINE = 100  # only one is raised, and a loop may fail at every step
_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)


def trace_origin(serial: int, what: str) -> Origin:
    """Blame the innermost caller that is neither torch nor we."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        filename = frame.f_code.co_filename
        if not filename.startswith(_LIBRARIES):
            return serial, what, filename, frame.f_lineno
        frame = frame.f_back
    return serial, what, "<autograd>", 0  # whose threads have no frames of the user's


@attrs.frozen
class Fault:
    """It stands in for every shard that the failed instruction should have made."""

    origin: Origin
    point: Point
    report: ErrorReport

    @property
    def serial(self) -> int:
        return self.origin[0]

    def as_error(self) -> ActorError:
        _, what, filename, line = self.origin
        source = linecache.getline(filename, line).strip()
        quoted = f" (`{source}`)" if source else ""
        return ActorError(f"{what}, issued at {filename}:{line}{quoted},", self.point, self.report)


class Untold:
    """A rank's faults that the user has not heard of."""

    def __init__(self) -> None:
        self._lines: dict[object, dict[int, Fault]] = {}

    def add(self, fault: Fault) -> None:
        faults = self._lines.setdefault(fault.origin[1:], {})
        if len(faults) < _FAULTS_PER_LINE:
            faults.setdefault(fault.serial, fault)

    def discard(self, serial: int) -> None:
        for faults in self._lines.values():
            faults.pop(serial, None)

    def __iter__(self) -> Iterator[Fault]:
        for faults in self._lines.values():
            yield from faults.values()


class Poisoned(Exception):
    """An instruction cannot run, because of an earlier fault."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault
