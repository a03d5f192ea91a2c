"""What becomes of a torch op in the controller: it is planned, queued, and answered at once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from .._wire.payload import dumps_inline
from . import _numbers, _replay
from ._kernels import CACHE_SIZE
from ._layout import Layout
from ._shapes import Argument, Plan, Traits, make_plan, traits_of
from ._tensor import DistributedTensor, common_mesh, issue, mixes_local, needs_data, wrap

if TYPE_CHECKING:
    from ._mesh import DeviceMesh

_aten = torch.ops.aten
_DETACH = _aten.detach.default
_EMPTY_LIKE = _aten.empty_like.default
_LIFT = _aten.lift_fresh.default
_ZEROS_WITHOUT_MEMORY = _aten._efficientzerotensor.default
_NUMBERS = frozenset({bool, int, float, complex})
_LOCAL = (Tensor, torch.Generator, torch.UntypedStorage)

_plans: dict[tuple[Any, ...], Plan | None] = {}


class _Call:
    """One pass over an op's arguments gives its cache key, its tensors and its form on the wire."""

    __slots__ = ("args", "inputs", "key", "kwargs", "strangers")

    def __init__(self, traits: Traits, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.key: list[Any] = [traits, torch.get_default_dtype(), *kwargs]
        self.inputs: list[DistributedTensor] = []
        self.strangers: list[object] = []
        self.args = self._lower(args, traits.by_type.values())
        self.kwargs = kwargs
        if kwargs:
            lowered = self._lower(kwargs.values(), map(traits.by_type.__getitem__, kwargs))
            self.kwargs = dict(zip(kwargs, lowered, strict=True))

    def _lower(self, args: Iterable[Any], rules: Iterable[bool]) -> list[Any]:
        key = self.key
        lowered = []
        for arg, by_type in zip(args, rules, strict=False):
            kind = type(arg)
            if kind is DistributedTensor:
                self.inputs.append(arg)
                key.append(arg._handle.layout)
                arg = (arg._handle.id,)
            elif kind in _NUMBERS:
                key.append(kind if by_type else (kind, arg))
            elif kind is list:
                key.append(len(arg))
                arg = self._lower(arg, [by_type] * len(arg))
            elif isinstance(arg, _LOCAL):
                self.strangers.append(arg)
            else:
                key.append(arg)
            lowered.append(arg)
        return lowered


def dispatch(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], active: DeviceMesh | None
) -> Any:
    """An op runs where its tensors are. One that has none runs on the active mesh."""
    if torch.is_inference_mode_enabled() and op.is_view and not args[0].is_inference():
        with torch.inference_mode(False):  # a view shares its base's version counter
            return dispatch(op, args, kwargs, active)
    if op is _DETACH and type(args[0]) is DistributedTensor:
        return wrap(args[0]._handle)
    if op is _ZEROS_WITHOUT_MEMORY:  # which crash the ops that a dispatch mode runs on them
        op = _aten.zeros.default
    traits = traits_of(op)
    call = _Call(traits, args, kwargs)
    if call.inputs:
        mesh = common_mesh(traits.name, call.inputs)
    elif active is not None and _is_factory(traits, call):
        mesh = active
    else:
        return _run_locally(op, args, kwargs, active)
    if call.strangers:
        args, kwargs = _adopt_strangers(traits, args, kwargs, mesh)
        call = _Call(traits, args, kwargs)
    plan = _plan(op, args, kwargs, tuple(call.key))
    if plan is None:
        if _numbers.are_known(call.inputs) and not traits.makes_tensors:
            return _numbers.evaluate(op, args, kwargs)
        raise needs_data(traits.name if traits.makes_tensors else f"{traits.name} (as in .item())")
    if plan.reshaped:
        return _reshape(traits, plan, args, kwargs, call.inputs)
    draw = _prepare_draw(traits, args, kwargs, mesh) if traits.is_seeded else None
    result = _issue(traits, plan, call, mesh, draw)
    if plan.is_arithmetic or plan.is_view or plan.written:
        _numbers.follow(op, args, kwargs, plan, call.inputs, result)
    return result


def _plan(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], key: tuple[Any, ...]
) -> Plan | None:
    try:
        return _plans[key]
    except KeyError:
        pass
    if len(_plans) >= CACHE_SIZE:
        _plans.clear()
    plan = _plans[key] = make_plan(op, args, kwargs)
    return plan


def _issue(traits: Traits, plan: Plan, call: _Call, mesh: DeviceMesh, draw: int | None) -> Any:
    inputs = call.inputs
    written = [inputs[index]._handle for index in plan.written]
    verb = ("op",) if draw is None else ("replay", draw)
    operands = plan.kernel, call.args, call.kwargs
    made = issue(mesh, traits.name, *verb, *operands, outputs=plan.outputs, written=written)
    return _build(plan.result, inputs, iter(made))


