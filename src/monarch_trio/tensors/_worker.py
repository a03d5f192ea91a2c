"""The actor that holds the shards of one rank. All its endpoints are `def`, so it has a thread."""

from collections.abc import Callable
from typing import Any

from .. import Actor, context, current_rank, endpoint, spmd
from ._desk import Desk
from ._faults import Poisoned
from ._interpreter import Interpreter


class Worker(Actor):
    def __init__(self, key: str) -> None:
        self._interpreter = Interpreter(current_rank(), spmd.current_device(), Desk(key))

    @endpoint
    def device_type(self) -> str:
        return spmd.current_device().type

    @endpoint
    def run(self, batch: bytes) -> None:
        self._interpreter.run(batch)

    @endpoint
    def fetch(self, ids: Any) -> Any:
        """Return the shards, or the fault of one."""
        shards = self._interpreter.shards
        return self._answer(lambda: [shards[shard_id].cpu() for shard_id in ids])

    @endpoint
    def evaluate(self, origin: Any, snapshot: bytes, ids: Any) -> Any:
        """Return what a remote function returns, or the fault of an argument."""
        return self._answer(lambda: self._interpreter.apply(origin, snapshot, ids))

    def _answer(self, compute: Callable[[], object]) -> object:
        try:
            return None if self._interpreter.desk.is_halted else compute()
        except Poisoned as poisoned:
            return poisoned.fault

    @endpoint
    def untold_faults(self) -> Any:
        """Return this rank's faults, and the serial numbers of those that its actors raised."""
        return list(self._interpreter.untold), self._interpreter.desk.told.copy()

    def __cleanup__(self, exc: BaseException | None) -> None:
        self._interpreter.desk.close(context()._sender.node.mailboxes.by_mesh)
        self._interpreter.groups.close()
        del self._interpreter
