"""How far a rank has come, where its proc's loop can see and stop it while the trainer is busy."""

import collections
import sys
import threading
import time
import traceback

import attrs

from ._metrics import Row


@attrs.frozen
class Whereabouts:
    """What tells a rank that holds the others up from those that wait for it."""

    finished: int
    in_step: bool
    collectives: dict[str, int]
    """How many it has entered, in each of its groups."""
    stack: str


def _collectives_entered() -> dict[str, int]:
    from torch.distributed.distributed_c10d import _world

    groups = list(_world.pg_map)
    return {group.group_name: group._get_sequence_number_for_group() for group in groups}  # type: ignore[attr-defined]


class Pace:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rows: collections.deque[Row] = collections.deque()
        self._halted = self._claimed = 0
        self._thread = 0
        self.finished = 0
        self._began: float | None = None

    def jump_to(self, step: int) -> None:
        self.finished = self._claimed = step

    def claim(self, order: int, target: int) -> bool:
        """Commit to one more step, unless the order has been carried out or called off."""
        with self._lock:
            if order <= self._halted or self._claimed >= target:
                return False
            self._claimed += 1
            return True

    def halt(self, order: int) -> int:
        """Call off an order, even one that has not arrived. Return the step that this stops at."""
        with self._lock:
            self._halted = order
            return self._claimed

    def start_clock(self) -> None:
        self._thread, self._began = threading.get_ident(), time.monotonic()

    def stop_clock(self) -> None:
        self._began = None

    def seconds_in_step(self) -> float:
        began = self._began
        return 0.0 if began is None else time.monotonic() - began

    def finish(self, row: Row) -> None:
        with self._lock:
            self._rows.append(row)
            self.finished = row[0]

    def rows(self, entered: int = 0) -> list[Row]:
        """Forget what the controller has entered, but for the last row, and return the rest."""
        with self._lock:
            while len(self._rows) > 1 and self._rows[0][0] <= entered:
                self._rows.popleft()
            return list(self._rows)

    def whereabouts(self) -> Whereabouts:
        frame = sys._current_frames().get(self._thread)
        frames = traceback.extract_stack(frame) if frame else []
        ours = [i for i, each in enumerate(frames) if each.name == "_take_step"]
        stack = "".join(traceback.format_list(frames[ours[0] + 1 :])) if ours else ""
        return Whereabouts(self.finished, self._began is not None, _collectives_entered(), stack)


def find_laggards(ranks: list[Whereabouts]) -> tuple[list[int], str]:
    """Return the ranks that hold up a step, and what can be said against them."""
    furthest: dict[str, int] = {}
    for rank in ranks:
        for group, entered in rank.collectives.items():
            furthest[group] = max(entered, furthest.get(group, 0))
    absent = [
        index
        for index, rank in enumerate(ranks)
        if any(entered < furthest[group] for group, entered in rank.collectives.items())
    ]
    if absent:
        return absent, "did not arrive at the collective in which the others wait"
    earliest = min(rank.finished for rank in ranks)
    slow = [i for i, rank in enumerate(ranks) if rank.in_step and rank.finished == earliest]
    return slow or list(range(len(ranks))), "did not finish it"
