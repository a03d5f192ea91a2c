"""The tensor that the controller holds: a layout and a name for one shard on each rank."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self, final

import torch
import trio
from torch import Tensor

from .._shape._region import Selection
from ._collectives import Reduction
from ._layout import Layout
from ._routes import Dims

if TYPE_CHECKING:
    from ._mesh import DeviceMesh
    from ._movement import TensorSlice

_DATA: Any = vars(torch._C.TensorBase)["data"]
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_ARITHMETIC = (
    *("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow"),
    *("and", "or", "xor", "lshift", "rshift"),
)


def needs_data(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} needs the values of a distributed tensor, which are on the ranks:"
        " get them with `await fetch_shard(tensor)`, or use them there in a @remote function;"
        " local work, such as a DataLoader, goes inside `with no_mesh.activate():`"
    )


def mixes_local(what: str, local: Tensor) -> TypeError:
    return TypeError(
        f"{what} mixes distributed tensors with a local one of shape {tuple(local.shape)}:"
        " make it inside `with mesh.activate():` or copy it there with mesh.replicate();"
        " for local work, use `with no_mesh.activate():`"
    )


class Handle:
    """Keeps one shard alive on each rank of a mesh."""

    __slots__ = ("id", "layout", "mesh", "value")

    def __init__(self, mesh: DeviceMesh, shard_id: int, layout: Layout) -> None:
        self.mesh = mesh
        self.id = shard_id
        self.layout = layout
        self.value: Tensor | None = None
        """A copy of the shards, if they are one number that the controller supplied."""

    @trio.lowlevel.enable_ki_protection  # a finalizer would swallow the KeyboardInterrupt
    def __del__(self) -> None:
        mesh = self.mesh
        mesh._engine.outbox.put_later((mesh._region.ranks, "free", self.id))


@final
class DistributedTensor(Tensor):
    """One tensor on each rank of a `DeviceMesh`. Its shape is that of each of these shards."""

    _handle: Handle

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _dispatch.dispatch(op, args, kwargs or {}, None)

    @property
    def mesh(self) -> DeviceMesh:
        return self._handle.mesh

    def reduce(
        self, dims: Dims, reduction: Reduction = "sum", scatter: bool = False
    ) -> DistributedTensor:
        """Combine the shards along dimensions of the mesh, and give each rank the result.

        Args:
            reduction: ``"stack"`` lines the shards up in a new first dimension. The others work
                element by element.
            scatter: Give the rank at position ``i`` only the result for row ``i`` of the shards,
                which must have one row for each rank that takes part.
        """
        return _movement.reduce(self, dims, reduction, scatter)

    def reduce_(self, dims: Dims, reduction: Reduction = "sum") -> Self:
        """`reduce` in place, which saves a copy."""
        _movement.reduce_in_place(self, dims, reduction)
        return self

    def slice_mesh(self, /, **dims: Selection) -> TensorSlice:
        """Choose the shards that `to_mesh` sends, as `DeviceMesh.slice` chooses ranks."""
        return _movement.TensorSlice(self, self.mesh.slice(**dims))

    def to_mesh(self, mesh: DeviceMesh) -> DistributedTensor:
        """Copy each shard to the ranks of `mesh` that have the same coordinates, by name."""
        return self.slice_mesh().to_mesh(mesh)

    def backward(self, *args: Any, **kwargs: Any) -> None:
        # Some of torch's derivatives make tensors from nothing, which have to land on this mesh.
        with self.mesh.activate():
            super().backward(*args, **kwargs)  # type: ignore[no-untyped-call]

    @property
    def data(self) -> Tensor:
        data: Tensor = _DATA.__get__(self)
        return data

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, DistributedTensor):
            raise TypeError("the data of a distributed tensor cannot be a local tensor")
        with torch._C._DisableTorchDispatch():
            _DATA.__set__(self, other)
        self._handle = other._handle

    def tolist(self) -> Any:
        return self.item() if not self.dim() else _refuse("tolist()")

    def numpy(self, *, force: bool = False) -> NoReturn:
        _refuse("numpy()")

    def __dlpack__(self, *args: Any, **kwargs: Any) -> NoReturn:
        _refuse("__dlpack__()")

    def __reduce_ex__(self, protocol: object) -> Any:
        _refuse("pickling")

    def _escort_(self, *call: Any) -> object:
        """The hook by which the arguments of an endpoint may hold distributed tensors."""
        from ._actors import escort

        return escort(*call)

    def __copy__(self) -> Tensor:
        twin = self.detach().requires_grad_(self.requires_grad)
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        attributes = {name: value for name, value in vars(self).items() if name != "_handle"}
        vars(twin).update(copy.deepcopy(attributes, memo))
        if self.is_leaf and not isinstance(self, torch.nn.Parameter):
            twin.grad = copy.deepcopy(self.grad, memo)
        return twin

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"DistributedTensor({self._handle.layout}, mesh={self.mesh.extent})"


def _explaining(name: str) -> Callable[[DistributedTensor, object], object]:
    """Torch's operators turn a TypeError into NotImplemented, and so ``==`` into False."""
    inherited = getattr(Tensor, name)

    def operator(self: DistributedTensor, other: object) -> object:
        result = inherited(self, other)
        if result is NotImplemented and isinstance(other, Tensor):
            if not isinstance(other, DistributedTensor):
                raise mixes_local(name, other)
            common_mesh(name, [self, other])
        return result

    return operator


for _name in [*_COMPARISONS, *_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC)]:
    setattr(DistributedTensor, f"__{_name}__", _explaining(f"__{_name}__"))


def _refuse(what: str) -> NoReturn:
    raise needs_data(what)


def wrap(handle: Handle) -> DistributedTensor:
    layout = handle.layout
    shape, strides, offset, dtype, device, conjugate, negative = layout
    tensor = Tensor._make_wrapper_subclass(
        DistributedTensor, shape, strides, offset, dtype=dtype, device=device
    )
    if conjugate or negative:
        layout.mark(tensor)
    tensor._handle = handle
    return tensor


def issue(
    mesh: DeviceMesh,
    what: str,
    verb: str,
    *operands: object,
    outputs: Sequence[Layout] = (),
    written: Sequence[Handle] = (),
    alone: bool = False,
) -> list[DistributedTensor]:
    """Have the ranks of `mesh` run an instruction that makes new shards or writes to old ones."""
    engine, region = mesh._engine, mesh._region
    ids = [next(engine.numbers) for _ in outputs]
    targets = [handle.id for handle in written]
    instruction = (region.ranks, verb, engine.origin(what), ids, targets, *operands)
    if alone:
        engine.outbox.put_alone(instruction, region)
    else:
        engine.outbox.put(instruction)
    return [wrap(Handle(mesh, *pair)) for pair in zip(ids, outputs, strict=True)]


def common_mesh(what: str, tensors: Sequence[DistributedTensor]) -> DeviceMesh:
    mesh = tensors[0]._handle.mesh
    for tensor in tensors:
        if (other := tensor._handle.mesh) is not mesh and other != mesh:
            raise TypeError(
                f"{what} got tensors on different meshes, {mesh} and {other}:"
                " move one with to_mesh(), and make new ones with the right mesh active"
            )
    return mesh


def refuse_gradients(what: str, tensors: Sequence[Tensor]) -> None:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        raise RuntimeError(
            f"gradients do not flow through {what}: detach() its argument,"
            " or call it from a torch.autograd.Function"
        )


# Each of these needs the class above.
from . import _dispatch, _movement  # noqa: E402
