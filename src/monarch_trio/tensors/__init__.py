"""Distributed tensors: ordinary torch code in the controller, run on every rank of a mesh."""

from ._tensor import DistributedTensor  # isort: skip

from ._feeder import PipeEnd
from ._mesh import DeviceMesh, no_mesh, open_device_mesh
from ._movement import TensorSlice, fetch_shard
from ._pipes import Pipe, create_pipe
from ._remote import Remote, remote

__all__ = [
    "DeviceMesh",
    "DistributedTensor",
    "Pipe",
    "PipeEnd",
    "Remote",
    "TensorSlice",
    "create_pipe",
    "fetch_shard",
    "no_mesh",
    "open_device_mesh",
    "remote",
]
