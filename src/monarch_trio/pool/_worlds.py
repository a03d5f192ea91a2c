"""Worlds, as their system reports them."""

import enum
from collections.abc import Mapping

import attrs


class WorldState(enum.Enum):
    """Where a world is in its life."""

    AWAITING_CREATION = "awaiting creation"
    """Some of its procs have yet to join."""
    LIVE = "live"
    """All have joined, and none is lost."""
    UNHEALTHY = "unhealthy"
    """One is lost. The world is not leased again."""
    EVICTED = "evicted"
    """Its workers have been told to exit, and its name is free."""


@attrs.frozen
class ProcSnapshot:
    """A worker that has joined a world."""

    rank: int
    url: str
    labels: dict[str, str]
    lost: bool = False


@attrs.frozen
class WorldSnapshot:
    """A world at one moment."""

    world_id: str
    state: WorldState
    size: int
    procs: list[ProcSnapshot]
    """Those that have joined, in rank order."""
    in_use: bool
    """Whether it is leased, or a controller is still on one of its workers."""

    @property
    def labels(self) -> dict[str, str]:
        """The labels that all its procs share."""
        first, *others = (proc.labels.items() for proc in self.procs)
        return dict(label for label in first if all(label in other for other in others))

    def matches(self, labels: Mapping[str, str]) -> bool:
        """Whether all its procs have all these labels."""
        return labels.items() <= self.labels.items()

    def __str__(self) -> str:
        facts = [self.state.value, f"{len(self.procs)} of {self.size} procs joined"]
        facts += (f"{self.world_id}[{proc.rank}] lost" for proc in self.procs if proc.lost)
        facts += ["in use"] * self.in_use
        facts += (f"{name}={value}" for name, value in self.labels.items())
        return f"{self.world_id} ({', '.join(facts)})"
