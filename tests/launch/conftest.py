from served_hosts import serve  # noqa: F401
from slurm_cluster import slurm, slurm_cluster  # noqa: F401
from ssh_servers import ssh_lan, ssh_loopback  # noqa: F401
from testbed import lan  # noqa: F401
