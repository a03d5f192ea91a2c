"""The libraries under test. A module here holds all that differs between their APIs.

One process tree runs one side, named in the environment so that procs learn it too. That lets
an actor class be written once, as an ordinary class in an ordinary module.
"""

import importlib
import os
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

OURS, MONARCH = SIDES = ("ours", "monarch")
SIDE_VARIABLE = "BENCHMARK_SIDE"


class Side(Protocol):
    Actor: type
    endpoint: Callable[..., Any]

    def run(self, main: Callable[..., Awaitable[None]], *args: object) -> None:
        """Run a workload to its end."""

    def local_hosts(self) -> AbstractAsyncContextManager[Any]:
        """Open this machine as a host mesh."""

    def actors(self, hosts: Any, cls: type, count: int) -> AbstractAsyncContextManager[Any]:
        """Start `count` procs with an actor on each, and stop them on exit."""

    def reply(self, call: Any) -> Awaitable[Any]:
        """Wait for what ``call`` or ``call_one`` returned."""

    def call_all_at_once(self, endpoint: Any, arguments: Iterable[Any]) -> Awaitable[list[Any]]:
        """Make one call for each argument without waiting in between, and list the results."""

    def cast_each(self, endpoint: Any, arguments: Iterable[Any]) -> Awaitable[None]:
        """Send one message for each argument, expecting no reply."""

    def sleep(self, seconds: float) -> Awaitable[None]:
        """Leave the mesh idle."""


def current_side() -> Side:
    return importlib.import_module(f"{__name__}.{os.environ[SIDE_VARIABLE]}")
