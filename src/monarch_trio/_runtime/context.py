"""Who is running: which actor, and for which message."""

from __future__ import annotations

import weakref
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple

import attrs
import trio

from .._shape import Point
from .._wire.messages import Call, unpack_region
from .credit import Account, Window

if TYPE_CHECKING:
    from .cell import Cell
    from .inbox import Inbox
    from .node import Node
    from .outlet import Outlet
    from .switchboard import Peer

T = TypeVar("T")
Args = TypeVarTuple("Args")


@attrs.frozen
class ActorInstance:
    """One actor: the name of its mesh, and its rank there, which is fixed at spawn."""

    name: str
    rank: Point

    def __str__(self) -> str:
        return f"{self.name}[{self.rank}]" if self.rank else self.name


class Sender:
    """An actor, or a node's own code. Order and credit are kept for each sender."""

    def __init__(self, node: Node, instance: ActorInstance, lineage: tuple[int, ...] = ()) -> None:
        self.node = node
        self.id = node.new_id()
        self.instance = instance
        self.label = str(instance)
        self.lineage = lineage
        """This actor's mesh, its owner's, and so on."""
        self.cell: Cell | None = None
        self.inboxes: dict[int, Inbox] = {}
        self.outlets: dict[int, Outlet] = {}
        self.belongings: dict[int, object] = {}
        """Kept alive for as long as the sender is."""
        # An account lasts while it has open windows, or a handle that must remember the closed.
        self.accounts: weakref.WeakValueDictionary[int, Account] = weakref.WeakValueDictionary()

    def account(self, destination: int) -> Account:
        if (account := self.accounts.get(destination)) is None:
            account = self.accounts[destination] = Account(self.node.settings.window)
        return account

    def window(self, account: Account, destination: int, peer: Peer) -> Window:
        if peer.address not in account.windows:
            window = account.windows[peer.address] = Window(account, peer.address)
            peer.windows.setdefault(destination, {})[self.id] = window
        return account.windows[peer.address]

    def close(self) -> None:
        self.belongings.clear()
        for destination, account in list(self.accounts.items()):
            for window in list(account.windows.values()):
                self.node.switchboard.peer(window.address).windows[destination].pop(self.id)
                window.close(None)


class Context:
    """Where the calling code runs. Get it from `context`."""

    __slots__ = ("_chain", "_region", "_sender", "_task")

    def __init__(
        self, sender: Sender, call: Call | None = None, task: trio.lowlevel.Task | None = None
    ) -> None:
        self._sender = sender
        self._task = task
        self._region = call and call.region
        self._chain = call.chain if call else []

    @property
    def actor_instance(self) -> ActorInstance:
        return self._sender.instance

    @property
    def message_rank(self) -> Point:
        """The position in the slice that was addressed; outside a message, the rank at spawn."""
        if self._region is None:
            return self._sender.instance.rank
        return unpack_region(self._region).point_of(self._sender.node.rank)

    @property
    def nursery(self) -> trio.Nursery:
        """For background tasks. They are cancelled when the actor stops; one that raises fails it.

        An actor that has its own thread uses this from ``__setup__`` or inside `run`.
        """
        if not self._sender.node.on_loop_thread():
            raise RuntimeError(
                "context().nursery belongs to the Trio thread; use it in __setup__, "
                "or in an async function that you give to context().run"
            )
        return self._cell("context().nursery").background

    def run(self, async_fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
        """From an actor's own thread, run ``async_fn(*args)`` on the Trio loop and wait for it.

        This raises `trio.Cancelled` if the actor is abandoned meanwhile.
        """
        return self._cell("context().run").engine.run_on_loop(self, async_fn, args)

    def _cell(self, what: str) -> Cell:
        if self._sender.cell is None:
            raise RuntimeError(f"{what} exists only inside a running actor")
        return self._sender.cell

    def _own(self) -> Context:
        """This context, unless a background task merely inherited it from a message."""
        if self._region is None or not trio.lowlevel.in_trio_task():
            return self
        task: trio.lowlevel.Task | None = trio.lowlevel.current_task()
        while task is not None and task is not self._task:
            task = task.parent_nursery and task.parent_nursery.parent_task
        return Context(self._sender) if task is None else self


current: ContextVar[Context] = ContextVar("monarch_trio.context")


def context() -> Context:
    """Return the context of the running actor, or of the controller inside a `HostMesh` block."""
    found = current.get(None)
    if found is None or found._sender.node.closed:
        raise RuntimeError("this works only inside an actor or an `async with HostMesh...` block")
    return found._own()


def current_node() -> Node:
    return context()._sender.node


def current_rank() -> Point:
    """Return the position in the slice that was addressed; outside a message, the rank at spawn."""
    return context().message_rank


def current_size() -> dict[str, int]:
    """Return the dimensions of the mesh in which `current_rank` lies."""
    return dict(current_rank().extent)


def current_actor_name() -> str:
    """Return the name with which the running actor's mesh was spawned."""
    return context().actor_instance.name
