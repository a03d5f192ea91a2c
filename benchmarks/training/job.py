"""What the three programs are told, and the events that their ranks write down."""

import importlib
import os
import time
from pathlib import Path

import attrs
import msgspec

JOB_VARIABLE = "BENCHMARK_TRAINING_JOB"


@attrs.frozen
class Job:
    folder: str
    ranks: int
    width: int
    steps: int
    yield_every: int
    noted_steps: tuple[int, ...]
    """The steps whose end rank 0 notes."""
    checkpoint_at: int = 0
    kill_at: int = 0
    torch_in_controller: bool = True
    """Whether the controller imports torch first, as most scripts do at their top."""

    @classmethod
    def from_environment(cls) -> "Job":
        return msgspec.json.decode(os.environ[JOB_VARIABLE], type=cls)

    @classmethod
    def for_controller(cls) -> "Job":
        job = cls.from_environment()
        if job.torch_in_controller:
            importlib.import_module("torch")
        return job

    def as_environment(self) -> dict[str, str]:
        return {JOB_VARIABLE: msgspec.json.encode(self).decode()}

    def note(self, event: object) -> None:
        with Path(self.folder, "events").open("a") as events:
            print(event, time.monotonic(), file=events)

    def times(self, event: object) -> list[float]:
        lines = Path(self.folder, "events").read_text().splitlines()
        return [float(when) for name, when in map(str.split, lines) if name == str(event)]
