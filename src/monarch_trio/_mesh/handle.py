"""What the handles of hosts, procs and actors share, and the way in which they are started."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Generic, NoReturn, Self, TypeVar

import trio

from .._runtime.blocks import own_elsewhere, own_in_block, own_in_nursery
from .._runtime.controller import Controller
from .._runtime.interface import is_async
from .._runtime.node import Node
from .._runtime.ownership import Owned
from .._shape import MeshAlgebra
from .._supervision import Policy, Restart

T_co = TypeVar("T_co", covariant=True)


class OwnedHandle(MeshAlgebra):
    __slots__ = ()

    _owned: Owned | None
    """Only the handle that the owner got has this."""

    async def stop(self) -> None:
        """End the mesh as a normal exit from its block would, and wait until it has ended.

        If this is cancelled, the mesh goes on stopping. Its failures go to its owner.
        """
        await self._require_ownership("stop").end(abandon=False)

    def cancel(self) -> None:
        """Abandon the mesh's work and begin to end it."""
        owned = self._require_ownership("cancel")
        if not owned.node.closed:
            owned.node.on_loop(owned.cancel)

    def _require_ownership(self, verb: str) -> Owned:
        if self._owned is None:
            raise RuntimeError(
                f"only the owner's own handle can {verb} a mesh; a slice, or a mesh that came in "
                "a message, cannot"
            )
        return self._owned

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


def running_base(node: Node, mesh_id: int, whole: Owned | None, what: str) -> Owned | None:
    """What a mesh that is spawned on this one must not outlive, if this node knows of anything."""
    if node.closed:
        raise trio.ClosedResourceError(f"the block of {what} has ended")
    base = whole or node.registry.owned.get(mesh_id)
    if base is not None:
        base.check_running()
    return base or (node.outermost if isinstance(node, Controller) else None)


def check_policy(policy: Policy) -> Policy:
    if not isinstance(policy, Restart) and not (
        callable(policy) and (is_async(policy) or is_async(type(policy).__call__))
    ):
        raise TypeError(f"a policy is a Restart or an async function of the failure: {policy!r}")
    return policy


class Launch(Generic[T_co]):
    """A mesh that is ready to be started, by ``async with`` or by `start`.

    Either returns once every rank is ready, raises start-up errors right there, and undoes a
    partial start.
    """

    def __init__(self, create: Callable[[Policy | None], tuple[Owned, T_co]]) -> None:
        self._create: Callable[[Policy | None], tuple[Owned, T_co]] | None = create
        self._policy: Policy | None = None
        self._block: AbstractAsyncContextManager[None] | None = None

    def supervised(self, policy: Policy) -> Self:
        """Say what is done when ranks fail, before the owner is told.

        The policy is a `Restart`, or an async function of the `MeshFailure` that returns True when
        it has dealt with it.
        """
        if self._policy is not None:
            raise RuntimeError("a mesh has one policy")
        self._policy = check_policy(policy)
        return self

    def _take(self) -> tuple[Owned, T_co]:
        create, self._create = self._create, None
        if create is None:
            raise RuntimeError("this has been started already; call spawn again for another mesh")
        return create(self._policy)

    async def start(self, nursery: trio.Nursery | None = None) -> T_co:
        """Start the mesh as a task in ``nursery``; without one, the calling actor owns it."""
        owned, handle = self._take()
        if nursery is not None:
            await nursery.start(own_in_nursery, owned, nursery, name=str(owned))
        elif (cell := owned.node.context()._sender.cell) is not None:
            await own_elsewhere(owned, cell)
        else:
            raise RuntimeError(
                "outside an actor, a mesh needs an owner: use `async with`, or .start(nursery)"
            )
        return handle

    async def __aenter__(self) -> T_co:
        owned, handle = self._take()
        self._block = own_in_block(owned)
        await self._block.__aenter__()
        return handle

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        assert self._block is not None
        return await self._block.__aexit__(kind, error, traceback)

    def __await__(self) -> NoReturn:
        raise TypeError(
            "a mesh needs an owner: use `async with ...`, or `await ....start(nursery)`"
        )
