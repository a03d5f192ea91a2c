import os
import shlex
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import trio
from launch_rig import (
    HOSTILE,
    PATIENT,
    assert_key_is_hidden,
    children_named,
    controller_in,
    eventually,
    is_gone,
    network_of,
    pids_of,
    probes_on,
    wait_until,
)
from testbed import find_program

from monarch_trio import MeshFailure, Settings, hosts_from_config
from monarch_trio.launch import SSH
from monarch_trio.launch._ssh import _in_sh


def write_config(folder, servers, hosts):
    text = f'[it]\nkind = "ssh"\nhosts = {hosts!r}\noptions = {servers.options!r}\n'
    (folder / "monarch.toml").write_text(text)
    return folder / "monarch.toml"


async def test_hosts_behind_a_gateway_reach_each_other(ssh_lan, tmp_path):
    path = write_config(tmp_path, ssh_lan, ["one", "two"])
    machines = ssh_lan.hosts[:2]
    async with (
        hosts_from_config("it", path=path, settings=PATIENT) as hosts,
        probes_on(hosts) as probes,
    ):
        assert hosts.extent == {"hosts": 2}
        assert [hosts.slice(hosts=at).address for at in (0, 1)] == [each.ip for each in machines]
        networks = await probes.slice(hosts=0).networks_of.call_one(probes)
        assert networks == [network_of(each) for each in machines]
        daemons = (await probes.daemon.call()).values()
        assert_key_is_hidden(hosts, daemons, tmp_path)
    assert all(map(is_gone, daemons))
    assert not children_named("ssh")


async def test_hosts_of_two_blocks_reach_each_other(ssh_lan):
    async with (
        SSH(["one"], options=ssh_lan.options).open(settings=PATIENT) as first,
        SSH(["two"], options=ssh_lan.options).open() as second,
        probes_on(first) as here,
        probes_on(second) as there,
    ):
        assert await here.networks_of.call_one(there) == [network_of(ssh_lan.hosts[1])]


async def test_values_stay_text_whatever_the_login_script_prints(ssh_loopback, monkeypatch, caplog):
    home = ssh_loopback.folder / "home"
    (home / ".bashrc").write_text("echo Welcome; echo warning >&2; printf 'half a line'")
    (home / HOSTILE).symlink_to("/usr/bin/env")
    monkeypatch.setenv("OF_THE_CONTROLLER", "1")
    ssh_loopback.configure("RequestTTY force\nRemoteCommand tmux")
    python = [f"~/{HOSTILE}", f"WORD={HOSTILE}", sys.executable]
    ssh = SSH(["box"], options=ssh_loopback.options, python=python, env={"TEXT": HOSTILE})
    async with ssh.open(settings=PATIENT) as hosts, probes_on(hosts) as probes:
        assert await probes.variable.call_one("TEXT") == HOSTILE
        assert await probes.variable.call_one("WORD") == HOSTILE
        assert await probes.variable.call_one("OF_THE_CONTROLLER") is None
    assert "Welcome" not in caplog.text


async def test_the_key_is_not_in_what_the_daemon_is_sent(ssh_loopback, tmp_path):
    tap = ["sh", "-c", 'tee "$0" | "$@"', str(tmp_path / "input"), sys.executable]
    ssh = SSH(["box"], options=ssh_loopback.options, python=tap, tunnel=False)
    async with ssh.open(settings=PATIENT) as hosts:
        secret = hosts._whole._sources[0].secret
    sent = bytes.fromhex((tmp_path / "input").read_text())
    assert sent
    assert not [each for each in (secret, secret.hex().encode(), b"PRIVATE") if each in sent]


@pytest.mark.parametrize("shell", ["sh", "bash", "tcsh", "fish"])
def test_every_login_shell_passes_a_script_on_unchanged(shell, tmp_path):
    text = f"{HOSTILE} !! \\n \\c \\\\ \\"
    command = [find_program(shell), "-c", _in_sh(f"printf %s {shlex.quote(text)}")]
    env = {"HOME": str(tmp_path), "PATH": os.defpath, "LANG": "C.UTF-8"}
    assert subprocess.check_output(command, env=env, encoding="utf-8") == text


@pytest.mark.parametrize("address", [None, "127.0.0.2"])
async def test_without_a_tunnel_the_daemon_is_dialled(ssh_loopback, address):
    addresses = {"box": address} if address else {}
    ssh = SSH(["box"], options=ssh_loopback.options, tunnel=False, addresses=addresses)
    async with ssh.open(settings=PATIENT) as hosts:
        assert hosts.address == (address or "127.0.0.1")
        assert len(children_named("ssh")) == 1


