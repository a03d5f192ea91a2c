"""Hosts behind daemons on 127.0.0.1, and remote buffers, on each side."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, asynccontextmanager, contextmanager
from pathlib import Path

from . import MONARCH, OURS, SIDE_VARIABLE

MONARCH_WORKER = """
import sys, monarch.actor
monarch.actor.run_worker_loop_forever(ca="trust_all_connections", address=sys.argv[1])
"""


@contextmanager
def _daemon(*arguments):
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE) as process:
        try:
            yield process
        finally:
            process.terminate()


class Ours:
    @staticmethod
    @asynccontextmanager
    async def attach(scheme, count=1):
        from monarch_trio import HostMesh

        with ExitStack() as stack:
            key = Path(stack.enter_context(tempfile.TemporaryDirectory()), "key")
            subprocess.check_call([sys.executable, "-m", "monarch_trio", "keygen", key])  # noqa: ASYNC221
            command = "-m", "monarch_trio", "host", "--key", key, f"--listen={scheme}://127.0.0.1:0"
            daemons = [stack.enter_context(_daemon(*command)) for _ in range(count)]
            urls = [daemon.stdout.readline().decode().strip() for daemon in daemons]
            async with HostMesh.attach(urls, key=key) as hosts:
                yield hosts

    @staticmethod
    def offer(tensor):
        from monarch_trio import RemoteBuffer

        return RemoteBuffer(tensor)


class Monarch:
    @staticmethod
    @asynccontextmanager
    async def attach(scheme, count=1):
        """Monarch has no TLS here, so every scheme is plain TCP."""
        import monarch.actor
        from monarch._rust_bindings.monarch_hyperactor.channel import ChannelTransport

        monarch.actor.enable_transport(ChannelTransport.TcpWithLocalhost)
        with ExitStack() as stack:
            urls = [_start_monarch_worker(stack) for _ in range(count)]
            hosts = monarch.actor.attach_to_workers(ca="trust_all_connections", workers=urls)
            try:
                yield hosts
            finally:
                hosts.shutdown().get()
                monarch.actor.shutdown_context().get()

    @staticmethod
    def offer(tensor):
        from monarch.rdma import RDMABuffer

        return RDMABuffer(tensor)


def _start_monarch_worker(stack):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = probe.getsockname()
    url = "tcp://{}:{}".format(*address)
    worker = stack.enter_context(_daemon("-c", MONARCH_WORKER, url))
    while worker.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(address) == 0:
                return url
        time.sleep(0.05)
    raise RuntimeError("a Monarch worker exited as it started")


def current_daemons():
    return {OURS: Ours, MONARCH: Monarch}[os.environ[SIDE_VARIABLE]]
