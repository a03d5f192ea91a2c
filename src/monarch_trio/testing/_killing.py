"""Deaths that a test can cause alike on real hosts and on simulated ones."""

import functools
import os
import signal
from typing import NoReturn

import trio

from .._inprocess.seams import TaskPlatform
from .._mesh.actor_mesh import ActorMesh
from .._mesh.proc_mesh import ProcMesh
from .._runtime.context import current_node
from .._wire.messages import Invoke


def kill_this_proc() -> NoReturn:
    """From an actor or a bootstrap function: die by SIGKILL."""
    node = current_node()
    if node.address == node.controller:
        raise RuntimeError("this is the controller's process, not a proc")
    if isinstance(node.platform, TaskPlatform):
        node.platform.end(-signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)
    raise AssertionError("unreachable")


async def kill_procs(mesh: object) -> None:
    """Have the procs of a proc mesh, an actor mesh or a slice die by SIGKILL.

    This returns once their deaths are known here. To their owner it is an accident, unlike
    `ProcMesh.kill`. A proc whose loop is blocked dies when that runs again.
    """
    await trio.lowlevel.checkpoint_if_cancelled()
    if isinstance(mesh, ActorMesh):
        node, placement = mesh._target.mesh.node, mesh._target.mesh.placement
    elif isinstance(mesh, ProcMesh):
        node, placement = mesh._node, mesh._placement
    else:
        raise TypeError(f"expected a mesh of procs or of actors, got {mesh!r}")
    node.check_usable()
    addresses = [placement.address(rank) for rank in mesh.region.ranks]
    if node.controller in addresses:
        raise ValueError(f"{mesh!r} is in the controller's process, not in a proc")
    payload, _ = node.codec.encode_code((kill_this_proc, ()), "kill_procs()")
    await node.ask(addresses, functools.partial(Invoke, payload=payload)).wait_for_all()
