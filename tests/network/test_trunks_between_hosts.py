"""Trunks between processes on real test hosts."""

import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from rig import KEY, MiB
from testbed import Lan

PROGRAM = Path(__file__).with_name("trunk_peer.py")


class Peer:
    def __init__(self, host, *args):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = host.start(sys.executable, "-u", PROGRAM, *args, **pipes)
        self.first_line = self.line()

    def line(self):
        return self._process.stdout.readline().strip()

    def send(self, size):
        print(size, file=self._process.stdin, flush=True)
        assert self.line() == "sent"

    def connections_once_echoed(self):
        line = self.line()
        assert line.startswith("intact after")
        return int(line.split()[2])


@pytest.fixture
def peer(tmp_path):
    KEY.save(tmp_path / "key")

    def start(host, role, url, *ca, lease=8):
        return Peer(host, role, url, tmp_path / "key", lease, *ca)

    return start


def test_a_short_partition_loses_nothing_and_a_long_one_ends_both_ends(lan, peer):
    a, b = lan.add_host(), lan.add_host()
    listener, dialler = peer(b, "listen", "0.0.0.0"), peer(a, "dial", b.ip, lease=3)
    lan.partition(a, b)
    dialler.send(4 * MiB)
    time.sleep(1.2)  # the length of the outage
    lan.repair(a, b)
    dialler.connections_once_echoed()

    lan.partition(a, b)
    started = time.monotonic()
    assert dialler.line().startswith(f"lost: wss://{b.ip}:7470 has been silent for 3 s")
    assert listener.line() == "lost: the peer has been silent for 3 s"
    assert 2 < time.monotonic() - started < 5


def test_a_transfer_that_outlasts_the_lease_on_a_slow_link(lan, peer):
    a, b = lan.add_host(), lan.add_host()
    for host in (a, b):
        host.limit_rate(2 * MiB)
    peer(b, "listen", b.ip)
    dialler = peer(a, "dial", b.ip, lease=2)
    started = time.monotonic()
    dialler.send(3 * MiB)
    dialler.connections_once_echoed()
    assert time.monotonic() - started > 2.5


def test_through_nginx(lan, peer):
    a, proxy, b = lan.add_host(), lan.add_host(), lan.add_host()
    lan.partition(a, b)
    ca = proxy.start_nginx(443, f"{b.ip}:7470")
    url = f"wss://{proxy.ip}:443/any/path"
    assert "502 Bad Gateway" in peer(a, "dial", url, ca).first_line

    peer(b, "listen", f"ws://{b.ip}")
    assert "pass `ca` if a proxy ends TLS" in peer(a, "dial", url).first_line
    as_saved_on_windows = "\ufeff# Autorité\r\n" + ca.read_text().replace("\n", "\r\n")
    dialler = peer(a, "dial", url, as_saved_on_windows)
    dialler.send(16 * MiB)
    assert dialler.connections_once_echoed() == 2


def test_through_a_forwarded_port_that_restarts(lan, peer):
    a, b = lan.add_host(), lan.add_host()
    peer(b, "listen", b.ip)
    forwarder = a.start_forwarder(9000, f"{b.ip}:7470")
    dialler = peer(a, "dial", "localhost:9000")
    a.stop(forwarder)
    dialler.send(4 * MiB)
    a.start_forwarder(9000, f"{b.ip}:7470")
    assert dialler.connections_once_echoed() >= 3


@pytest.mark.usefixtures("lan")  # for its reasons to skip
def test_test_hosts_lead_nowhere_and_leave_nothing(tmp_path):
    with ExitStack() as cleanup:
        host = Lan(cleanup, tmp_path).add_host()
        process = host.start("sleep", "1000")
        assert [line.split()[0] for line in host.run("ip", "route").splitlines()] == [
            "10.77.0.0/24"
        ]
        prefix = host.namespace.rpartition("-")[0]
        assert len(list(Path("/run/netns").glob(f"{prefix}-*"))) == 2
    assert process.returncode is not None
    assert not list(Path("/run/netns").glob(f"{prefix}-*"))
