"""Attaching to daemons, sharing them, leaving them and shutting them down."""

import os
import signal
import socket
import sys
from functools import partial

import psutil
import pytest
import trio
from host_actors import Probe
from host_rig import Relay, are_gone, open_probes, read_line, run_command, run_controller, until

from monarch_trio import ActorError, HostMesh, MeshFailure, Settings

ANOTHER_CONTROLLER = """
    async with (
        HostMesh.attach(args[1:], key=args[0]) as hosts,
        hosts.spawn_procs() as procs,
        procs.spawn("probes", Probe) as probes,
    ):
        await probes.note.call(-1)
        print(*(await probes.pid.call()).values())
        await trio.sleep_forever()
"""


@pytest.fixture
def urls(daemons):
    return [daemon.url for daemon in daemons]


@pytest.fixture
def dead_url():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield f"wss://127.0.0.1:{unused.getsockname()[1]}"


async def attach_and_leave(urls, **options):
    async with HostMesh.attach(urls, **options):
        pass


async def test_g1_a_daemon_is_clean_after_each_controller(start_daemon, key, tmp_path):
    daemon = start_daemon()
    idle = daemon.family()
    for _ in range(2):
        async with open_probes([daemon.url], key, {"gpus": 2}) as probes:
            assert probes.sizes == {"hosts": 1, "gpus": 2}
            assert set((await probes.pid.call()).values()) == daemon.family() - idle
        assert daemon.family() == idle

    async with run_controller(tmp_path, ANOTHER_CONTROLLER, key, daemon.url) as controller:
        assert daemon.family() | {int(await read_line(controller))} == daemon.family() != idle
    await until(lambda: daemon.family() == idle)
    async with HostMesh.attach([daemon.url], key=key) as hosts:
        await hosts.shutdown()
    assert await daemon.exit() == (0, "")


async def test_stop_frees_what_this_controller_started(urls, key):
    async with (
        HostMesh.attach(urls, key=key) as hosts,
        hosts.spawn_procs(preload=[]) as procs,
        procs.spawn("probes", Probe) as probes,
    ):
        pids = (await probes.pid.call()).values()
        await hosts.stop()
        assert are_gone(pids)
        with pytest.raises(trio.ClosedResourceError):
            hosts.spawn_procs()
    await attach_and_leave(urls, key=key)


async def test_controllers_share_daemons_with_names_of_their_own(urls, key, tmp_path):
    async with open_probes(urls, key) as probes:
        async with run_controller(tmp_path, ANOTHER_CONTROLLER, key, *urls) as other:
            theirs = list(map(int, (await read_line(other)).split()))
            assert (await probes.noted.call()).values() == [[], []]
            assert not set(theirs) & set((await probes.pid.call()).values())
        await until(partial(are_gone, theirs))
        assert (await probes.echo.call(1)).values() == [1, 1]


async def test_shutdown_refuses_while_any_daemon_has_another_controller(
    start_daemon, key, tmp_path
):
    shared, private = start_daemon(), start_daemon()
    async with run_controller(tmp_path, ANOTHER_CONTROLLER, key, shared.url) as other:
        pid = int(await read_line(other))
        for order in ([shared, private], [private, shared]):
            async with HostMesh.attach([each.url for each in order], key=key) as hosts:
                with pytest.raises(RuntimeError, match="another controller is attached") as caught:
                    await hosts.shutdown()
                assert shared.url in str(caught.value)
                assert private.url not in str(caught.value)
        assert psutil.pid_exists(pid)
    await until(partial(are_gone, [pid]))
    async with HostMesh.attach([shared.url, private.url, shared.url], key=key) as hosts:
        await hosts.shutdown()
    assert await shared.exit() == await private.exit() == (0, "")


