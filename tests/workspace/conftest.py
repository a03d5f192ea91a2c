from shared_hosts import one_host, two_hosts  # noqa: F401
