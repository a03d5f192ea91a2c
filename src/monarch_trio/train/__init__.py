"""Training loops that survive a lost rank and end with the same weights."""

from typing import TYPE_CHECKING

from ._errors import CheckpointError, StepTimeout
from ._folder import Checkpoints
from ._metrics import Step
from ._open import open_training
from ._run import Run
from ._trainer import Trainer, recorded

if TYPE_CHECKING:
    from ._data import Batches
else:

    def __getattr__(name):
        # This alone needs torch, without which a controller starts a second sooner.
        if name != "Batches":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._data import Batches

        return Batches


__all__ = [
    "Batches",
    "CheckpointError",
    "Checkpoints",
    "Run",
    "Step",
    "StepTimeout",
    "Trainer",
    "open_training",
    "recorded",
]
