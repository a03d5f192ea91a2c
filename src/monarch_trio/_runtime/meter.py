"""What the admin view knows of an actor's work. Nothing in the runtime depends on it."""

import collections
import time

import attrs

from .mailbox import Letter

clock = time.monotonic
"""Not Trio's, which an actor's own thread cannot read."""


@attrs.define
class Tally:
    """The finished messages of one endpoint."""

    calls: int = 0
    seconds: float = 0.0
    longest: float = 0.0
    errors: int = 0
    last_error: str | None = None


class Meter:
    """Written where the actor lives. Readers elsewhere copy the dicts first."""

    def __init__(self) -> None:
        self.running: dict[Letter, float] = {}
        self.tallies: dict[str, Tally] = collections.defaultdict(Tally)

    def finish(self, letter: Letter) -> None:
        seconds = clock() - self.running.pop(letter)
        tally = self.tallies[letter.call.endpoint]
        tally.calls += 1
        tally.seconds += seconds
        if seconds > tally.longest:
            tally.longest = seconds

    def note_error(self, letter: Letter, description: str) -> None:
        tally = self.tallies[letter.call.endpoint]
        tally.errors += 1
        tally.last_error = description
