"""Random numbers under activation checkpointing, whose second pass must draw those of the first.

Torch rewinds the controller's generator for that pass. So a number from that generator names each
draw, and under that name the ranks keep the state in which their own generators were.
"""

import enum
from collections import OrderedDict
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

MEMORY = 4096
"""How many draws can be repeated. A generator's state takes 5 KiB."""


def _note(recent: OrderedDict[int, T], name: int, value: T) -> None:
    recent[name] = value
    recent.move_to_end(name)
    if len(recent) > MEMORY:
        recent.popitem(last=False)


def is_recomputing() -> bool:
    return torch._C._current_graph_task_id() >= 0


def may_be_recomputed() -> bool:
    """One kind of checkpoint hooks the saved tensors, and the other is an autograd function."""
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
        return True
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def _next_name() -> int:
    with torch._C._DisableTorchDispatch():
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_())


class _Draw(enum.Enum):
    MADE = enum.auto()
    REPEATED = enum.auto()
    AMBIGUOUS = enum.auto()


class Draws:
    """The controller's record. It forgets a draw no later than the ranks do."""

    def __init__(self) -> None:
        self._draws: OrderedDict[int, _Draw] = OrderedDict()

    def record(self) -> int:
        name = _next_name()
        is_free = self._draws.get(name) in (None, _Draw.REPEATED)
        _note(self._draws, name, _Draw.MADE if is_free else _Draw.AMBIGUOUS)
        return name

    def recall(self, what: str) -> int:
        name = _next_name()
        if self._draws.get(name) in (None, _Draw.AMBIGUOUS):
            raise RuntimeError(
                f"{what} draws random numbers during backward() that match no draw of the forward"
                " pass: let checkpoint() preserve the generator's state, do not seed the controller"
                f" between the passes, and keep them within {MEMORY:,} random ops of each other"
            )
        self._draws[name] = _Draw.REPEATED
        return name


class Generators:
    """A rank's generators, and their states at the draws that may be repeated."""

    def __init__(self, device: torch.device) -> None:
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
        self._states: OrderedDict[int, list[Tensor]] = OrderedDict()

    def remember(self, name: int) -> None:
        _note(self._states, name, self._save())

    def replay(self, name: int, draw: Callable[[], T]) -> T:
        present = self._save()
        self._load(self._states[name])
        try:
            return draw()
        finally:
            self._load(present)

    def _save(self) -> list[Tensor]:
        return [generator.get_state() for generator in self._generators]

    def _load(self, states: list[Tensor]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            generator.set_state(state)
