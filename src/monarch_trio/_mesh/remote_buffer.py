"""A handle to a live tensor in another process."""

from __future__ import annotations

import contextlib
import sys
import weakref
from typing import TYPE_CHECKING, Any

import attrs
import trio

from .._errors import ActorError, MeshFailure
from .._runtime.context import Sender, context, current_node
from .._runtime.handles import adopting_node
from .._runtime.node import Node
from .._runtime.outcomes import Subject, invoke
from .._shape import Extent

if TYPE_CHECKING:
    from torch import Tensor


@attrs.frozen
class _Description:
    id: int
    address: str
    owner: str
    shape: tuple[int, ...]
    dtype: str


@attrs.define(eq=False)
class _Offer:
    tensor: Tensor
    owner: Sender


class RemoteBuffer:
    """A small handle to a tensor, through which any actor can read or overwrite it.

    The tensor is served even while its owner is busy in a `def` endpoint, so the owner must not
    change what may be being read. It is kept until `drop`, or until its owner ends. After that,
    reading and writing raise `trio.BrokenResourceError`, or `MeshFailure` if the proc is dead.
    """

    def __init__(self, tensor: Tensor) -> None:
        _require_tensor(tensor)
        owner = context()._sender
        node = self._node = owner.node
        self._what = _Description(
            node.new_id(), node.address, owner.label, tuple(tensor.shape), str(tensor.dtype)
        )
        self._dropped = False
        _offers(node)[self._what.id] = owner.belongings[self._what.id] = _Offer(tensor, owner)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._what.shape

    async def read_into(self, dst: Tensor) -> None:
        """Copy the buffer into a tensor of its shape and dtype. If cancelled, that is unchanged."""
        self._check(dst)
        dst.detach().copy_(await self._ask(_read))

    async def write_from(self, src: Tensor) -> None:
        """Overwrite the buffer with a snapshot of a tensor. If cancelled, this may still happen."""
        self._check(src)
        await self._ask(_write, src.detach())

    def drop(self) -> None:
        """Let the owner free the tensor. This ends the buffer for every holder."""
        self._dropped = True
        if self._what.address == self._node.address:
            _drop(self._what.id, self._node)
        elif not self._node.closed:
            self._node.on_loop(self._node.start_task, self._drop_remotely)

    async def _drop_remotely(self) -> None:
        with contextlib.suppress(MeshFailure, trio.ClosedResourceError):
            await self._ask(_drop)

    def _check(self, tensor: Tensor) -> None:
        _require_tensor(tensor)
        what = self._what
        if self._dropped:
            raise trio.ClosedResourceError("this remote buffer has been dropped")
        if (tuple(tensor.shape), str(tensor.dtype)) != (what.shape, what.dtype):
            raise ValueError(
                f"the remote buffer is {what.dtype} of shape {what.shape}, "
                f"and this tensor is {tensor.dtype} of shape {tuple(tensor.shape)}"
            )

    async def _ask(self, function: Any, *args: object) -> Any:
        what = self._what
        subject = Subject("a remote buffer", "actor", what.owner, Extent((), ()), {what.address: 0})
        try:
            return (await invoke(self._node, subject, function, what.id, *args))[0]
        except ActorError as error:
            if isinstance(error.exception, trio.BrokenResourceError):
                raise error.exception from None
            raise

    @classmethod
    def _accepts_(cls, value: object) -> bool:
        return isinstance(value, cls)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (self._node.identity.home, self._what)

    def __repr__(self) -> str:
        what = self._what
        return f"<RemoteBuffer of {what.owner}: {what.dtype} {what.shape}>"


def _load(home: str, what: _Description) -> RemoteBuffer:
    buffer = object.__new__(RemoteBuffer)
    buffer._node, buffer._what, buffer._dropped = adopting_node(home, "remote buffer"), what, False
    return buffer


def _require_tensor(value: object) -> None:
    if not isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):
        raise TypeError(f"a remote buffer works with torch tensors, not {type(value).__name__}")


def _offers(node: Node) -> weakref.WeakValueDictionary[int, _Offer]:
    offers: weakref.WeakValueDictionary[int, _Offer] = node.extensions.setdefault(
        RemoteBuffer, weakref.WeakValueDictionary()
    )
    return offers


def _read(buffer_id: int) -> Tensor:
    if (offer := _offers(current_node()).get(buffer_id)) is None:
        raise trio.BrokenResourceError("the remote buffer was dropped, or its owner has ended")
    return offer.tensor.detach()


def _write(buffer_id: int, values: Tensor) -> None:
    _read(buffer_id).copy_(values)


def _drop(buffer_id: int, node: Node | None = None) -> None:
    if (offer := _offers(node or current_node()).get(buffer_id)) is not None:
        offer.owner.belongings.pop(buffer_id, None)
