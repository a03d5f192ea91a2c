"""All that happened in a run. It is recorded raw, and read only afterwards."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .._inprocess.links import MemoryLink
from .._inprocess.process import TaskProcess
from .._wire import messages as wire


class Note(NamedTuple):
    time: float
    step: int
    text: str


class Transit(NamedTuple):
    """A message between two nodes, as it leaves the one or reaches the other."""

    time: float
    step: int
    process: TaskProcess
    arrived: bool
    source: str
    target: str
    lane: int
    frame: bytes
    message: Any


class History:
    def __init__(self) -> None:
        self.steps = 0
        self.first_step = 0
        """The step from which the plan counts."""
        self.closed = False
        self.notes: list[Note] = []
        self.processes: list[TaskProcess] = []
        self.frames: list[tuple[float, MemoryLink, TaskProcess, bytes, bool, Any]] = []

    def close(self) -> None:
        """What follows is the simulation's own tidying up."""
        self.closed = True

    def record(
        self, time: float, link: MemoryLink, frame: bytes, arrived: bool, handed: object
    ) -> None:
        self.steps += 1
        if not self.closed:
            self.frames.append((time, link, link.owner, frame, arrived, handed))

    def note(self, time: float, text: str) -> None:
        if not self.closed:
            self.notes.append(Note(time, self.steps, text))

    def on_start(self, time: float, process: TaskProcess) -> None:
        self.processes.append(process)
        if process.role == "proc":
            self.note(time, f"{process} starts on {process.machine}")

    def on_exit(self, time: float, process: TaskProcess) -> None:
        if process.role == "proc" or process.status:
            self.note(time, f"{process} {'is killed' if process.status < 0 else 'exits'}")

    def name_of(self, address: str) -> str:
        if address.endswith("/0.0"):
            return "controller"
        found = (str(process) for process in self.processes if process.address == address)
        return next(found, "a daemon" if address == wire.host_of(address) else "an unstarted proc")

    def transits(self) -> Iterator[Transit]:
        """Take the messages out of their envelopes. Those of a node to itself are left out."""
        ends: dict[MemoryLink, tuple[str, str]] = {}
        controllers: dict[MemoryLink, str] = {}
        for step, (time, link, process, frame, arrived, handed) in enumerate(self.frames):
            if process is link.other.owner and link not in ends:
                continue
            if process.role == "controller" and link not in ends and link not in controllers:
                controllers[link] = _controller_address(frame)
            here, there = ends.get(link) or (controllers.get(link, process.address), "")
            if not here:
                continue
            message = wire.unpack(frame)
            if handed is not None:
                ends[handed.other] = here, message.targets[0]
                ends[handed] = message.targets[0], here
                continue
            for peer, lane, inner in _contents(message, frame, arrived, there):
                source, target = (peer, here) if arrived else (here, peer)
                opened = message if inner is frame else wire.unpack(inner)
                yield Transit(time, step, process, arrived, source, target, lane, inner, opened)


def _controller_address(first_frame: bytes) -> str:
    """Empty for the link that only keeps a local host's daemon alive."""
    hello = wire.unpack(first_frame)
    return wire.controller_placement(hello.home).address(0) if type(hello) is wire.Hello else ""


def _contents(message: Any, frame: bytes, arrived: bool, peer: str) -> list[tuple[str, int, bytes]]:
    if type(message) is wire.Relay:
        peers = [message.source] if arrived else message.targets
        return [(each, message.lane, message.frame) for each in peers]
    if type(message) is wire.Batch:
        return [
            (each, 0, inner) for each, inner in zip(message.sources, message.frames, strict=True)
        ]
    return [(peer, 0, frame)]
