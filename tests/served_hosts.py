"""Daemons on loopback, started by the command line."""

import contextlib
import subprocess
import sys

import pytest

from monarch_trio._network.keys import Key


class Server:
    def __init__(self, cleanup):
        self.key = Key.generate()
        self._cleanup = cleanup

    def __call__(self, *options):
        """Start a daemon, and return its process and URL."""
        command = [sys.executable, "-m", "monarch_trio", "host", "--listen=127.0.0.1:0", "--key=-"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        daemon = self._cleanup.enter_context(subprocess.Popen([*command, *options], **pipes))
        self._cleanup.callback(daemon.terminate)
        daemon.stdin.write(self.key.to_bytes() + b"\0")
        return daemon, daemon.stdout.readline().decode().strip()


@pytest.fixture(scope="module")
def serve():
    with contextlib.ExitStack() as cleanup:
        yield Server(cleanup)
