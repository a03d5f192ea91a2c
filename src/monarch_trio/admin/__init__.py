"""A read-only view of running meshes: a web page, JSON, text and Prometheus metrics."""

from ._serve import serve_admin

__all__ = ["serve_admin"]
