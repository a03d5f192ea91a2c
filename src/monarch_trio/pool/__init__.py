"""A pool of spare worlds: lose a mesh, take another, resume."""

from ._local import LocalBootstrap, local_bootstrap
from ._provider import PoolDeviceMeshProvider
from ._requests import WorkerServerRequest, WorkerServerResponse
from ._system import System
from ._worlds import ProcSnapshot, WorldSnapshot, WorldState

__all__ = [
    "LocalBootstrap",
    "PoolDeviceMeshProvider",
    "ProcSnapshot",
    "System",
    "WorkerServerRequest",
    "WorkerServerResponse",
    "WorldSnapshot",
    "WorldState",
    "local_bootstrap",
]