def test_a_shared_connection_is_used_and_left_as_it_was(ssh_loopback):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        forward = f"LocalForward 127.0.0.1:{free.getsockname()[1]} 127.0.0.1:9"
    shared = f"ControlMaster auto\nControlPath {ssh_loopback.folder}/c\nExitOnForwardFailure yes"
    ssh_loopback.configure(f"{forward}\n{shared}")

    def forwards():
        return [
            each.laddr for each in psutil.Process(master.pid).net_connections() if not each.raddr
        ]

    async def use():
        async with SSH(["box"], options=ssh_loopback.options).open(settings=PATIENT):
            assert len(forwards()) == 2

    with subprocess.Popen(["ssh", *ssh_loopback.options, "-N", "box"]) as master:
        try:
            wait_until((ssh_loopback.folder / "c").exists)
            before = wait_until(forwards)
            (ssh_loopback.folder / "user.pub").write_text("")  # nobody else can log in now
            trio.run(use)
            assert forwards() == before
        finally:
            master.terminate()


@pytest.mark.parametrize(
    ("hosts", "options", "message"),
    [
        (["box", "dead"], {}, "ssh dead exited with status 255: .*Connection refused"),
        (["misspelt@box"], {}, "ssh misspelt@box exited with status 255: .*Permission denied"),
        (["box"], {"python": "/no/python"}, "status 127: .*/no/python.*; set `python`"),
        (["box"], {"python": [sys.executable, "-S"]}, "No module named monarch_trio; set `python`"),
    ],
)
async def test_a_start_that_fails_says_why_and_leaves_nothing(
    ssh_loopback, hosts, options, message
):
    with pytest.raises(ConnectionError, match=message):
        async with SSH(hosts, options=ssh_loopback.options, **options).open(settings=PATIENT):
            pytest.fail("the block was entered")
    assert not children_named("ssh")


async def test_a_server_that_forbids_tunnels(ssh_loopback, caplog):
    keys = ssh_loopback.folder / "user.pub"
    keys.write_text(f"no-port-forwarding {keys.read_text()}")
    with pytest.raises(ConnectionError, match="if box forbids forwarding ports, set `tunnel`"):
        async with SSH(["box"], options=ssh_loopback.options).open(settings=PATIENT):
            pytest.fail("the block was entered")
    assert "administratively prohibited" in caplog.text


async def test_more_hosts_than_a_server_lets_log_in_at_once(ssh_loopback):
    home = ssh_loopback.folder / "home"
    arrive = ["sh", "-c", 'touch "$HOME/$$"; cat >/dev/null']

    async def start():
        ssh = SSH(["box"] * 24, options=ssh_loopback.options, python=arrive)
        async with ssh.open(settings=PATIENT):
            pytest.fail("the block was entered")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(start)
        await eventually(lambda: len(os.listdir(home)) == 24)
        nursery.cancel_scope.cancel()
    assert not children_named("ssh")


async def test_a_machine_without_ssh(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConnectionError, match="cannot run ssh: No such file"):
        async with SSH(["127.0.0.1"]).open():
            pytest.fail("the block was entered")


async def test_a_start_that_hangs_has_a_deadline(ssh_loopback):
    hang = ["sh", "-c", "cat >/dev/null"]
    with pytest.raises(ConnectionError, match=r"took over 0\.5 s"):
        async with SSH(["box"], options=ssh_loopback.options, python=hang).open(
            settings=Settings(launch=0.5)
        ):
            pytest.fail("the block was entered")
    assert not children_named("ssh")


async def test_a_lost_host_is_told_at_once_and_can_be_started_again(ssh_loopback):
    failures = []

    async def note(failure):
        failures.append(failure)
        return True

    async with SSH(["box"], options=ssh_loopback.options).open(settings=PATIENT) as hosts:
        async with hosts.spawn_procs(preload=[]).supervised(note) as procs:
            daemon = (await procs._invoke("daemon", os.getppid)).item(hosts=0)
            os.kill(daemon, signal.SIGKILL)
            await eventually(lambda: failures)
        assert "ssh box exited with status 137" in failures[0].headline
        await hosts.reattach()
        async with probes_on(hosts) as probes:
            assert await probes.daemon.call_one() != daemon
        assert len(children_named("ssh")) == 2


async def test_a_daemon_that_is_cut_off_exits(ssh_lan, lan):
    machine, _, gateway = ssh_lan.hosts
    settings = Settings(liveness=3, handshake=30, grace=0.2)
    daemons = []

    async def lose_the_network():
        ssh = SSH(["one"], options=ssh_lan.options)
        async with ssh.open(settings=settings) as hosts, probes_on(hosts) as probes:
            daemons.append(await probes.daemon.call_one())
            lan.partition(machine, gateway)
            await trio.sleep_forever()

    with pytest.raises(MeshFailure, match="was lost"):
        await lose_the_network()
    assert not children_named("ssh")
    await eventually(lambda: is_gone(daemons[0]))


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_everything_ends_with_the_controller(ssh_loopback, tmp_path, number):
    write_config(tmp_path, ssh_loopback, ["box"])
    with controller_in(tmp_path) as controller:
        fork, pids = pids_of(controller)
        pids += {each.pid for each in psutil.Process(controller.pid).children()} - {fork}
        assert len(pids) == 5  # a proc, its daemon, two ssh and the controller's daemon
        if number == signal.SIGINT:
            os.killpg(controller.pid, number)  # as a terminal does
            assert controller.wait() == -number
        controller.kill()
        wait_until(lambda: all(map(is_gone, pids)))
