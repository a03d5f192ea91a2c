"""`monarch-trio keygen` and `monarch-trio host`."""

import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import trio
from host_actors import Probe
from host_rig import are_gone, open_probes, run_command, until

from monarch_trio import HostMesh, MeshFailure, Settings

ROOT = Path(__file__).parents[2]


def test_keygen_writes_a_private_file_and_never_overwrites_it(tmp_path):
    path = tmp_path / "key"
    installed = Path(sys.executable).with_name("monarch-trio")
    made = subprocess.run([installed, "keygen", path], capture_output=True, text=True, umask=0)
    assert (made.returncode, made.stdout, made.stderr) == (0, "", "")
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    before = path.read_bytes()
    again = run_command("keygen", path)
    assert again.returncode == 1
    assert f"{path} exists already" in again.stderr
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("args", "complaint"),
    [
        ("", "Missing option '--key'"),
        ("--key {key}.absent", "make one with `monarch-trio keygen"),
        ("--key {key} --listen http://localhost", "the scheme must be wss:// or ws://"),
        ("--key {key} --label rack", "not of the form name=value"),
        ("--key {key} --listen 127.0.0.1:0 --advertise 0.0.0.0", "no other host can dial"),
        ("--key {key} --listen 127.0.0.1:{port}", "127.0.0.1:{port}: Address already in use"),
    ],
)
def test_a_daemon_that_cannot_start_says_why(args, complaint, key):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        facts = {"key": key, "port": taken.getsockname()[1]}
        done = run_command("host", *args.format(**facts).split())
    assert done.returncode != 0
    assert done.stdout == ""
    assert complaint.format(**facts) in done.stderr
    assert "Traceback" not in done.stderr


def test_a_daemon_refuses_a_key_whose_certificate_is_damaged(key, tmp_path):
    lines = key.read_text().splitlines()
    del lines[4]
    damaged = tmp_path / "key"
    damaged.touch(0o600)
    damaged.write_text("\n".join(lines))
    done = run_command("host", "--key", damaged, "--listen", "127.0.0.1:0")
    assert done.returncode == 1
    assert done.stderr == "Error: the certificate in the key file is damaged; copy the file again\n"


async def test_by_default_a_daemon_serves_tls_on_loopback_alone(lan, start_daemon, key):
    here, elsewhere = lan.add_host(), lan.add_host()
    assert start_daemon(listen=None, on=here).url == "wss://127.0.0.1:7470"
    with here.entered():
        async with HostMesh.attach(["localhost"], key=key) as hosts:
            assert hosts.sizes == {"hosts": 1}
    with elsewhere.entered(), pytest.raises(ConnectionError, match="refused"):
        async with HostMesh.attach([here.ip], key=key):
            pass


async def test_ipv6_and_labels(lan, start_daemon, key):
    here = lan.add_host()
    daemon = start_daemon("--label", "rack=7", "--label", "zone=a=b", listen="[::1]:0", on=here)
    assert daemon.url == f"wss://[::1]:{daemon.port}"
    with here.entered():
        async with HostMesh.attach([f"[::1]:{daemon.port}"], key=key) as hosts:
            assert hosts.labels == {"rack": "7", "zone": "a=b"}
            assert (hosts.name, hosts.address) == (socket.gethostname(), "::1")


def test_the_program_of_the_readme_runs_on_an_attached_host(daemons, key, tmp_path):
    program = (ROOT / "examples" / "hello.py").read_text()
    attach = f"HostMesh.attach([{daemons[0].url!r}], key={str(key)!r})"
    assert "HostMesh.local()" in program
    (tmp_path / "hello.py").write_text(program.replace("HostMesh.local()", attach))
    done = subprocess.run([sys.executable, tmp_path / "hello.py"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("[11, 12, 13, 14]\n16\n", "")


async def test_sigterm_lets_actors_clean_up_and_tells_the_controller(start_daemon, key, tmp_path):
    daemon = start_daemon()
    with pytest.raises(MeshFailure, match=f"{daemon.url}.* has shut down"):  # noqa: PT012
        async with (
            HostMesh.attach([daemon.url], key=key) as hosts,
            hosts.spawn_procs(preload=[]) as procs,
            procs.spawn("probe", Probe, tmp_path / "farewell"),
        ):
            family = daemon.family()
            daemon.process.send_signal(signal.SIGTERM)
            await trio.sleep_forever()
    assert await daemon.exit() == (0, "")
    assert are_gone(family)
    assert (tmp_path / "farewell").read_text() == "cleaned up"


@pytest.mark.parametrize("victim", ["keeper", "daemon"])
async def test_g1_a_killed_daemon_takes_its_procs_along(victim, start_daemon, key):
    daemon = start_daemon()
    with pytest.raises(MeshFailure, match=daemon.url):  # noqa: PT012
        async with open_probes([daemon.url], key, settings=Settings(liveness=2)) as probe:
            pid = await probe.pid.call_one()
            (daemon.process if victim == "keeper" else psutil.Process(pid).parent()).kill()
            await trio.sleep_forever()
    await until(lambda: are_gone([pid]))


async def test_the_key_shows_in_no_command_line_environment_or_log(start_daemon, key, caplog):
    caplog.set_level("DEBUG")
    secret = key.read_text().splitlines()[1].removeprefix("secret ")
    daemon = start_daemon()
    async with HostMesh.attach([daemon.url], key=key) as hosts, hosts.spawn_procs(preload=[]):
        shown = [repr(hosts)]
        for process in psutil.Process().children(recursive=True):
            shown += [*process.cmdline(), *process.environ().values()]
        await hosts.shutdown()
    shown += [(await daemon.exit())[1], daemon.process.stdout.read(), caplog.text]
    assert len(secret) == 64
    assert not [text for text in shown if secret in text]
