"""Start host daemons under SSH or Slurm. `monarch_trio.hosts_from_config` does it from a file."""

from ._slurm import Slurm
from ._ssh import SSH

__all__ = ["SSH", "Slurm"]
