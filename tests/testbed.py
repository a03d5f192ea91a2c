"""Real test hosts: network namespaces on a bridge, which lies in a namespace of its own.

Nothing is added to the machine's own network, and no test host has a route off the bridge. To use
the ``lan`` fixture, import it into a conftest.py:

    def test_a_partition(lan):
        a, b = lan.add_host(), lan.add_host()
        server = b.start(sys.executable, "-m", "http.server", "8000")
        b.wait_for_port(8000, server)
        lan.partition(a, b)

A test is skipped, with the reason, where the user is not root, a program is missing or the kernel
refuses. The Debian packages are iproute2, nftables, nginx-light and socat.
"""

import ctypes
import datetime
import ipaddress
import itertools
import os
import secrets
import shutil
import signal
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

_STARTUP_SECONDS = 30

_FIREWALL = """
table inet testbed {
    set cut { type ipv4_addr; }
    chain input { type filter hook input priority 0; ip saddr @cut drop; }
}
"""

_NGINX = """
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
    access_log off;
    client_body_temp_path temp;
    fastcgi_temp_path temp;
    proxy_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;
    server {{
        listen {port} ssl;
        ssl_certificate certificate.pem;
        ssl_certificate_key key.pem;
        location / {{
            proxy_pass {upstream};
            proxy_ssl_protocols TLSv1.3;
            proxy_http_version 1.1;
            proxy_set_header Upgrade $http_upgrade;
            proxy_set_header Connection upgrade;
        }}
    }}
}}
"""


def require_root():
    if os.geteuid() != 0:
        pytest.skip("only root can make test hosts and run their servers")


@pytest.fixture
def lan(tmp_path):
    require_root()
    with ExitStack() as cleanup:
        yield Lan(cleanup, tmp_path)


class Lan:
    """Makes hosts that reach each other and nothing else. ``cleanup`` undoes all that it does."""

    def __init__(self, cleanup, folder):
        self._cleanup = cleanup
        self._folder = folder
        self._prefix = f"monarch-trio-{secrets.token_hex(4)}"
        self._numbers = itertools.count(1)
        self._switch = self._add_namespace("switch")
        _run_or_skip("ip", "-n", self._switch, "link", "add", "lan", "up", "type", "bridge")

    def _add_namespace(self, name):
        namespace = f"{self._prefix}-{name}"
        _run_or_skip("ip", "netns", "add", namespace)
        self._cleanup.callback(_run, "ip", "netns", "delete", namespace)
        return namespace

    def add_host(self):
        number = next(self._numbers)
        host = Host(self._add_namespace(number), f"10.77.0.{number}", self._cleanup, self._folder)
        cable = f"add port{number} up master lan type veth peer name eth0 netns {host.namespace}"
        _run_or_skip("ip", "-n", self._switch, "link", *cable.split())
        setup = f"address add {host.ip}/24 dev eth0\nlink set eth0 up\nlink set lo up\n"
        _run("ip", "-n", host.namespace, "-batch", "-", stdin=setup)
        return host

    def partition(self, a, b):
        """Silently drop every packet between two hosts."""
        for here, there in ((a, b), (b, a)):
            here.firewall(f"add element inet testbed cut {{ {there.ip} }}")

    def repair(self, a, b):
        for here, there in ((a, b), (b, a)):
            here.firewall(f"delete element inet testbed cut {{ {there.ip} }}")


