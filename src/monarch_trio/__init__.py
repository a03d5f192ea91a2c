"""Actor meshes for Trio: one Python program drives processes on many machines."""

from ._config import hosts_from_config
from ._errors import ActorError, DeadlockError, MeshFailure
from ._mesh.actor import Actor, endpoint
from ._mesh.actor_mesh import ActorMesh
from ._mesh.endpoint import Accumulator, Endpoint, send
from ._mesh.handle import Launch
from ._mesh.host_mesh import HostMesh, this_host
from ._mesh.named import get_or_spawn_controller
from ._mesh.proc_mesh import ProcMesh, this_proc
from ._mesh.proc_options import BootstrapCommand, default_bootstrap_cmd
from ._mesh.remote_buffer import RemoteBuffer
from ._runtime.context import (
    ActorInstance,
    Context,
    context,
    current_actor_name,
    current_rank,
    current_size,
)
from ._runtime.ports import Port, PortReceiver, open_port
from ._settings import Settings
from ._shape import Extent, Point, Region, ValueMesh
from ._supervision import Restart
from ._workspace.description import Workspace, WorkspaceChanges

__all__ = [
    "Accumulator",
    "Actor",
    "ActorError",
    "ActorInstance",
    "ActorMesh",
    "BootstrapCommand",
    "Context",
    "DeadlockError",
    "Endpoint",
    "Extent",
    "HostMesh",
    "Launch",
    "MeshFailure",
    "Point",
    "Port",
    "PortReceiver",
    "ProcMesh",
    "Region",
    "RemoteBuffer",
    "Restart",
    "Settings",
    "ValueMesh",
    "Workspace",
    "WorkspaceChanges",
    "context",
    "current_actor_name",
    "current_rank",
    "current_size",
    "default_bootstrap_cmd",
    "endpoint",
    "get_or_spawn_controller",
    "hosts_from_config",
    "open_port",
    "send",
    "this_host",
    "this_proc",
]
