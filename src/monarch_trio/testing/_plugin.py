"""Fixtures for pytest-trio. Every pytest loads this, so the extra's packages are imported late."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any

import pytest
import trio

from .._mesh.host_mesh import HostMesh
from ._simulation import Simulation, current_simulation


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("monarch_trio").addoption(
        "--simulation-seed",
        type=int,
        metavar="N",
        help="the seed of every simulated test, in place of its own",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "cluster(hosts=None, settings=None, seed=0, faults=(), time_limit=3600): "
        "what monarch_trio's fixtures open; the last three are for simulated hosts",
    )


def _options(request: pytest.FixtureRequest) -> dict[str, Any]:
    options: dict[str, Any] = {"hosts": None, "settings": None, "seed": 0}
    for marker in reversed(list(request.node.iter_markers("cluster"))):
        if marker.args:
            raise TypeError("the cluster marker takes keywords only, as in cluster(hosts=2)")
        options |= marker.kwargs
    if (seed := request.config.getoption("--simulation-seed")) is not None:
        options["seed"] = seed
    return options


@pytest.fixture
def no_leaked_processes() -> Iterator[None]:
    """Fail if a process that the test started, however indirectly, outlives it."""
    from ._leaks import watching_for_leaks

    with watching_for_leaks() as leaks:
        yield
    if leaks:
        pytest.fail("\n  ".join(["the test left processes behind:", *leaks]), pytrace=False)


@pytest.fixture
def simulation(request: pytest.FixtureRequest) -> Simulation:
    """Run the async test in a `Simulation`, where every `HostMesh.local` is simulated too."""
    if request.node.get_closest_marker("trio") is None or hasattr(request.function, "hypothesis"):
        raise RuntimeError(
            "simulated hosts are for an async test under pytest-trio (set trio_mode = true); "
            "in a plain test or under @given, call Simulation(...).run(program)"
        )
    options = _options(request)
    made = Simulation(**options)
    replay = f"pytest {request.node.nodeid!r} --simulation-seed={options['seed']}"

    def run(
        test: Callable[[], Awaitable[object]],
        clock: trio.abc.Clock | None,
        instruments: Sequence[trio.abc.Instrument],
    ) -> object:
        if clock is not None:
            raise RuntimeError(
                "a simulation has a virtual clock of its own; drop the clock fixture"
            )
        return made._execute(test, lambda: replay, instruments)

    request.node.add_marker(pytest.mark.trio(run=run), append=False)
    return made


@pytest.fixture(params=["real", "simulated"])
def mesh_backend(request: pytest.FixtureRequest) -> str:
    """Run the test twice: with real processes, and in a simulation."""
    backend: str = request.param
    request.getfixturevalue("no_leaked_processes" if backend == "real" else "simulation")
    return backend


def _open(request: pytest.FixtureRequest, backend: str) -> AbstractAsyncContextManager[HostMesh]:
    if backend == "simulated":
        return current_simulation()._open_hosts()
    options = _options(request)
    Simulation(**options)  # a misspelt option is an error here too
    return HostMesh.local(options["hosts"], settings=options["settings"])


@pytest.fixture
async def real_hosts(
    request: pytest.FixtureRequest, no_leaked_processes: None
) -> AsyncIterator[HostMesh]:
    """A `HostMesh` of real processes on this machine."""
    async with _open(request, "real") as mesh:
        yield mesh


@pytest.fixture
async def simulated_hosts(
    request: pytest.FixtureRequest, simulation: Simulation
) -> AsyncIterator[HostMesh]:
    """A simulated `HostMesh`."""
    async with _open(request, "simulated") as mesh:
        yield mesh


@pytest.fixture
async def hosts(request: pytest.FixtureRequest, mesh_backend: str) -> AsyncIterator[HostMesh]:
    """`real_hosts` and `simulated_hosts` in turn."""
    async with _open(request, mesh_backend) as mesh:
        yield mesh
