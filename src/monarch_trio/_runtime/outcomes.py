"""Between answers on the wire and what callers see."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import attrs
import trio

from .._errors import ActorError, DeadlockError, MeshFailure, describe_ranks, logger
from .._shape import Extent, Point
from .._wire.messages import Deadlocked, Invoke, Raised, Refused, Reply
from .._wire.reports import ErrorReport, report_error
from .requests import Answered, Request

if TYPE_CHECKING:
    from .node import Node

_DEATHS = ("exited", "lost")


def report_user_error(error: BaseException) -> ErrorReport:
    """Report an exception without the frames of ours that led to the user's code."""
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_globals.get("__package__") == __package__:
        traceback = traceback.tb_next
    return report_error(error.with_traceback(traceback))


def is_death(error: BaseException | None) -> bool:
    """A death explains other ranks' errors, such as broken connections, and so leads a report."""
    return isinstance(error, MeshFailure) and error._cause.kind in _DEATHS


@attrs.frozen
class Subject:
    """What a request asked, and of whom: the words for its errors."""

    what: str
    kind: str
    mesh_name: str
    extent: Extent
    ranks: Mapping[str, int]

    def error(self, answered: Answered) -> Exception | None:
        address, answer, _ = answered
        point = Point(self.ranks[address], self.extent)
        if isinstance(answer, Raised):
            return ActorError(self.what, point, answer.error)
        if isinstance(answer, Refused):
            return MeshFailure(self.kind, self.mesh_name, [point], answer.cause)
        return DeadlockError(answer.chain) if isinstance(answer, Deadlocked) else None

    def log_late(self, answered: Answered) -> None:
        if isinstance(error := self.error(answered), ActorError):
            logger.error(
                "after its caller had left, %s (%s)", error.headline, error._report.location
            )

    def values(self, node: Node, request: Request) -> list[Any]:
        """The decoded replies, in rank order."""
        values: list[Any] = [None] * len(self.ranks)
        while request.answers:
            address, reply, bulk = request.answers.popleft()
            assert isinstance(reply, Reply)
            values[self.ranks[address]] = node.decode(reply.payload, bulk)
        return values

    async def first_cause(self, node: Node, request: Request) -> Exception:
        """The error to raise for a request in trouble. Other ranks' errors become its notes."""
        with trio.move_on_after(node.settings.first_cause):
            while request.waiting and not isinstance(request.answers[-1][1], Refused):
                await request.wait()
        errors = [error for error in map(self.error, request.answers) if error is not None]
        request.answers.clear()
        first = next(filter(is_death, errors), errors[0])
        others: dict[str, list[Point]] = {}
        for error in errors:
            if error is not first and isinstance(error, ActorError):
                others.setdefault(error._summary, []).append(error.point)
        for summary, points in others.items():
            first.add_note(f"Also on {describe_ranks(points)}: {summary}")
        return first

    async def settle(self, node: Node, request: Request) -> None:
        """Wait until all have replied, or raise the first cause of their trouble."""
        try:
            if request.waiting and not request.trouble:
                await request.wait()
            if request.trouble:
                raise await self.first_cause(node, request)
        except BaseException:
            request.leave(self.log_late)
            raise


async def invoke(
    node: Node, subject: Subject, function: Callable[..., Any], *args: object
) -> list[Any]:
    """Run a function on each node of the subject, outside any actor, and list the results.

    It runs on the node's loop, so it is served while a threaded actor is busy. If the caller is
    cancelled, it still runs to its end.
    """
    await trio.lowlevel.checkpoint_if_cancelled()
    node.check_usable()
    payload, blob = node.codec.encode_code((function, args), subject.what)
    request = node.ask(subject.ranks, functools.partial(Invoke, payload=payload), blob)
    del blob
    await subject.settle(node, request)
    return subject.values(node, request)
