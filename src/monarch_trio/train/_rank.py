"""One rank's side of a run: it builds the trainer, restores it, and takes its steps."""

import contextlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from .._errors import logger
from ..spmd import current_device
from ._folder import Checkpoints
from ._messages import Call, Order, Summary
from ._metrics import Row, as_numbers
from ._pace import Pace
from ._random import seed_everything
from ._state import State
from ._store import Store
from ._trainer import Trainer


class Rank:
    def __init__(self, trainer: Trainer, pace: Pace) -> None:
        self._trainer = trainer
        self._pace = pace
        self._every = 0
        self._calls: list[Call] = []
        self._calls_made = 0
        self._saved = 0, 0, True
        self._aside, self._closing = contextlib.ExitStack(), contextlib.ExitStack()
        self.store: Store | None = None
        self.last_result: object = None
        self.saves_begun = 0
        self.built = False

    def build(
        self, construct: Callable[[], None], seed: int, checkpoints: Checkpoints | None
    ) -> list[str]:
        """Find the checkpoint to resume, construct the trainer, and report on damaged ones."""
        self._device = current_device()
        self._path: Path | None = None
        self._summary, reports = Summary(0, 0, seed, True, [], []), list[str]()
        if checkpoints is not None:
            self.store, self._every = Store(checkpoints), checkpoints.every
            self._closing.callback(self.store.close)
            self._path, reports = self.store.find_latest()
            if self._path is not None:
                self._summary = self.store.read_summary(self._path)
        # The seed of the run that is resumed, since a constructor may split the data at random.
        seed_everything(self._summary.seed, dist.get_rank())
        construct()
        self.built = True
        self._state = State(vars(self._trainer))
        self._closing.callback(self._state.close)
        if self.store is not None:
            self._state.check_can_be_saved()
        return reports

    def restore(self) -> Summary:
        summary = self._summary
        if self.store is None or self._path is None:
            return summary
        self._calls = list(summary.calls)
        with self._state.rehearsal():
            self._rehearse(summary.step)
        self.store.restore(self._path, summary, self._state, self._device)
        if dist.get_rank() >= summary.ranks:
            seed_everything(summary.seed, dist.get_rank(), summary.step)
        self._pace.jump_to(summary.step)
        self._saved = summary.step, len(summary.calls), summary.seen
        return summary

    def _rehearse(self, last_step: int) -> None:
        """Bring about what no checkpoint holds: DDP's buckets, and a layer that a call froze."""
        step = 0
        while step < last_step and not self._state.is_warm():
            self._make_calls(step, rehearsing=True)
            step += 1
            self._take_step(step)
        self._make_calls(last_step, rehearsing=True)

    def _make_calls(self, step: int, *, rehearsing: bool = False) -> None:
        while self._calls_made < len(self._calls) and self._calls[self._calls_made][0] <= step:
            made_after, name, arguments = self._calls[self._calls_made]
            self._calls_made += 1
            args, kwargs = pickle.loads(arguments)
            try:
                self.last_result = getattr(self._trainer, name)(*args, **kwargs)
            except Exception as error:
                if not rehearsing:
                    raise
                # Out of its time it may lack what it reads. What it did to the state is saved.
                logger.warning(
                    "%s(), recorded after step %d, raised %r when it was made again before the "
                    "checkpoint was loaded. What it changed outside the saved state is lost",
                    *(name, made_after, error),
                )

    def _take_step(self, number: int) -> dict[str, float]:
        self._state.begin_step(number)
        self._pace.start_clock()
        try:
            return as_numbers(self._trainer.step(number), "step()")
        finally:
            self._pace.stop_clock()

    def advance(self, order: Order) -> list[Row]:
        pace = self._pace
        self._aside.close()
        self._calls[order.first_call :] = order.calls
        self._make_calls(pace.finished)
        while pace.claim(order.serial, order.target):
            number = pace.finished + 1
            if self.store is not None:
                self.store.check()
                # Only now, so that the checkpoint holds what the loop's body did at that step.
                if pace.finished % self._every == 0:
                    self._begin_save(self.store, seen=True)
            pace.finish((number, self._take_step(number)))
            self._make_calls(number)
        return pace.rows(order.entered)

    def set_aside(self) -> None:
        self._aside.close()
        self._aside.enter_context(self._state.set_aside())

    def save(self, seen: bool) -> None:
        if self.store is not None:
            self._aside.close()
            self._begin_save(self.store, seen)
            self.store.wait()

    def _begin_save(self, store: Store, seen: bool) -> None:
        step, calls = self._pace.finished, self._calls[: self._calls_made]
        if step and self._saved != (step, len(calls), seen):
            ranks, seed = dist.get_world_size(), self._summary.seed
            store.begin_save(Summary(step, ranks, seed, seen, calls, self._rows()), self._state)
            self._saved = step, len(calls), seen
            self.saves_begun += 1

    def _rows(self) -> list[list[Row]]:
        if rows := self._pace.rows():
            return [rows]
        return [] if dist.get_rank() else self._summary.rows  # no step since the last checkpoint

    def close(self) -> None:
        self._closing.close()
        # Torch can deadlock when a DDP model outlives its process group.
        attributes: dict[str, Any] = vars(self._trainer)
        attributes.clear()
        vars(self).clear()
