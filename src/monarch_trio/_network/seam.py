"""All that trunks need from the world. `websockets` is the real thing, `memory` a simulation."""

from collections.abc import Awaitable, Callable
from typing import Protocol, TypeAlias, TypeVar

from .address import Address
from .keys import Key

Buffer: TypeAlias = bytes | bytearray | memoryview
T = TypeVar("T")

STRANGER_LIMIT = 64 << 10
"""The largest message that is taken from a peer before it has proved the key."""

MESSAGE_LIMIT = 1 << 20
"""The largest message that `Connection.receive` returns."""


class Stranger(Protocol):
    """A connection whose peer has not proved the key. Both methods may raise `Broken`."""

    async def send(self, message: bytes) -> None: ...

    async def receive(self) -> bytes: ...


class Connection(Protocol):
    """Carries whole messages in order until it breaks, for one reading and one writing task.

    After a cancelled operation, a connection is good only for closing.
    """

    @property
    def heard_at(self) -> float:
        """When bytes last came, even a part of a message, on Trio's clock."""

    @property
    def backlogged(self) -> bool:
        """Whether something that was sent waits for `drain`."""

    async def open(self, authenticate: Callable[[Stranger], Awaitable[T]]) -> T:
        """Do the opening handshakes, then run ``authenticate``. This comes before all else.

        The peer must have nothing on its way when ``authenticate`` returns.
        """

    def send(self, *messages: Buffer) -> None:
        """Start sending buffers that stay unchanged until drained. Failure shows on receiving."""

    async def drain(self) -> None:
        """Wait until the network has taken all that was sent. May raise `Broken`."""

    async def receive(self) -> Buffer:
        """Return the next message, or raise `Broken`."""

    async def receive_into(self, target: memoryview) -> None:
        """Receive a message of exactly the size of ``target``, or raise `Broken`."""

    def close(self) -> None:
        """Hang up. What was drained still arrives; whoever receives here gets `Broken`."""


class Listener(Protocol):
    @property
    def address(self) -> Address:
        """The address with the port that was really bound."""

    async def accept(self) -> Connection: ...

    def close(self) -> None: ...


class Network(Protocol):
    async def connect(self, address: Address, key: Key, ca: str | None) -> Connection:
        """Reach a listener or raise `Broken`. TLS trusts ``ca``, or else the key's certificate."""

    async def listen(self, address: Address, key: Key) -> Listener:
        """Bind the address, or raise `OSError`."""

    def random_bytes(self, size: int) -> bytes: ...
