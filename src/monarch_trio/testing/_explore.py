"""Searches schedules and faults for a run that fails."""

from collections.abc import Awaitable, Callable, Iterable

from .._errors import ActorError, MeshFailure
from .._mesh.host_mesh import HostMesh
from .._settings import Settings
from ._faults import Fault
from ._simulation import Simulation


def explore(
    program: Callable[[HostMesh], Awaitable[object]],
    hosts: int | None = 2,
    *,
    kinds: Iterable[type[Fault]] | None = None,
    max_faults: int = 3,
    runs: int = 200,
    tolerate: type[Exception] | tuple[type[Exception], ...] = MeshFailure,
    settings: Settings | None = None,
    seed: int = 0,
) -> None:
    """Run a program under many schedules and fault plans, and raise its smallest failure.

    A first run has no faults and must succeed. It shows over how many steps to spread them.

    Args:
        hosts: As for `Simulation`.
        kinds: The classes of fault to try. The default is all but `KillController`.
        tolerate: What the program, or an endpoint that it calls, may raise in a run in which a
            fault has struck. No policy covers a death while a mesh starts or stops, so the default
            is `MeshFailure`.
        seed: Of the search as a whole.
    """
    import hypothesis

    from . import strategies

    rehearsal = Simulation(hosts, settings=settings)
    rehearsal.run(program)
    steps = rehearsal.statistics().steps
    plans = strategies.fault_plans(hosts, steps=steps, kinds=kinds, max_faults=max_faults)

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=runs,
        deadline=None,
        database=None,
        print_blob=False,
        report_multiple_bugs=False,
        verbosity=hypothesis.Verbosity.quiet,
        phases=(hypothesis.Phase.generate, hypothesis.Phase.shrink),
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(plans, strategies.seeds())
    def attempt(faults: list[Fault], schedule: int) -> None:
        simulation = Simulation(hosts, seed=schedule, faults=faults, settings=settings)
        try:
            simulation.run(program)
        except Exception as error:
            if not (simulation.statistics().faults and _comes_down_to(error, tolerate)):
                raise

    attempt()


def _comes_down_to(
    error: BaseException, kinds: type[Exception] | tuple[type[Exception], ...]
) -> bool:
    if isinstance(error, kinds):
        return True
    if isinstance(error, BaseExceptionGroup):
        return all(_comes_down_to(each, kinds) for each in error.exceptions)
    return isinstance(error, ActorError) and _comes_down_to(error.exception, kinds)
