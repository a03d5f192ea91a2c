"""``torch.distributed`` on any proc mesh. Only the procs import torch."""

from ._group import current_device, current_device_mesh, open_process_group
from ._rendezvous import setup_torch_elastic_env

__all__ = [
    "current_device",
    "current_device_mesh",
    "open_process_group",
    "setup_torch_elastic_env",
]