class Host:
    """A network of its own, with its own loopback. It shares files and pids with the test."""

    def __init__(self, namespace, ip, cleanup, folder):
        self.namespace = namespace
        self.ip = ip
        self._cleanup = cleanup
        self._folder = folder
        self._has_firewall = False

    def command(self, *argv):
        """Return the command line that runs ``argv`` here, with no process in between."""
        enter = [find_program("ip"), "netns", "exec", self.namespace]
        return [*enter, find_program(argv[0]), *map(str, argv[1:])]

    @contextmanager
    def entered(self):
        """Move the calling thread here. Sockets and processes that it makes meanwhile stay here."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.namespace}") as here:
            _join_namespace(here)
            try:
                yield
            finally:
                _join_namespace(home)

    def run(self, *argv):
        """Run a command that must succeed, and return its output."""
        return _run(*self.command(*argv))

    def start(self, *argv, **options):
        """Return a `subprocess.Popen`, which is stopped when the test ends."""
        process = subprocess.Popen(self.command(*argv), process_group=0, **options)
        self._cleanup.enter_context(process)
        self._cleanup.callback(self.stop, process)
        return process

    def stop(self, process):
        """Kill what `start` returned, and its process group."""
        if process.returncode is None:  # once it is reaped, its id may be another's
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def wait_for_port(self, port, process):
        deadline = time.monotonic() + _STARTUP_SECONDS
        while not self.run("ss", "-Hltn", f"sport = :{port}"):
            assert process.poll() is None, f"{process.args} ended before it listened"
            assert time.monotonic() < deadline, f"{process.args} does not listen on port {port}"
            time.sleep(0.005)

    def firewall(self, rule):
        """Run an nftables command. The chain ``inet testbed input`` sees what comes in."""
        if not self._has_firewall:
            _run_or_skip(*self.command("nft", "-f", "-"), stdin=_FIREWALL)
            self._has_firewall = True
        self.run("nft", rule)

    def limit_rate(self, bytes_a_second):
        """Slow down what this host sends, behind a queue of 50 ms."""
        rule = f"qdisc replace dev eth0 root tbf rate {bytes_a_second}bps burst 16k latency 50ms"
        _run_or_skip(*self.command("tc", *rule.split()))

    def start_forwarder(self, port, upstream):
        """Forward a port of this host's loopback to ``upstream`` (host:port), as ssh -L does."""
        listen = f"TCP4-LISTEN:{port},bind=127.0.0.1,fork,reuseaddr,nodelay"
        process = self.start("socat", listen, f"TCP4:{upstream},nodelay")
        self.wait_for_port(port, process)
        return process

    def start_nginx(self, port, upstream):
        """End TLS on a port, and pass on to ``upstream``. Return the file for ``ca``.

        ``upstream`` is host:port for a daemon on ws://, and https://host:port for one on wss://.
        """
        upstream = upstream if "://" in upstream else f"http://{upstream}"
        folder = self._folder / f"nginx-{self.ip}-{port}"
        folder.mkdir()
        _write_certificate(folder, self.ip)
        (folder / "nginx.conf").write_text(_NGINX.format(port=port, upstream=upstream))
        process = self.start("nginx", "-e", "stderr", "-p", folder, "-c", "nginx.conf")
        self.wait_for_port(port, process)
        return folder / "certificate.pem"


def find_program(program):
    path = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    return path or pytest.skip(f"{program} is not installed")


def _run(program, *args, stdin=None, otherwise=pytest.fail):
    argv = [find_program(program), *args]
    result = subprocess.run(argv, input=stdin, capture_output=True, text=True)
    if result.returncode != 0:
        otherwise(f"`{' '.join(argv)}` failed: {result.stderr.strip()}")
    return result.stdout


def _run_or_skip(*argv, stdin=None):
    """For the first use of each feature that a kernel or a container may withhold."""
    return _run(*argv, stdin=stdin, otherwise=pytest.skip)


def _join_namespace(file):
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), 0) != 0:
        raise OSError(ctypes.get_errno(), f"cannot join {file.name}")


def _write_certificate(folder, ip):
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string(f"CN={folder.name}")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    names = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(ip))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    certificate = builder.add_extension(names, critical=False).sign(key, hashes.SHA256())
    (folder / "certificate.pem").write_bytes(certificate.public_bytes(Encoding.PEM))
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (folder / "key.pem").write_bytes(private)
