"""Daemons that the user's own ssh starts, and carries the controller's connections to."""

import contextlib
import functools
import math
import re
import shlex
import socket
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Annotated

import attrs
import trio
from msgspec import Meta

from .._mesh.host_mesh import HostMesh
from .._network.address import Address
from .._network.keys import Key
from .._settings import Settings
from ._fields import Name, address_of, arguments, flag, option
from ._hosts import Launcher, Started, greet, open_launched_hosts
from ._tether import Tether, ask

_Destination = Annotated[str, Meta(pattern=r"\A[^-\s\x00][^\s\x00]*\Z")]

_LOGGED_IN = "monarch-trio-has-logged-in"
_LOGINS_AT_ONCE = 8  # past ten, a gateway's sshd drops connections at random

# The third word of SSH_CONNECTION is the address at which the server was reached.
_OWN_ADDRESS = 'set -- $SSH_CONNECTION; case $3 in *:*) set -- "[$3]";; *) set -- "$3";; esac'


@attrs.frozen(kw_only=True)
class SSH(Launcher):
    """Machines that ``ssh`` reaches without asking for a password."""

    hosts: Sequence[str] = option(
        Annotated[list[_Destination], Meta(min_length=1)],
        'a list of what ssh takes for a host, such as ["node1", "me@node2"]',
        kw_only=False,
    )
    """A destination for each rank: a name from your SSH config, or ``[user@]host``."""

    options: Sequence[str] = arguments()
    """More arguments for ``ssh``, such as ``["-J", "gateway"]``."""

    tunnel: bool = flag(True)
    """Whether the controller reaches the daemons through SSH. Dialling them is faster."""

    addresses: Mapping[str, str] = option(
        dict[str, Name], "a table from hosts to their addresses", factory=dict
    )
    """Where a host is to listen and be dialled, if not at the address at which SSH reaches it."""

    def __attrs_post_init__(self) -> None:
        for host, address in self.addresses.items():
            if host not in self.hosts:
                raise ValueError(f"'addresses' names {host!r}; the hosts are {list(self.hosts)}")
            try:
                address_of(address, self.port)
            except ValueError:
                raise ValueError(
                    f"'addresses' must give a host name or an IP address alone, not {address!r}"
                ) from None

    def open(
        self, *, stream_logs: bool = True, fold_logs: bool = False, settings: Settings | None = None
    ) -> AbstractAsyncContextManager[HostMesh]:
        """Start a daemon on each host for the length of a block.

        Raises:
            ConnectionError: On entry, with what ssh or the daemon said.
        """
        logins = trio.CapacityLimiter(_LOGINS_AT_ONCE)
        starts = [functools.partial(self._start, logins, host) for host in self.hosts]
        return open_launched_hosts("ssh", starts, stream_logs, fold_logs, settings)

    def _ssh(self, host: str, settings: Settings, *more: str) -> list[str]:
        """Of two values of an option, ssh takes the first, so the user's own win over ours."""
        ours = {
            "BatchMode": "yes",  # it has no terminal to ask on
            "ControlMaster": "no",  # use a shared connection, but leave none behind
            "RemoteCommand": "none",
            "ConnectTimeout": math.ceil(settings.launch),
            "ServerAliveInterval": math.ceil(settings.liveness),
        }
        options = (f"-o{name}={value}" for name, value in ours.items())
        return ["ssh", *self.options, *options, *more, "-T", "--", host]

    def _locate(self, host: str) -> str:
        where = _OWN_ADDRESS
        if host in self.addresses:
            name = address_of(self.addresses[host], 0).authority.removesuffix(":0")
            where = f"set -- {shlex.quote(name)}"
        return f'{where}; set -- --listen "$1:{self.port}" --advertise "$1:0"'

    @asynccontextmanager
    async def _start(
        self, logins: trio.CapacityLimiter, host: str, key: Key, settings: Settings
    ) -> AsyncIterator[Started]:
        async def log_in(name: str, options: list[str], script: str) -> Tether:
            # The login shell may print half a line.
            remote = _in_sh(f"echo; echo {_LOGGED_IN}; {script}")
            command = [*self._ssh(host, settings, *options), remote]
            async with logins:
                ssh = await stack.enter_async_context(Tether(name, command, settings))
                await ssh.expect(_LOGGED_IN)
            return ssh

        lines = await ask(self._ssh(host, settings, "-G"), settings)
        config = {name: value for name, _, value in (line.partition(" ") for line in lines)}
        async with contextlib.AsyncExitStack() as stack:
            script = self._script(self._locate(host), settings)
            daemon = await log_in(f"ssh {host}", ["-oClearAllForwardings=yes"], script)
            served = await greet(daemon, key)
            if not self.tunnel:
                name = served.host if host in self.addresses else config["hostname"]
                advice = f"if only SSH gets through to {host}, set `tunnel` to true"
                yield Started(attrs.evolve(served, host=name), [daemon], advice)
                return
            # This takes a second ssh, since the daemon's port is known only once it runs.
            port = stack.enter_context(_reserved_port())
            forward = f"-L127.0.0.1:{port}:{served.authority}"
            if "controlpath" in config:
                stack.push_async_callback(_cancel_forward, config["controlpath"], forward, settings)
            # The user's config may have forwards that another session holds already.
            options = [forward, "-oClearAllForwardings=no", "-oExitOnForwardFailure=no"]
            tunnel = await log_in(f"the ssh tunnel to {host}", options, "read _")
            advice = f"if {host} forbids forwarding ports, set `tunnel` to false"
            yield Started(Address("127.0.0.1", port), [daemon, tunnel], advice)


def _in_sh(script: str) -> str:
    """A command that runs ``script`` whether the login shell is of the family of sh, csh or fish.

    Those differ over backslashes, ``!`` and new lines within quotes, so none of them is there.
    """
    word = re.sub(r"['\\!]", r"'\\\g<0>'", script.replace("\\", "\\\\").replace("\n", "\\n"))
    return f"""exec sh -c 'eval "$(printf %b "$1")"' sh '{word}'"""


@contextlib.contextmanager
def _reserved_port() -> Iterator[int]:
    """While this socket is bound and does not listen, ssh can bind the port and nobody gets it."""
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        sock.bind(("127.0.0.1", 0))
        yield sock.getsockname()[1]


async def _cancel_forward(control_path: str, forward: str, settings: Settings) -> None:
    """A shared connection keeps a forward beyond the session that asked for it."""
    # With no config, or the user's own forwards would be cancelled as well.
    command = [
        "ssh",
        "-F/dev/null",
        "-S",
        control_path.replace("%", "%%"),
        "-Ocancel",
        forward,
        "_",
    ]
    with trio.move_on_after(settings.grace, shield=True), contextlib.suppress(ConnectionError):
        await ask(command, settings)
