"""Asks many processes a question, without waiting long for any."""

from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import trio

from .._runtime.node import Node
from .._runtime.requests import Answered
from .._transport.link import Blob
from .._wire import messages as wire

T = TypeVar("T")


class Poll(Generic[T]):
    """Whoever still owes an answer is not asked again, so a stuck one delays only one round."""

    def __init__(self, node: Node, decode: Callable[[bytes, memoryview | None], T]) -> None:
        self.answers: dict[str, T] = {}
        """The latest of each."""
        self.refusals: dict[str, str] = {}
        """Why some could not answer when last asked."""
        self.owing: dict[str, float] = {}
        """Since when."""
        self._node = node
        self._decode = decode

    async def ask(
        self,
        addresses: Iterable[str],
        make: Callable[[int], wire.Message],
        blob: Blob | None = None,
        patience: float = 1,
    ) -> None:
        wanted = dict.fromkeys(addresses, trio.current_time())
        self.answers = {each: answer for each, answer in self.answers.items() if each in wanted}
        self.refusals.clear()
        request = self._node.ask([each for each in wanted if each not in self.owing], make, blob)
        self.owing = wanted | self.owing
        try:
            with trio.move_on_after(patience * self._node.settings.probe):
                await request.wait_for_all()
        finally:
            request.leave(self._take)

    def _take(self, answered: Answered) -> None:
        address, answer, bulk = answered
        del self.owing[address]
        if isinstance(answer, wire.Reply):
            self.answers[address] = self._decode(answer.payload, bulk)
        elif isinstance(answer, wire.Refused):
            self.refusals[address] = answer.cause.summary
        elif isinstance(answer, wire.Raised):
            self.refusals[address] = answer.error.message
