"""What may be done about a failure."""

import collections
import math
from collections.abc import Awaitable, Callable
from typing import TypeAlias

import attrs
import trio

from ._errors import MeshFailure


@attrs.frozen
class Restart:
    """Restart failed ranks in place, at most ``max_restarts`` times in any ``within`` seconds.

    With ``all_ranks``, one failure restarts every rank of the mesh, as ranks that share a process
    group need. That counts as one restart.
    """

    max_restarts: int = attrs.field(
        validator=[attrs.validators.instance_of(int), attrs.validators.ge(0)]
    )
    within: float = attrs.field(default=math.inf, validator=attrs.validators.gt(0))
    all_ranks: bool = False


Handler: TypeAlias = Callable[[MeshFailure], Awaitable[object]]
Policy: TypeAlias = Restart | Handler


class Budget:
    """The restarts that a policy has left."""

    def __init__(self, policy: Restart) -> None:
        self.policy = policy
        self._spent_at: collections.deque[float] = collections.deque(maxlen=policy.max_restarts)

    @property
    def next_at(self) -> float:
        """From when there is one to spend, on Trio's clock."""
        if len(self._spent_at) < self.policy.max_restarts:
            return -math.inf
        return self._spent_at[0] + self.policy.within if self._spent_at else math.inf

    @property
    def is_spent(self) -> bool:
        return trio.current_time() < self.next_at

    def spend(self) -> bool:
        if self.is_spent:
            return False
        self._spent_at.append(trio.current_time())
        return True
