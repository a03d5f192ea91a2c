"""Training loops that survive a lost rank and end with the same weights."""

from ._data import Batches
from ._errors import CheckpointError, StepTimeout
from ._folder import Checkpoints
from ._metrics import Step
from ._open import open_training
from ._run import Run
from ._trainer import Trainer, recorded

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
