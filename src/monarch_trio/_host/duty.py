"""What a daemon does besides serving controllers: nothing, unless it is part of a pool."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._network.errors import Refused

if TYPE_CHECKING:
    from .._network.trunk import Trunk
    from .._wire.messages import Consult
    from .host import Host


class Duty:
    def admit_controller(self) -> None:
        """Raise `Refused` to turn one more controller away."""

    def admit_worker(self, greeting: Consult, trunk: Trunk[Any]) -> None:
        raise Refused("it is a host daemon, not a `monarch-trio system`")

    def answer(self, host: Host, source: str, question: Consult) -> None:
        host.reply(source, question.id)

    def on_controllers_changed(self) -> None:
        """One has come, has begun to leave, or has left."""

    async def wind_up(self) -> None:
        """Say goodbye, in bounded time. The daemon has no procs left, and is about to exit."""
