"""Meshes for plain scripts, notebooks and asyncio programs, with Trio on a background thread."""

from ._portal import Block, Items, Portal

__all__ = ["Block", "Items", "Portal"]
