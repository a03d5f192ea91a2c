"""What a trainer's state is: the attributes that can be saved, and how each kind is put back."""

import contextlib
import copy
import io
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ._data import Batches
from ._errors import CheckpointError
from ._random import random_state, set_random_state
from ._values import Values, is_stateful

_GENERATORS = torch.Generator, random.Random, np.random.Generator, np.random.RandomState
# After a forward pass without gradients, DDP would leave out the next broadcast of its buffers.
_MODES = "training", "require_forward_param_sync"
_DIFFERENCES_SHOWN = 3


def _parts_within(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if is_stateful(value) or isinstance(value, _GENERATORS):
        yield name, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parts_within(f"{name}.{key}", item)
    elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        yield name, value


def _unwrapped(module: Any) -> nn.Module:
    """Leave out DDP and torch.compile, so that a checkpoint does not depend on either."""
    if isinstance(module, DistributedDataParallel):
        return _unwrapped(module.module)
    inner = module._modules.get("_orig_mod")
    return module if inner is None else _unwrapped(inner)


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _state_of(part: Any) -> Any:
    match part:
        case nn.Module():
            return _unwrapped(part).state_dict()
        case torch.Tensor():
            return part.detach()
        case torch.Generator() | np.random.RandomState():
            return part.get_state()
        case random.Random():
            return part.getstate()
        case np.random.Generator():
            return part.bit_generator.state
    return part.state_dict()


def _load(part: Any, state: Any) -> None:
    match part:
        case nn.Module():
            _unwrapped(part).load_state_dict(state)
        case torch.Tensor():
            part.detach().copy_(state)
        case torch.Generator() | np.random.RandomState():
            part.set_state(state)
        case random.Random():
            part.setstate(state)
        case np.random.Generator():
            part.bit_generator.state = state
        case _:
            part.load_state_dict(state)


def _outline(parts: dict[str, Any]) -> dict[str, str]:
    """What must be the same for a checkpoint to fit, in words for an error message."""

    def describe(tensor: object) -> str:
        if not isinstance(tensor, torch.Tensor):
            return "present"
        return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"

    outline: dict[str, str] = {}
    for name, part in parts.items():
        if isinstance(part, nn.Module):
            outline |= {f"{name}.{key}": describe(item) for key, item in _state_of(part).items()}
        elif isinstance(part, Optimizer):
            sizes = [len(group["params"]) for group in part.param_groups]
            outline[name] = f"{type(part).__name__} with groups of {sizes} parameters"
        else:
            outline[name] = describe(part)
    return outline


class State:
    """The state of a trainer that has just been constructed."""

    def __init__(self, attributes: dict[str, Any]) -> None:
        self._attributes = attributes
        self._values = Values(attributes)
        self._step = 0
        self._updated_in: dict[int, int] = {}
        self.updates = 0
        """The number of steps in which an optimizer made an update."""
        self._first_parts = self._find_parts(self._values.not_plain_at_first())
        for optimizer in self._first(Optimizer):
            self._updated_in[id(optimizer)] = 0
            optimizer.register_step_post_hook(self._note_update)

    def close(self) -> None:
        """Break the cycle through the hooks. A DataLoader freed in one waits 5 s per worker."""
        self._first_parts.clear()

    def _first(self, *kinds: type) -> list[Any]:
        return [part for part in self._first_parts.values() if isinstance(part, kinds)]

    def _submodules(self) -> list[nn.Module]:
        return [inner for module in self._first(nn.Module) for inner in module.modules()]

    def begin_step(self, number: int) -> None:
        self._step = number

    def _note_update(self, optimizer: Optimizer, *_: object) -> None:
        self.updates += self._step not in self._updated_in.values()
        self._updated_in[id(optimizer)] = self._step

    def is_warm(self) -> bool:
        """Whether DDP has seen enough to arrange its buckets as it will keep them.

        The arrangement decides the order in which gradients are added, and so their last bits.
        """
        wrappers = [m for m in self._submodules() if isinstance(m, DistributedDataParallel)]
        needed = max((1 + wrapper.static_graph for wrapper in wrappers), default=0)
        return (self.updates if self._updated_in else self._step) >= needed

    @staticmethod
    def _find_parts(attributes: dict[str, Any]) -> dict[str, Any]:
        parts: dict[str, Any] = {}
        for name in sorted(attributes):
            parts.update(_parts_within(name, attributes[name]))
        modules = [part for part in parts.values() if isinstance(part, nn.Module)]
        owned = {id(parameter) for module in modules for parameter in module.parameters()}
        for name, part in list(parts.items()):
            if isinstance(part, Optimizer):
                for index, parameter in enumerate(_parameters(part)):
                    if id(parameter) not in owned:
                        parts[f"{name}.parameter.{index}"] = parameter
        return parts

    def check_can_be_saved(self, parts: dict[str, Any] | None = None) -> None:
        for name, part in (self._first_parts if parts is None else parts).items():
            if isinstance(part, Iterator) and not is_stateful(part):
                raise CheckpointError(
                    f"self.{name} is an iterator whose position cannot be saved, so a resumed run "
                    "would start it again. Use Batches, or give it state_dict and load_state_dict"
                )

    def _unapplied_gradients(self, parts: dict[str, Any]) -> dict[str, list[Any]]:
        """The gradients of the optimizers that are still accumulating, over several steps."""
        return {
            name: [parameter.grad for parameter in _parameters(part)]
            for name, part in parts.items()
            if self._updated_in.get(id(part), self._step) != self._step
        }

    def capture(self) -> dict[str, Any]:
        """Return the state, whose tensors are the trainer's own and not copies."""
        changed, others = self._values.sort()
        parts = self._find_parts(others)
        self.check_can_be_saved(parts)
        return {
            "outline": _outline(parts),
            "parts": {name: _state_of(part) for name, part in parts.items()},
            "values": changed,
            "gradients": self._unapplied_gradients(parts),
            "random": random_state(),
        }

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Undo what the block does to plain attributes. `restore` undoes the rest."""
        first = self._values.copy()
        yield
        self._values.revert(first)

    def layouts(self) -> dict[str, Any]:
        """Tensors that show, in the form of `capture`, how each saved one is to be sharded."""
        parts = self._find_parts(self._values.sort()[1])
        states, gradients = {}, {}
        for name, part in parts.items():
            states[name] = _state_of(part)
            if isinstance(part, Optimizer):
                # It may have no state yet. What it will have is sharded like the parameters.
                gradients[name] = _parameters(part)
                states[name] = {"state": dict(enumerate(gradients[name]))}
        return {"parts": states, "values": dict(self._attributes), "gradients": gradients}

    def differences(self, saved: dict[str, Any]) -> str:
        """Say how the trainer that a state was captured from is unlike this one, if it is."""
        ours, theirs = _outline(self._find_parts(self._values.sort()[1])), saved["outline"]
        found = [
            f"{name} is {theirs.get(name, 'absent')} there and {ours.get(name, 'absent')} here"
            for name in ours | theirs
            if ours.get(name) != theirs.get(name)
        ]
        if (more := len(found) - _DIFFERENCES_SHOWN) > 0:
            found[_DIFFERENCES_SHOWN:] = [f"and {more} more"]
        return "; ".join(found)

    def release_memory(self) -> None:
        """Drop what `restore` replaces, so that the saved state fits on the device beside it."""
        for optimizer in self._first(Optimizer):
            optimizer.state.clear()
            optimizer.zero_grad()

    def restore(self, saved: dict[str, Any], step: int) -> None:
        for name, part in self._find_parts(self._values.sort()[1]).items():
            if name in saved["parts"]:  # or else it is a module with nothing to save
                _load(part, saved["parts"][name])
            if id(part) in self._updated_in and name not in saved["gradients"]:
                self._updated_in[id(part)] = step
            for index, gradient in enumerate(saved["gradients"].get(name, ())):
                _parameters(part)[index].grad = gradient
        self._step = step
        self._attributes.update(saved["values"])
        set_random_state(saved["random"])

    def _settings(self) -> list[str]:
        groups = (group for each in self._first(Optimizer) for group in each.param_groups)
        return [repr({key: group[key] for key in group if key != "params"}) for group in groups]

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Keep calls that no replay would repeat from changing the course of the training."""
        randomness, settings = random_state(), self._settings()
        modules = self._submodules()
        norms = [module for module in modules if isinstance(module, _NormBase)]
        parts = [*self._first(Batches, *_GENERATORS), *(b for n in norms for b in n.buffers())]
        states = copy.deepcopy([_state_of(part) for part in parts])
        modes = [
            (m, name, getattr(m, name)) for m in modules for name in _MODES if hasattr(m, name)
        ]
        yield
        set_random_state(randomness)
        for part, state in zip(parts, states, strict=True):
            _load(part, state)
        for module, name, value in modes:
            setattr(module, name, value)
        if self._settings() != settings:
            raise RuntimeError(
                f"an endpoint changed the optimizer's settings after step {self._step}, which a "
                "recovery would undo. Mark the method @recorded in place of @endpoint"
            )
