from host_rig import daemons, key, start_daemon
from testbed import lan

__all__ = ["daemons", "key", "lan", "start_daemon"]