def _build(template: Any, inputs: Sequence[Tensor], made: Iterator[Tensor]) -> Any:
    kind = type(template)
    if kind is Layout:
        return next(made)
    if kind is Argument:
        return inputs[template.index]
    if kind is list or kind is tuple:
        return kind([_build(item, inputs, made) for item in template])
    return template


def _reshape(
    traits: Traits,
    plan: Plan,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    inputs: Sequence[DistributedTensor],
) -> Any:
    """Issue an op such as ``t_()``, which changes the layout of a tensor that exists."""
    _numbers.forget(inputs)
    for index, _ in plan.reshaped:  # detached tensors share a handle, and must not change with it
        inputs[index]._handle = dispatch(_aten.alias.default, [inputs[index]], {}, None)._handle
    result = _issue(traits, plan, _Call(traits, args, kwargs), inputs[0].mesh, None)
    for index, layout in plan.reshaped:
        tensor = inputs[index]
        tensor._handle.layout = layout
        tensor.data = wrap(tensor._handle)
    return result


def _is_factory(traits: Traits, call: _Call) -> bool:
    device = call.kwargs.get("device")
    has_tensors = any(isinstance(stranger, Tensor) for stranger in call.strangers)
    return traits.makes_tensors and not has_tensors and (device is None or device.type != "meta")


def _run_locally(
    op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], active: DeviceMesh | None
) -> Any:
    """Run an op on local tensors, unless it is a factory that only looks like one."""
    if active is not None and op is _LIFT:
        return _from_data(args[0], active)
    if active is not None and op is _EMPTY_LIKE and args[0].is_meta:  # as in Module.to_empty
        model = op(*args, **kwargs | {"device": args[0].device})
        options = {"dtype": model.dtype, "device": kwargs.get("device") or model.device}
        geometry = list(model.shape), list(model.stride())
        return dispatch(_aten.empty_strided.default, geometry, options, active)
    return op(*args, **kwargs)


def _from_data(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    """What ``torch.tensor(data)`` gives."""
    if tensor.is_meta:
        return tensor
    if tensor.dim() or not tensor.is_cpu:
        return upload([tensor], mesh)[0]
    number: Tensor = dispatch(
        _aten.full.default, ([], tensor.item()), {"dtype": tensor.dtype}, mesh
    )
    return number


def upload(tensors: Sequence[Tensor], mesh: DeviceMesh) -> list[DistributedTensor]:
    layouts = [Layout.of_copy(tensor) for tensor in tensors]
    snapshot = dumps_inline([tensor.detach() for tensor in tensors])
    made = issue(mesh, "copying data to the mesh", "load", snapshot, layouts, outputs=layouts)
    for tensor, twin in zip(tensors, made, strict=True):
        if tensor.is_cpu and not tensor.dim():  # such as the step count in a saved optimizer
            twin._handle.value = tensor.detach().clone()
    return made


def _adopt_strangers(
    traits: Traits, args: Sequence[Any], kwargs: dict[str, Any], mesh: DeviceMesh
) -> tuple[Sequence[Any], dict[str, Any]]:
    """As between devices, only a single number on the CPU may be read from anywhere."""

    def adopt(name: str, arg: Any) -> Any:
        if type(arg) is list:
            return [adopt(name, item) for item in arg]
        if isinstance(arg, torch.Generator):
            raise TypeError(
                f"{traits.name} got a generator that is in the controller:"
                " leave it out, and seed the ranks with mesh.manual_seed()"
            )
        if isinstance(arg, torch.UntypedStorage):
            raise TypeError(
                f"{traits.name} cannot give a distributed tensor a storage of the controller's:"
                " call torch.load inside `with no_mesh.activate():`, and then mesh.replicate()"
            )
        if not isinstance(arg, Tensor) or type(arg) is DistributedTensor:
            return arg
        if arg.dim() or not arg.is_cpu or arg.requires_grad or name in traits.written:
            raise mixes_local(traits.name, arg)
        return _from_data(arg, mesh)

    return list(map(adopt, traits.names, args)), {
        name: adopt(name, kwargs[name]) for name in kwargs
    }


def _prepare_draw(
    traits: Traits, args: Sequence[Any], kwargs: dict[str, Any], mesh: DeviceMesh
) -> int | None:
    """Return the name of the earlier draw that this random op is to repeat, if there is one."""
    if "backward" in traits.name:
        return None
    if "dropout_p" in traits.names and not traits.bind(args, kwargs).get("dropout_p"):
        return None
    engine = mesh._engine
    if _replay.is_recomputing():
        return engine.draws.recall(traits.name)
    if _replay.may_be_recomputed():
        engine.outbox.put((mesh.region.ranks, "remember", engine.draws.record()))
    return None
