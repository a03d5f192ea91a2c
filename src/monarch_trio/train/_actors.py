"""The two actors in each proc of a run: the trainer on its thread, and a monitor on the loop."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import attrs
import trio

from .. import Actor, context, current_rank, endpoint
from ._folder import Checkpoints
from ._messages import Order, Summary
from ._metrics import Row
from ._pace import Pace, Whereabouts
from ._trainer import Trainer

if TYPE_CHECKING:
    from ._rank import Rank

_ECHO_SECONDS = 0.2


class _Shared:
    """What the two share. A proc has one process group, and so one run at a time."""

    pace: Pace
    rank: Rank | None
    error: Exception | None


@attrs.frozen
class Report:
    rows: list[Row]
    seconds_in_step: float


class Monitor(Actor):
    """Answers for a rank whose trainer is busy."""

    def __init__(self) -> None:
        _Shared.pace, _Shared.rank, _Shared.error = Pace(), None, None

    @endpoint
    async def report(self, entered: int) -> tuple[int, Report]:
        pace = _Shared.pace
        return current_rank().rank, Report(pace.rows(entered), pace.seconds_in_step())

    @endpoint
    async def whereabouts(self) -> tuple[int, Whereabouts]:
        return current_rank().rank, _Shared.pace.whereabouts()

    @endpoint
    async def halt(self, order: int) -> int:
        return _Shared.pace.halt(order)

    @endpoint
    async def saves_begun(self) -> int:
        return 0 if _Shared.rank is None else _Shared.rank.saves_begun

    @endpoint
    async def finish_write(self) -> None:
        if _Shared.rank is not None and _Shared.rank.store is not None:
            await trio.to_thread.run_sync(_Shared.rank.store.wait, abandon_on_cancel=True)


@contextlib.contextmanager
def _stopping_at_errors() -> Iterator[Rank]:
    """After an error the state is half changed. The call that met it may have had no listener."""
    if _Shared.error is not None:
        raise _Shared.error
    assert _Shared.rank is not None
    try:
        yield _Shared.rank
    except Exception as error:
        _Shared.error = error
        # If a peer's death is the cause, the attempt ends meanwhile, which cancels this unheard.
        context().run(trio.sleep, _ECHO_SECONDS)
        raise


class Harness(Trainer):
    """Goes in front of the user's class, whose constructor it puts off until `run_build`."""

    def __init__(self) -> None:
        from ._rank import Rank

        _Shared.rank = Rank(self, _Shared.pace)

    @endpoint
    def run_build(
        self, arguments: tuple[Any, ...], seed: int, checkpoints: Checkpoints | None
    ) -> list[str]:
        with _stopping_at_errors() as rank:
            return rank.build(functools.partial(super().__init__, *arguments), seed, checkpoints)

    @endpoint
    def run_restore(self) -> Summary:
        with _stopping_at_errors() as rank:
            return rank.restore()

    @endpoint
    def run_steps(self, *order: Any) -> list[Row]:
        """Takes the bare fields of an `Order`, which travel fastest. This runs at every yield."""
        with _stopping_at_errors() as rank:
            return rank.advance(Order(*order))

    @endpoint
    def run_set_aside(self) -> None:
        with _stopping_at_errors() as rank:
            rank.set_aside()

    @endpoint
    def run_result(self) -> Any:
        with _stopping_at_errors() as rank:
            return rank.last_result

    @endpoint
    def run_save(self, seen: bool) -> None:
        with _stopping_at_errors() as rank:
            rank.save(seen)

    def __cleanup__(self, exc: BaseException | None) -> None:
        rank, _Shared.rank, _Shared.error = _Shared.rank, None, None
        assert rank is not None
        try:
            if rank.built and (cleanup := getattr(super(), "__cleanup__", None)):
                cleanup(exc)
        finally:
            rank.close()
