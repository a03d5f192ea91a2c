"""What can be made to go wrong. The ``repr`` of a fault is the code that makes it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import attrs
from attrs.validators import ge, gt, instance_of

if TYPE_CHECKING:
    from ._world import SimulatedWorld

Machine: TypeAlias = int | Literal["controller"]
"""The rank of a host, or the controller's own machine."""

_COUNT: Any = [instance_of(int), ge(0)]


def machine_name(machine: Machine) -> str:
    return machine if isinstance(machine, str) else f"host{machine}"


@attrs.frozen(repr=False, slots=False)
class Fault:
    """The base of all faults.

    Attributes:
        at: How many steps pass before it strikes. A step is one message that a proc or the
            controller sends or receives, and a fault strikes just before a step.
    """

    at: int = attrs.field(default=0, kw_only=True, validator=_COUNT)

    @property
    def _machines(self) -> tuple[Machine, ...]:
        return ()

    def _strike(self, world: SimulatedWorld) -> None:
        raise NotImplementedError

    def __repr__(self) -> str:
        fields = sorted(attrs.fields(type(self)), key=lambda f: (f.kw_only, f.name == "at"))
        shown = [
            f"{field.name}={value!r}" if field.kw_only else repr(value)
            for field in fields
            if (value := getattr(self, field.name)) != field.default
        ]
        return f"{type(self).__name__}({', '.join(shown)})"


@attrs.frozen(repr=False, slots=False)
class LastingFault(Fault):
    seconds: float = attrs.field(default=math.inf, kw_only=True, validator=gt(0))
    """How long it lasts. By default, until `Simulation.undo`."""

    @property
    def _site(self) -> object:
        """Equal for faults that one `_undo` would end together."""
        return type(self), frozenset(self._machines)

    def _undo(self, world: SimulatedWorld) -> None:
        raise NotImplementedError


@attrs.frozen(repr=False, slots=False)
class KillProc(Fault):
    """SIGKILL for one proc, if any is running.

    Attributes:
        index: Counts round the living procs, by the age of their mesh and then by rank.
        mesh: Count only the procs of the proc meshes of this name.
    """

    index: int = attrs.field(validator=_COUNT)
    mesh: str | None = attrs.field(default=None, kw_only=True)

    def _strike(self, world: SimulatedWorld) -> None:
        if procs := [each for each in world.living_procs() if self.mesh in (None, each.name)]:
            procs[self.index % len(procs)].kill()
        else:
            world.note(f"{self!r} finds no proc to kill")


@attrs.frozen(repr=False, slots=False)
class KillController(Fault):
    """SIGKILL for the program itself. The run returns None, if its hosts clean up after it."""

    def _strike(self, world: SimulatedWorld) -> None:
        world.controller.kill()


@attrs.frozen(repr=False, slots=False)
class CrashHost(LastingFault):
    """A host dies with its procs, and after ``seconds`` starts again with a fresh daemon.

    Attributes:
        silently: As by a power cut. Otherwise its peers see their connections reset.
    """

    host: int = attrs.field(validator=_COUNT)
    silently: bool = attrs.field(default=False, kw_only=True)

    @property
    def _machines(self) -> tuple[Machine, ...]:
        return (self.host,)

    def _strike(self, world: SimulatedWorld) -> None:
        world.crash(machine_name(self.host), silently=self.silently)

    def _undo(self, world: SimulatedWorld) -> None:
        world.boot(machine_name(self.host))


@attrs.frozen(repr=False, slots=False)
class _Between(Fault):
    a: Machine
    b: Machine = attrs.field()

    @b.validator
    def _is_another_machine(self, _: object, b: Machine) -> None:
        if b == self.a:
            raise ValueError(f"{self!r}: a link is between two different machines")

    @property
    def _machines(self) -> tuple[Machine, ...]:
        return self.a, self.b

    @property
    def _names(self) -> tuple[str, str]:
        return machine_name(self.a), machine_name(self.b)


@attrs.frozen(repr=False, slots=False)
class DropConnection(_Between):
    """The connections between machines ``a`` and ``b`` break, losing what is in flight.

    Attributes:
        silently: Neither end is told.
    """

    silently: bool = attrs.field(default=False, kw_only=True)

    def _strike(self, world: SimulatedWorld) -> None:
        world.internet.drop(*self._names, silently=self.silently)


@attrs.frozen(repr=False, slots=False)
class Partition(_Between, LastingFault):
    """Nothing passes between machines ``a`` and ``b`` for ``seconds``."""

    def _strike(self, world: SimulatedWorld) -> None:
        world.internet.partition(*self._names)

    def _undo(self, world: SimulatedWorld) -> None:
        world.internet.repair(*self._names)


@attrs.frozen(repr=False, slots=False)
class Hold(_Between, LastingFault):
    """What machine ``a`` sends to ``b`` is kept back for ``seconds``, and then arrives."""

    @property
    def _site(self) -> object:
        return Hold, self._machines

    def _strike(self, world: SimulatedWorld) -> None:
        world.internet.hold(*self._names)

    def _undo(self, world: SimulatedWorld) -> None:
        world.internet.release(*self._names)


@attrs.frozen(repr=False, slots=False)
class Slow(_Between, LastingFault):
    """The link between machines ``a`` and ``b`` is slow for ``seconds``.

    Attributes:
        latency: In seconds, each way.
        bandwidth: In bytes a second.
    """

    latency: float = attrs.field(default=0.0, kw_only=True, validator=ge(0))
    bandwidth: float = attrs.field(default=math.inf, kw_only=True, validator=gt(0))

    def _strike(self, world: SimulatedWorld) -> None:
        world.internet.slow(*self._names, latency=self.latency, bandwidth=self.bandwidth)

    def _undo(self, world: SimulatedWorld) -> None:
        world.internet.slow(*self._names)


def check_fits(fault: Fault, hosts: int | None) -> None:
    if not isinstance(fault, Fault):
        raise TypeError(f"expected a fault, such as KillProc(0, at=10), got {fault!r}")
    for machine in fault._machines:
        if machine != "controller" and machine not in range(hosts or 0):
            raise ValueError(
                f"{fault!r}: a machine is 'controller' or the rank of a host, "
                f"and this simulation has hosts={hosts}"
            )
