"""A system, as controllers reach it."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping

from .._errors import MeshFailure
from .._mesh.host_mesh import join_controller
from .._network.address import Address
from .._network.keys import Key
from .._runtime.blocks import own_in_block
from .._runtime.controller import Controller
from .._runtime.owned_hosts import AttachedHosts, Ticket
from .._settings import Settings
from .._wire import messages as wire
from ._messages import ListWorlds, Question, Verdict, read_verdict
from ._worlds import WorldSnapshot


def check_labels(labels: Mapping[str, str] | None) -> dict[str, str]:
    if labels is None:
        return {}
    if isinstance(labels, Mapping) and all(isinstance(s, str) for s in (*labels, *labels.values())):
        return dict(labels)
    raise TypeError(f"labels must be a dict of strings, not {labels!r}")


async def _no_matter(failure: MeshFailure) -> bool:
    return True


class System:
    """A running ``monarch-trio system``. Nothing is connected until it is used.

    Args:
        url: What it printed as it started.
        key: The file that it and its workers were given.
        settings: Deadlines and limits, for the meshes that are leased from it too.
    """

    def __init__(
        self, url: str, *, key: str | os.PathLike[str] | Key, settings: Settings | None = None
    ) -> None:
        self.url = str(Address.parse(url))
        self._key = (key if isinstance(key, Key) else Key.load(key)).to_bytes()
        self._settings = settings

    def __repr__(self) -> str:
        return f"<System {self.url}>"

    async def snapshot(self, labels: Mapping[str, str] | None = None) -> dict[str, WorldSnapshot]:
        """Return the worlds by name: all, or those whose procs all have these labels.

        Raises:
            ConnectionError: The system cannot be reached.
        """
        wanted = check_labels(labels)
        async with self._join_controller() as node, self._attach(node) as ask:
            worlds = (await ask(ListWorlds())).worlds
        return {world.world_id: world for world in worlds if world.matches(wanted)}

    def _join_controller(self) -> contextlib.AbstractAsyncContextManager[Controller]:
        return join_controller(self._settings)

    @contextlib.asynccontextmanager
    async def _attach(
        self, node: Controller
    ) -> AsyncIterator[Callable[[Question], Awaitable[Verdict]]]:
        """Give a way to ask questions. What they lease is returned when the block ends."""

        async def ask(question: Question) -> Verdict:
            consult = functools.partial(wire.Consult, payload=wire.pack(question))
            request = node.ask(link.ranks, consult)
            await request.wait_for_all()
            _, answer, _ = request.answers[0]
            if isinstance(answer, wire.Refused):
                raise ConnectionError(f"the system at {self.url} is gone: {answer.cause.summary}")
            assert isinstance(answer, wire.Reply)
            if (verdict := pickle.loads(answer.payload)) is None:
                raise ConnectionError(f"{self.url} is a host daemon, not a `monarch-trio system`")
            return read_verdict(verdict)

        link = AttachedHosts(node, "system", [Ticket(self.url, self._key)])
        link.policy = _no_matter  # work goes on without the system: a worker guards its own slot
        async with own_in_block(link):
            yield ask
