"""Ask for procs by shape, and let an allocator choose where they run."""

from ._alloc import Alloc
from ._allocators import Allocator, LocalAllocator, ProcessAllocator
from ._events import ProcEvent
from ._remote import RemoteAllocator, RemoteAllocInitializer, StaticRemoteAllocInitializer
from ._spec import AllocConstraints, AllocSpec

__all__ = [
    "Alloc",
    "AllocConstraints",
    "AllocSpec",
    "Allocator",
    "LocalAllocator",
    "ProcEvent",
    "ProcessAllocator",
    "RemoteAllocInitializer",
    "RemoteAllocator",
    "StaticRemoteAllocInitializer",
]
