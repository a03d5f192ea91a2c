"""Daemons and procs that are tasks of this process. Only the seams differ from the real ones."""

from .world import World, open_in_process_controller, open_world

__all__ = ["World", "open_in_process_controller", "open_world"]
