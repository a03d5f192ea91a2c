"""The errors that users catch. Each is data first, and rendered last."""

import functools
import logging
import textwrap
from collections.abc import Sequence
from typing import Any

import msgspec

from ._shape import Point
from ._wire.messages import Cause
from ._wire.reports import ErrorReport

logger = logging.getLogger("monarch_trio")

_RANKS_SHOWN = 4


def describe_ranks(points: Sequence[Point]) -> str:
    shown = "; ".join(map(str, points[:_RANKS_SHOWN]))
    more = f" and {len(points) - _RANKS_SHOWN} more" if len(points) > _RANKS_SHOWN else ""
    return f"rank{'s' * (len(points) > 1)} {shown}{more}"


def describe_error(report: ErrorReport) -> str:
    return f"{report.type_name}: {report.message}" if report.message else report.type_name


def _section(title: str, text: str) -> str:
    return f"\n\n{title}:\n{textwrap.indent(text.rstrip(), '    ')}"


class ActorError(Exception):
    """The user's code raised in an actor or a proc, which lives on.

    Attributes:
        point: The rank that raised, within the mesh that was addressed.
    """

    def __init__(self, what: str, point: Point, report: ErrorReport) -> None:
        super().__init__(what, point, report)
        self.point = point
        self._what = what
        self._report = report

    @functools.cached_property
    def exception(self) -> BaseException:
        """The exception, rebuilt here; a stand-in of the same name if its class cannot be."""
        return self._report.rebuild()

    @property
    def remote_traceback(self) -> str:
        """The traceback as the proc would have printed it, with its causes."""
        return self._report.traceback

    @property
    def headline(self) -> str:
        """What failed, where and with what, without the traceback."""
        return f"{self._what} failed on rank {self.point}: {self._summary}"

    @property
    def _summary(self) -> str:
        return describe_error(self._report)

    def __str__(self) -> str:
        return self.headline + _section("Remote traceback", self.remote_traceback)

    def __repr__(self) -> str:
        return f"ActorError({self.headline!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return ActorError, self.args


class MeshFailure(Exception):
    """An actor, a proc or a host died. All but the name and the points describe the first cause.

    Attributes:
        mesh_name: The mesh that lost ranks.
        points: The ranks that it lost.
        exit_code: The proc's exit status, if it exited.
        signal: The number of the signal that killed the proc, if one did.
        pid: The proc's process id.
        host: The name of the proc's machine.
        stderr: The last lines that the proc wrote to its standard error.
    """

    def __init__(self, kind: str, mesh_name: str, points: Sequence[Point], cause: Cause) -> None:
        super().__init__(kind, mesh_name, points, cause)
        self.mesh_name = mesh_name
        self.points = list(points)
        self.exit_code = cause.exit_code
        self.signal = cause.signal
        self.pid = cause.pid
        self.host = cause.host
        self.stderr = cause.stderr
        self._kind = kind
        self._cause = cause

    @functools.cached_property
    def exception(self) -> BaseException | None:
        """The exception that failed an actor, if one did."""
        return None if self._cause.error is None else self._cause.error.rebuild()

    @property
    def _story(self) -> tuple[str, ...]:
        cause = self._cause
        mesh, ranks = f"{self._kind} mesh {self.mesh_name!r}", describe_ranks(self.points)
        if cause.story:
            return (*cause.story, f"which failed {ranks} of {mesh}")
        place = "" if cause.pid is None else f" (pid {cause.pid} on {cause.host})"
        verb = "has no" if cause.kind == "stopped" else "lost"
        return (f"{mesh} {verb} {ranks}{place}: {cause.summary}",)

    def _absorb(self, other: "MeshFailure") -> None:
        """Take in a later failure of the same mesh."""
        if other._cause.summary == self._cause.summary and other.mesh_name == self.mesh_name:
            self.points = sorted({*self.points, *other.points}, key=lambda point: point.rank)
        elif len(getattr(self, "__notes__", ())) < _RANKS_SHOWN:
            self.add_note(f"Also: {other.headline}")

    def _climbed(self) -> Cause:
        """The cause of a failure that this one leads to."""
        return msgspec.structs.replace(self._cause, story=self._story)

    @property
    def headline(self) -> str:
        """The first cause and the meshes through which it climbed, without tracebacks."""
        return "\n  ".join(self._story)

    def __str__(self) -> str:
        text = self.headline
        if self._cause.error is not None:
            text += _section("Remote traceback", self._cause.error.traceback)
        if self.stderr:
            text += _section("Last lines of stderr", self.stderr)
        return text

    def __repr__(self) -> str:
        return f"MeshFailure({self.headline!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return MeshFailure, self.args


class DeadlockError(Exception):
    """A call came back to a busy actor that is waiting for that very call.

    Attributes:
        chain: The actors that wait for each other, beginning and ending with the same one.
    """

    def __init__(self, chain: Sequence[str]) -> None:
        super().__init__(chain)
        self.chain = list(chain)

    def __str__(self) -> str:
        return (
            f"this call could never be answered: {' -> '.join(self.chain)}. "
            "Cast instead, call from a background task, or make the waiting endpoint concurrent"
        )


for _error in (ActorError, MeshFailure, DeadlockError):
    _error.__module__ = "monarch_trio"
