"""What every handle that travels in messages needs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .context import current_node

if TYPE_CHECKING:
    from .node import Node


def adopting_node(home: str, what: str) -> Node:
    """The node to which a handle that is being unpickled will belong."""
    node = current_node()
    if node.identity.home != home:
        raise RuntimeError(
            f"this {what} comes from another outermost HostMesh block, or one that has ended; "
            "nest the blocks whose meshes must know each other"
        )
    return node
