"""Debian's sshd, with keys and config of its own: on loopback, or on test hosts."""

import contextlib
import shlex
import socket
import subprocess
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
from testbed import Host, find_program, require_root

_SERVER = """
ListenAddress {address}:{port}
HostKey {folder}/host
AuthorizedKeysFile {folder}/user.pub
PidFile none
MaxStartups 10
StrictModes no
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
PermitUserRC no
SetEnv HOME={folder}/home
"""

_CLIENT = """
Host *
    IdentityFile {folder}/user
    IdentitiesOnly yes
    IdentityAgent none
    HostKeyAlias test
    UserKnownHostsFile {folder}/known_hosts
    KexAlgorithms curve25519-sha256
"""


class Servers(NamedTuple):
    folder: Path
    hosts: list[Host]

    @property
    def options(self):
        return ["-F", str(self.folder / "config")]

    def configure(self, text):
        """Put lines at the top of the user's config, where they win."""
        config = self.folder / "config"
        config.write_text(f"{text}\n{config.read_text()}")


def _prepare(folder):
    require_root()
    (folder / "home").mkdir(parents=True)
    for name in ("host", "user"):
        keygen = [find_program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", folder / name]
        subprocess.run(keygen, check=True)
    (folder / "known_hosts").write_text("test " + (folder / "host.pub").read_text())
    (folder / "config").write_text(_CLIENT.format(folder=folder))
    # sshd insists on this empty folder, which its service would have made.
    Path("/run/sshd").mkdir(mode=0o755, exist_ok=True)


def _command(folder, address, port):
    config = folder / f"sshd-{address}"
    config.write_text(_SERVER.format(folder=folder, address=address, port=port))
    return [find_program("sshd"), "-D", "-e", "-f", config]


def _stop(sshd):
    """With its sessions, which never hear of the end if a test has cut them off."""
    for session in psutil.Process(sshd.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):
            session.kill()
    sshd.kill()


@pytest.fixture
def ssh_loopback(tmp_path):
    """One server, which the user's config calls ``box``. Nothing answers at ``dead``."""
    servers = Servers(tmp_path / "ssh", [])
    _prepare(servers.folder)
    with contextlib.ExitStack() as cleanup:
        ports = {}
        for name in ("box", "dead"):
            reserved = cleanup.enter_context(socket.socket())
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            reserved.bind(("127.0.0.1", 0))
            ports[name] = reserved.getsockname()[1]
            servers.configure(f"Host {name}\nHostName 127.0.0.1\nPort {ports[name]}")
        command = _command(servers.folder, "127.0.0.1", ports["box"])
        sshd = cleanup.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE))
        cleanup.callback(_stop, sshd)
        assert b"Server listening" in sshd.stderr.readline()
        yield servers


@pytest.fixture
def ssh_lan(lan, tmp_path):
    """Two machines, ``one`` and ``two``, that only a gateway reaches. It is the last host."""
    servers = Servers(tmp_path / "ssh", [lan.add_host() for _ in range(3)])
    _prepare(servers.folder)
    *machines, gateway = servers.hosts
    proxy = shlex.join(gateway.command("socat", "-", "TCP4:%h:%p,nodelay"))
    with contextlib.ExitStack() as cleanup:
        for name, host in zip(("one", "two"), machines, strict=True):
            sshd = host.start(*_command(servers.folder, host.ip, 22), stderr=subprocess.DEVNULL)
            cleanup.callback(_stop, sshd)
            host.wait_for_port(22, sshd)
            servers.configure(f"Host {name}\nHostName {host.ip}\nProxyCommand {proxy}")
        yield servers
