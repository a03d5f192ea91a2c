"""Holds a host's replies to one call until all are in, so that they travel as one message."""

from collections.abc import Callable, Iterable

from .._wire.messages import Batch, Relay, Role


class Gathers:
    def __init__(self, send: Callable[[Batch], None]) -> None:
        self._send = send
        self._open: dict[int, tuple[set[str], Batch]] = {}

    def open(self, request: int, caller: str, ranks: Iterable[str]) -> None:
        self._open[request] = set(ranks), Batch(caller, [], [])

    def hold(self, relay: Relay, has_bulk: bool) -> bool:
        """Look at an outgoing frame, and return whether it has been taken."""
        if not self._open:
            return False
        if relay.role is Role.BARRIER:
            self._end_where(lambda _, batch: batch.target in relay.targets)
        if relay.role < Role.REPLY or relay.lane not in self._open:
            return False
        waiting, batch = self._open[relay.lane]
        waiting.discard(relay.source)
        taken = relay.role is Role.REPLY and not has_bulk
        if taken:
            batch.sources.append(relay.source)
            batch.frames.append(relay.frame)
        if not waiting or relay.role is Role.LAST_WORD:
            self._end(relay.lane)
        return taken

    def on_death(self, address: str) -> None:
        self._end_where(lambda waiting, batch: address in waiting or address in batch.sources)

    def _end_where(self, condition: Callable[[set[str], Batch], bool]) -> None:
        for request in [key for key, gather in self._open.items() if condition(*gather)]:
            self._end(request)

    def _end(self, request: int) -> None:
        _, batch = self._open.pop(request)
        if batch.sources:
            self._send(batch)
