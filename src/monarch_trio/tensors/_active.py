"""Which mesh new tensors are made on. Torch keeps such state by thread, and we need it by task."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import trio
from torch.utils import _python_dispatch as modes

if TYPE_CHECKING:
    from ._mesh import DeviceMesh


class _Mode(modes.TorchDispatchMode):
    """Sees every op of one task, even those that have no distributed tensor to announce them."""

    def __init__(self, dispatch: Callable[..., Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.mesh: DeviceMesh | None = None
        self._dispatch = dispatch

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which spares each op a wrapper

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._dispatch(op, args, kwargs or {}, self.mesh)


class _Follower(trio.abc.Instrument):
    """Keeps a mode on torch's stack while the task that made it runs, and at no other time."""

    def __init__(self, mode: _Mode) -> None:
        self._mode = mode
        self._task = trio.lowlevel.current_task()
        self._above: list[modes.TorchDispatchMode] = []

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        if task is self._task:
            modes._push_mode(self._mode)
            while self._above:
                modes._push_mode(self._above.pop())

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        """Modes that the task entered later go too, so that they come back in the same order."""
        if task is self._task:
            while (mode := modes._pop_mode()) is not self._mode:
                self._above.append(mode)


def _current_mode() -> _Mode | None:
    stack = modes._get_current_dispatch_mode_stack()
    return next((mode for mode in stack if isinstance(mode, _Mode)), None)


def active_mesh() -> DeviceMesh | None:
    mode = _current_mode()
    return None if mode is None else mode.mesh


@contextlib.contextmanager
def activate(mesh: DeviceMesh | None, dispatch: Callable[..., Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        mode = _current_mode()
        if mode is None and mesh is not None:
            mode = _Mode(dispatch)
            if trio.lowlevel.in_trio_task():  # any other thread has torch's state to itself
                follower = _Follower(mode)
                trio.lowlevel.add_instrument(follower)
                stack.callback(trio.lowlevel.remove_instrument, follower)
            modes._push_mode(mode)
            stack.callback(modes._pop_mode)
        if mode is not None:
            stack.callback(setattr, mode, "mesh", mode.mesh)
            mode.mesh = mesh
        yield
