"""Daemons that run as steps of a Slurm job."""

import functools
import os
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

import attrs

from .._mesh.host_mesh import HostMesh, join_controller
from .._network.address import Address
from .._network.keys import Key
from .._runtime.controller import Controller
from .._settings import Settings
from ._fields import Count, Name, arguments, count, flag, name, option
from ._hosts import Launcher, Started, check_real, greet, open_launched_hosts
from ._jobs import STEP_NAME, Node, environment, find_job, submitted_job, wait_for_nodes
from ._tether import Tether

_STEP_OPTIONS = (
    f"--job-name={STEP_NAME}",
    "--nodes=1",
    "--ntasks=1",
    # All that the job has on the node, whatever else runs there.
    "--overlap",
    "--cpu-bind=none",
    "--mpi=none",
    "--export=ALL",
    "--quiet",
)


@attrs.frozen(kw_only=True)
class Slurm(Launcher):
    """The nodes of a Slurm job: that named ``job``, else the one we run in, else a new one."""

    nodes: int | None = count()
    """How many hosts. The default is all of an existing job's, and one for a new job."""

    job: str | None = name(default=None)
    """The name of a job of yours to join. It is left running."""

    submit: bool = flag(False)
    """Submit a new job even from inside another."""

    partition: str | None = name(default=None)
    """The partition of a new job. Like those below, it has no effect on an existing one."""

    account: str | None = name(default=None)
    """The account that is charged."""

    time: str | int | None = option(
        Name | Count, 'a number of minutes or a string such as "2:00:00"', default=None
    )
    """The time limit."""

    gpus_per_node: str | int | None = option(
        Name | Count, 'a whole number from 1 up or a string such as "h100:8"', default=None
    )
    """The number of GPUs, or their type and number."""

    cpus_per_node: int | None = count()
    """Many sites give only one unless asked."""

    memory: str | None = option(Name, 'a string such as "64G"', default=None)
    """The memory of each node."""

    options: Sequence[str] = arguments()
    """More arguments for ``sbatch``, such as ``["--exclusive", "--qos=high"]``."""

    def __attrs_post_init__(self) -> None:
        if self.submit and self.job is not None:
            raise ValueError("'job' joins a job and 'submit' makes one; give only one of them")
        # The job's id would be taken for that of another job, on the default cluster.
        if any(re.match("-M|--clusters?(=|$)", each) for each in self.options):
            raise ValueError("'options' cannot choose a cluster; set SLURM_CLUSTERS instead")

    @asynccontextmanager
    async def open(
        self, *, stream_logs: bool = True, fold_logs: bool = False, settings: Settings | None = None
    ) -> AsyncIterator[HostMesh]:
        """Wait for the job to run, and start a daemon on each node for the length of a block.

        The wait has no deadline, and logs the state of the queue. A job that this submitted is
        cancelled when the block ends, or the wait is cancelled.

        Raises:
            ConnectionError: On entry, with what Slurm or the daemon said.
        """
        async with join_controller(settings) as us, await self._job(us) as job:
            nodes = await wait_for_nodes(job, us.settings)
            if len(nodes) < (self.nodes or 0):
                raise ConnectionError(
                    f"'nodes' is {self.nodes}, and Slurm job {job} has only {len(nodes)}; "
                    "for a job of its own, set 'submit' and no 'job'"
                )
            starts = [functools.partial(self._start, job, node) for node in nodes[: self.nodes]]
            block = open_launched_hosts("slurm", starts, stream_logs, fold_logs, settings)
            async with block as hosts:
                yield hosts

    async def _job(self, us: Controller) -> AbstractAsyncContextManager[str]:
        check_real(us)
        if self.job is not None:
            return nullcontext(await find_job(self.job, us.settings))
        if not self.submit and (job := os.environ.get("SLURM_JOB_ID")):
            return nullcontext(job)
        wishes = {
            "nodes": self.nodes,
            "partition": self.partition,
            "account": self.account,
            "time": self.time,
            "gpus-per-node": self.gpus_per_node,
            "cpus-per-task": self.cpus_per_node,
            "mem": self.memory,
        }
        options = (f"--{name}={value}" for name, value in wishes.items() if value is not None)
        return submitted_job([*options, *self.options], us.settings)

    @asynccontextmanager
    async def _start(
        self, job: str, node: Node, key: Key, settings: Settings
    ) -> AsyncIterator[Started]:
        """Each daemon is a step of its own, so that it can be lost and started again alone."""
        # On the node itself, its name often resolves to a loopback address.
        listen = Address("::" if ":" in node.address else "0.0.0.0", self.port)
        script = self._script(f"set -- --listen '{listen}'", settings)
        where = [f"--jobid={job}", f"--nodelist={node.name}"]
        if node.gpus:
            where.append(f"--gpus={node.gpus}")
        command = ["srun", *where, *_STEP_OPTIONS, "/bin/sh", "-c", script]
        title = f"srun on {node.name} of job {job}"
        async with Tether(title, command, settings, env=environment()) as srun:
            address = Address(node.address, (await greet(srun, key)).port)
            advice = f"if a firewall guards {node.name}, set `port` to one that it lets through"
            yield Started(address, [srun], advice)
