"""G10 on one machine: there is nothing for a stranger to connect to."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
from core_support import descendants, spawned

from monarch_trio import HostMesh


def sockets_of(process):
    links = (os.path.realpath(each) for each in Path(f"/proc/{process.pid}/fd").iterdir())
    return {link.rpartition("[")[2][:-1] for link in links if "socket:[" in link}


def unnamed_connected_unix_sockets():
    rows = map(str.split, Path("/proc/net/unix").read_text().splitlines()[1:])
    return {inode for *_, state, inode in (row for row in rows if len(row) == 7) if state == "03"}


def test_the_survey_of_sockets_notices_an_address():
    with socket.socket(socket.AF_UNIX) as named:
        named.bind("")  # the kernel picks a name
        inode = str(os.fstat(named.fileno()).st_ino)
        assert inode in sockets_of(psutil.Process()) - unnamed_connected_unix_sockets()


async def test_g10_every_local_socket_is_one_end_of_a_nameless_pair():
    me = psutil.Process()
    others, earlier = descendants(), sockets_of(me)
    async with HostMesh.local() as hosts, spawned(hosts, count=2) as mesh:
        await mesh.slice(gpus=0).run.call(mesh.slice(gpus=1).echo.call, None)
        ours = set().union(*map(sockets_of, {me} | (descendants() - others))) - earlier
        assert len(ours) >= 2 * 6  # to the daemon from three nodes, and among those three
        # The table is not read in one step, so it may skip a row while others open sockets.
        assert ours <= set().union(*(unnamed_connected_unix_sockets() for _ in range(5)))


async def test_g10_a_program_that_an_actor_runs_inherits_no_link():
    def descriptors_of_a_child():
        code = "import os; print(sorted(os.listdir('/proc/self/fd')))"
        command = [sys.executable, "-I", "-S", "-c", code]
        return subprocess.check_output(command, close_fds=False, text=True)

    async with HostMesh.local() as hosts, spawned(hosts) as probe:
        await probe.note.call(bytes(1 << 20))
        await probe.recall.call()
        # The fourth is the listing's own.
        assert await probe.run.call_one(descriptors_of_a_child) == "['0', '1', '2', '3']\n"
