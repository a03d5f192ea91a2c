from testbed import lan

__all__ = ["lan"]
