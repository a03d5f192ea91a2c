from pool_rig import cluster  # noqa: F401