async def test_g8_a_frozen_controller_keeps_its_lease(urls, key, tmp_path):
    body = """
        async with (
            HostMesh.attach(args[1:], key=args[0], settings=Settings(liveness=2)) as hosts,
            hosts.spawn_procs() as procs,
            procs.spawn("probes", Probe) as probes,
        ):
            print("ready")
            os.kill(os.getpid(), 19)
            print(*(await probes.echo.call("alive")).values())
    """
    async with run_controller(tmp_path, body, key, *urls) as controller:
        await read_line(controller)
        await until(lambda: psutil.Process(controller.pid).status() == psutil.STATUS_STOPPED)
        await trio.sleep(3)  # longer than the lease
        controller.send_signal(signal.SIGCONT)
        assert await read_line(controller) == "alive alive"


async def test_g1_local_hosts_are_daemons_that_end_with_their_block():
    before = psutil.Process().children(recursive=True)
    async with (
        HostMesh.local(hosts=2) as hosts,
        hosts.spawn_procs(preload=[]) as procs,
        procs.spawn("probes", Probe) as probes,
    ):
        parents = (await probes.run.call(os.getppid)).values()
        listening = [
            [each.laddr.ip for each in psutil.Process(pid).net_connections() if not each.raddr]
            for pid in [os.getpid(), *set(parents)]
        ]
        assert listening == [[], ["127.0.0.1"], ["127.0.0.1"]]
    assert set(psutil.Process().children(recursive=True)) <= set(before)


async def test_one_dead_address_of_four_is_named_and_the_others_are_released(
    start_daemon, urls, dead_url, key
):
    third = start_daemon()
    patient = Settings(liveness=1000, handshake=1000)  # so only a goodbye can release a daemon
    with pytest.raises(ConnectionError, match=f"{dead_url}: the connection was refused"):
        await attach_and_leave([*urls, third.url, dead_url], key=key, settings=patient)
    async with HostMesh.attach([third.url], key=key) as hosts:
        await hosts.shutdown()
    assert await third.exit() == (0, "")


async def test_a_daemon_is_released_at_whatever_step_attaching_is_cancelled(
    start_daemon, key, nursery
):
    daemon = start_daemon(listen="ws://127.0.0.1:0")
    relay = await nursery.start(Relay(daemon).serve)
    async with HostMesh.local(settings=Settings(liveness=1000, handshake=1000)):
        for step in range(1, 4):  # the upgrade, the challenge and the welcome
            relay.freeze_at_answer(step)
            async with trio.open_nursery() as attempt:
                attempt.start_soon(partial(attach_and_leave, [relay.url], key=key))
                await relay.holding.wait()
                attempt.cancel_scope.cancel()
            await attach_and_leave([daemon.url], key=key)  # by now, our own daemon has heard
            relay.thaw()
        await until(lambda: relay.active == 0)
    async with HostMesh.attach([daemon.url], key=key) as hosts:
        await hosts.shutdown()
    assert await daemon.exit() == (0, "")


async def test_each_mistake_has_its_own_error_that_names_the_address(urls, key, tmp_path, nursery):
    async def serve_a_page(stream):
        await stream.receive_some()
        await stream.send_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi")

    (web,) = await nursery.start(partial(trio.serve_tcp, serve_a_page, 0, host="127.0.0.1"))
    web_url = f"ws://127.0.0.1:{web.socket.getsockname()[1]}"
    run_command("keygen", other_key := tmp_path / "other.key")
    secure, plain = urls
    async with HostMesh.local():  # one daemon of our own serves all attempts
        for url, key_file, complaint in [
            (secure, other_key, "its certificate is not that of our key"),
            (plain, other_key, "key"),
            (plain.replace("ws:", "wss:"), key, "dial it with ws://"),
            (secure.replace("wss:", "ws:"), key, "wss://"),
            (web_url, key, "not as a monarch-trio host"),
        ]:
            with pytest.raises(ConnectionError, match=f"^cannot reach {url}: .*{complaint}"):
                await attach_and_leave([url], key=key_file)
        await attach_and_leave(urls, key=key)


