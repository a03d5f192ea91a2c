from pool_rig import cluster  # noqa: F401
from testbed import lan  # noqa: F401
