"""The command behind local daemons and fork servers. A variable says which it is to be."""

import os
import socket
import sys

from .._runtime.system import ROLE_VARIABLE
from .._transport.unix import UnixLink
from . import forkserver
from .keeper import run_host

match os.environ.pop(ROLE_VARIABLE, "").split():
    case ["daemon", fd, parent]:
        os.set_inheritable(int(fd), False)
        run_host(
            lambda daemon: daemon.serve_parent(UnixLink(socket.socket(fileno=int(fd)))),
            depends_on=[int(parent)],
            private_fds=[int(fd)],
        )
    case ["server", fd]:
        os.set_inheritable(int(fd), False)
        forkserver.serve(socket.socket(fileno=int(fd)), None)
    case _:
        sys.exit("monarch_trio runs this by itself; to serve a host, use `monarch-trio host`")