@pytest.mark.parametrize(
    ("pretence", "complaint"),
    [
        ("PYTHON_VERSION = '3.99'", r"the host runs Python 3\.99 and the dialler Python 3\."),
        ("PROTOCOL_VERSION = 99", "protocol .*99"),
    ],
)
async def test_a_daemon_of_another_version(pretence, complaint, start_daemon, key):
    program = (
        f"from monarch_trio._network import handshake; handshake.{pretence};"
        "from monarch_trio.cli import main; main()"
    )
    daemon = start_daemon(command=[sys.executable, "-c", program])
    with pytest.raises(ConnectionError, match=f"{daemon.url}: .*{complaint}"):
        await attach_and_leave([daemon.url], key=key)


def test_bad_arguments_are_refused_before_anything_starts(key, tmp_path):
    for urls in ([], "node1", iter([])):
        with pytest.raises(ValueError, match="a list of at least one URL"):
            HostMesh.attach(urls, key=key)
    with pytest.raises(ValueError, match="'node1:x' is not an address"):
        HostMesh.attach(["node1:x"], key=key)
    with pytest.raises(ValueError, match="there is no key file"):
        HostMesh.attach(["node1"], key=tmp_path / "absent")
    for content in (b"", b"0\x82\x01\xff", b"/etc/hostname"):
        (ca := tmp_path / "ca").write_bytes(content)
        with pytest.raises(ValueError, match=f"{ca} holds no certificate in PEM form"):
            HostMesh.attach(["node1"], key=key, ca=ca)


async def test_strangers_are_refused_while_a_controller_carries_on(daemons, key):
    plain = daemons[1]
    upgrade = (
        b"GET / HTTP/1.1\r\nHost: x\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
        b"Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
    )
    async with open_probes([plain.url], key) as probe:
        answers = []
        for said in (bytes(range(256)), upgrade, upgrade + b"Origin: http://localhost\r\n\r\n"):
            async with await trio.open_tcp_stream("127.0.0.1", plain.port) as stream:
                await stream.send_all(said)
                assert await probe.echo.call_one(1) == 1
                if said != upgrade:
                    answers.append(await stream.receive_some())
        assert answers[-1].startswith(b"HTTP/1.1 403")
        assert not answers[0].startswith(b"HTTP/1.1 101")
        assert await probe.echo.call_one(2) == 2


async def test_a_python_that_cannot_run_harms_nobody_else(urls, key):
    async with open_probes(urls, key) as probes, HostMesh.attach(urls, key=key) as hosts:
        for python in ("/no/such/python", "/bin/false"):
            with pytest.raises(MeshFailure, match="could not be started"):
                async with hosts.with_python_executable(python).spawn_procs(preload=[]):
                    pass
        assert (await probes.echo.call(1)).values() == [1, 1]


async def test_a_later_controller_gets_no_stale_copy_of_a_preloaded_module(
    urls, key, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(tmp_path)
    for edition in ("first", "the second"):
        (tmp_path / "edited.py").write_text(f"EDITION = {edition!r}")
        async with (
            HostMesh.attach(urls[:1], key=key) as hosts,
            hosts.spawn_procs(preload=["edited"]) as procs,
            procs.spawn("probe", Probe) as probe,
        ):
            assert await probe.run.call_one(eval, "__import__('edited').EDITION") == edition


async def test_procs_get_the_daemons_environment_and_the_controllers_folder(
    start_daemon, key, tmp_path, monkeypatch
):
    daemon = start_daemon(env={**os.environ, "WHOSE": "the daemon's"})
    monkeypatch.setenv("WHOSE", "the controller's")
    monkeypatch.chdir(tmp_path)
    async with open_probes([daemon.url], key) as probe:
        assert await probe.run.call_one(os.getenv, "WHOSE") == "the daemon's"
        assert await probe.run.call_one(os.getcwd) == str(tmp_path)
        with pytest.raises(ActorError, match="FileNotFoundError"):
            await probe.run.call_one(os.stat, "absent")
