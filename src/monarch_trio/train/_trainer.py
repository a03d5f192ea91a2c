"""What the user writes: a class that builds a model and takes a step."""

from collections.abc import Callable, Mapping
from typing import Any, Concatenate, Generic, ParamSpec, SupportsFloat, TypeVar

from .. import Actor, ValueMesh
from .._runtime.interface import is_async

P = ParamSpec("P")
R = TypeVar("R")


class Trainer(Actor):
    """One rank of a training run.

    The constructor runs inside the process group, with the random generators seeded. Whatever it
    and `step` keep in attributes is the state that checkpoints hold. Endpoints, which must be plain
    ``def``, are for looking at that state; a method that changes it is marked `recorded`.
    """

    def step(self, number: int) -> Mapping[str, SupportsFloat] | None:
        """Take the step that has this number, counted from 1, and return its metrics."""
        raise NotImplementedError


class Recorded(Generic[P, R]):
    """A `recorded` method. On a trainer it is an ordinary method."""

    def __init__(self, function: Callable[Concatenate[Any, P], R]) -> None:
        self.function = function

    def __get__(self, instance: object, owner: type | None = None) -> "Recorded[P, R]":
        return self if instance is None else self.function.__get__(instance, owner)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    async def call(self, *args: P.args, **kwargs: P.kwargs) -> ValueMesh[R]:
        """Run the method on every rank. If cancelled, it runs on all of them or on none."""
        raise TypeError(f"call {self.function.__name__}() through the `trainers` of a run")


def recorded(function: Callable[Concatenate[Any, P], R]) -> Recorded[P, R]:
    """Mark a method through which the loop's body changes the training, as by a new learning rate.

    Its calls are kept with the checkpoints, and made again at the same steps after a recovery.
    """
    if is_async(function):
        raise TypeError(f"the recorded method {function.__name__}() must be a plain def")
    return Recorded(function)
