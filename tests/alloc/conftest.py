from served_hosts import serve  # noqa: F401
