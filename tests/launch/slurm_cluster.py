"""Debian's Slurm on test hosts: a login node that runs the scheduler, and two nodes."""

import contextlib
import os
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from launch_rig import wait_until
from testbed import Lan, find_program, require_root

# The nodes claim more than they have, and their GPUs are harmless devices.
_CONFIG = """
ClusterName=test
SlurmctldHost={name}({login})
SlurmUser=root
AuthType=auth/none
CredType=cred/none
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
SlurmdLogFile={folder}/%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_min_interval=0,batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MessageTimeout=60
KillOnBadExit=1
WaitTime=1
GresTypes=gpu
NodeName=n1 NodeHostname=n1 NodeAddr={n1} CPUs=8 RealMemory=1000 Gres=gpu:2
NodeName=n2 NodeHostname=n2 NodeAddr={n2} CPUs=8 RealMemory=1000 Gres=gpu:2
PartitionName=main Nodes=n1,n2 Default=YES State=UP
PartitionName=closed Nodes=n1,n2 State=DOWN
"""


class Cluster:
    def __init__(self, lan, folder):
        self.folder = folder
        self.login, *self.nodes = (lan.add_host() for _ in range(3))
        addresses = {"login": self.login.ip, "n1": self.nodes[0].ip, "n2": self.nodes[1].ip}
        name = socket.gethostname().partition(".")[0]
        (folder / "slurm.conf").write_text(_CONFIG.format(folder=folder, name=name, **addresses))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        # No plugin uses cgroups, but slurmd would look for their version.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "state").mkdir()
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": folder}
        self.login.wait_for_port(6817, self.login.start("slurmctld", "-D", **quiet))
        for node, host in zip(("n1", "n2"), self.nodes, strict=True):
            (folder / node).mkdir()
            host.start("slurmd", "-D", "-N", node, **quiet)
        wait_until(lambda: self.run("sinfo", "-hN", "-pmain", "-o%t").split() == ["idle"] * 2)

    def run(self, *command):
        return self.login.run(*command)

    def submit(self, *options):
        wait = "--wrap=exec sleep 300"
        return self.run("sbatch", "--parsable", "--output=/dev/null", wait, *options).strip()

    def jobs(self, fields="%A"):
        """A line for each job that is waiting or running."""
        return self.run("squeue", "-h", "--states=PENDING,RUNNING", f"-o{fields}").splitlines()

    def steps(self):
        return [name for name in self.run("squeue", "-hs", "-o%j").split() if name != "batch"]

    def cancel_all(self):
        for job in self.jobs():
            self.run("scancel", job)


@pytest.fixture(scope="module")
def slurm_cluster():
    require_root()
    find_program("slurmctld")
    with contextlib.ExitStack() as cleanup:
        # A short path, since Slurm makes unix sockets in it.
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        patch = cleanup.enter_context(pytest.MonkeyPatch.context())
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
            patch.delenv(name)
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        cluster = Cluster(Lan(cleanup, folder), folder)
        yield cluster
        wait_until(lambda: not cluster.run("squeue", "-h"))  # or the steps' daemons would stay


@pytest.fixture
def slurm(slurm_cluster):
    """The test runs on the login node."""
    with slurm_cluster.login.entered():
        yield slurm_cluster
    slurm_cluster.cancel_all()
