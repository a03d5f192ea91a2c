"""What the view shows. These are its JSON documents, field for field."""

from typing import Literal, TypeAlias

from msgspec import Struct

State: TypeAlias = Literal[
    "starting", "idle", "busy", "stuck", "restarting", "stopping", "stopped", "failed", "unknown"
]
HostState: TypeAlias = Literal["up", "silent", "lost", "stopped"]


class Mesh(Struct):
    id: str
    kind: Literal["host", "proc", "actor"]
    name: str
    dimensions: list[tuple[str, int]]
    class_name: str | None = None


class Member(Struct):
    """One rank of the mesh whose id is ``mesh``."""

    id: str
    mesh: str
    rank: int
    label: str


class Running(Struct):
    endpoint: str
    seconds: float


class EndpointStatistics(Struct):
    name: str
    calls: int
    errors: int
    total_seconds: float
    median_seconds: float
    p99_seconds: float
    longest_seconds: float
    histogram: list[tuple[float, int]]
    """Bounds in seconds, each with the number of calls that took less."""
    last_error: str | None


class Actor(Member):
    state: State
    restarts: int = 0
    queue_depth: int | None = None
    running: list[Running] = []
    endpoints: list[EndpointStatistics] = []


class Proc(Member):
    state: State
    pid: int | None = None
    restarts: int = 0
    memory_bytes: int | None = None
    cpu_seconds: float | None = None
    cpu_percent: float | None = None
    stuck_seconds: float | None = None
    last_exit: str | None = None
    actors: list[Actor] = []


class Host(Member):
    name: str
    state: HostState
    procs: list[Proc]


class Wait(Struct):
    """Calls that await replies or, without an endpoint, a sender that awaits room in queues."""

    waiter: str
    targets: list[str]
    endpoint: str | None
    calls: int
    seconds: float | None
    exclusive: bool
    """The waiter can start no other message meanwhile, and has no deadline."""


class Failure(Struct):
    id: str
    seconds_ago: float
    headline: str
    details: str


class Status(Struct):
    meshes: list[Mesh] = []
    controllers: list[Proc] = []
    hosts: list[Host] = []
    waits: list[Wait] = []
    failures: list[Failure] = []
    telemetry_url: str | None = None

    @property
    def procs(self) -> list[Proc]:
        return [*self.controllers, *(proc for host in self.hosts for proc in host.procs)]

    @property
    def members(self) -> dict[str, Proc | Actor]:
        actors = {actor.id: actor for proc in self.procs for actor in proc.actors}
        return {proc.id: proc for proc in self.procs} | actors


class Frame(Struct, frozen=True):
    file: str
    line: int
    function: str
    source: str
    internal: bool
    """It belongs to this package, Trio or the like."""


class Stack(Struct):
    proc: str
    kind: Literal["task", "thread"]
    name: str
    frames: list[Frame]
    """Outermost first."""


def actor_id(mesh: int, address: str) -> str:
    return f"{mesh:x}@{address}"
