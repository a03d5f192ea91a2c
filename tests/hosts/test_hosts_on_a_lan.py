"""Daemons on real test hosts. The test's thread, and so its controller, is on another."""

import os
import sys
from functools import partial

import pytest
import trio
from host_actors import Probe, digest
from host_rig import COMMAND, MiB, are_gone, open_probes, until

from monarch_trio import ActorError, HostMesh, MeshFailure, Settings


@pytest.fixture
def laptop(lan):
    host = lan.add_host()
    with host.entered():
        yield host


@pytest.fixture
def add_node(lan, start_daemon):
    def add(*args, scheme="wss", **options):
        host = lan.add_host()
        args = [each.format(ip=host.ip) for each in args]
        host.daemon = start_daemon(*args, listen=f"{scheme}://0.0.0.0", on=host, **options)
        return host

    return add


def after(preparation):
    """The command, in a namespace for host names and mounts that a shell command has prepared."""
    return ["unshare", "--uts", "--mount", "sh", "-c", f'{preparation} && exec "$@"', "-", *COMMAND]


async def assert_all_talk(probes):
    first, second = probes.slice(hosts=0), probes.slice(hosts=1)
    assert await first.bounce.call_one(second, MiB) == MiB
    assert await second.ask.call_one(first, "back") == "back"
    assert (await probes.echo.call(bytes(MiB))).values() == [bytes(MiB)] * 2


async def test_a_controller_that_cannot_be_dialled(laptop, add_node, key):
    laptop.firewall("add rule inet testbed input tcp flags & (syn | ack) == syn drop")
    async with open_probes([add_node().ip, add_node().ip], key) as probes:
        await assert_all_talk(probes)
        assert laptop.run("ss", "-Hltn") == ""


async def test_forwarded_ports_to_hosts_whose_names_lead_nowhere(laptop, add_node, key):
    misnamed = after("hostname nowhere.invalid")
    nodes = [add_node("--advertise", "{ip}", command=misnamed) for _ in range(2)]
    for port, node in enumerate(nodes, 9000):
        laptop.start_forwarder(port, f"{node.ip}:7470")
    async with (
        HostMesh.attach(["localhost:9000", "localhost:9001"], key=key) as hosts,
        hosts.spawn_procs(preload=[]) as procs,
        procs.spawn("probes", Probe) as probes,
    ):
        await assert_all_talk(probes)
        assert hosts.slice(hosts=1).name == "nowhere.invalid"
        assert hosts.slice(hosts=1).address == nodes[1].ip


async def test_forwarded_ports_need_advertise_only_for_talk_between_hosts(laptop, add_node, key):
    for port in (9000, 9001):
        laptop.start_forwarder(port, f"{add_node().ip}:7470")
    with pytest.raises(MeshFailure, match=r"127.0.0.1:9001.*refused.*--advertise URL"):  # noqa: PT012
        async with open_probes(["127.0.0.1:9000", "127.0.0.1:9001"], key) as probes:
            answers = await probes.echo.call(2)
            await probes.slice(hosts=0).ask.call_one(probes.slice(hosts=1), 1)
    assert answers.values() == [2, 2]


@pytest.mark.parametrize("peers", ["through the proxy", "directly"])
async def test_through_nginx(peers, lan, laptop, add_node, key, tmp_path):
    proxy, bundle = lan.add_host(), b"\xef\xbb\xbf"
    for port in (443, 444):
        if peers == "directly":
            node = add_node("--advertise", "{ip}")
            ca = proxy.start_nginx(port, f"https://{node.ip}:7470")
        else:
            node = add_node(scheme="ws")
            ca = proxy.start_nginx(port, f"{node.ip}:7470")
        lan.partition(laptop, node)
        bundle += ca.read_bytes().replace(b"\n", b"\r\n")
    (tmp_path / "ca.pem").write_bytes(bundle)
    urls = [f"{proxy.ip}:443", f"{proxy.ip}:444"]
    with pytest.raises(ConnectionError, match="pass `ca` if a proxy ends TLS"):
        async with HostMesh.attach(urls, key=key):
            pass
    async with open_probes(urls, key, ca=tmp_path / "ca.pem") as probes:
        await assert_all_talk(probes)


async def test_g8_a_short_partition_is_survived_and_a_long_one_ends_both_sides(
    lan, laptop, add_node, key
):
    node = add_node()
    with pytest.raises(MeshFailure, match=f"{node.ip}:7470 has been silent for 4 s"):  # noqa: PT012
        async with open_probes([node.ip], key, settings=Settings(liveness=4)) as probe:
            pid = await probe.pid.call_one()
            lan.partition(laptop, node)
            await probe.note.cast(0, bytes(MiB))
            await probe.note.cast(1)
            await trio.sleep(0.5)  # the length of the outage
            lan.repair(laptop, node)
            notes = await probe.noted.call_one()
            lan.partition(laptop, node)
            await trio.sleep_forever()
    assert notes == [(0, digest(bytes(MiB))), (1, digest(b""))]
    await until(partial(are_gone, [pid]))
    lan.repair(laptop, node)
    async with open_probes([node.ip], key) as probe:
        assert await probe.echo.call_one(1) == 1


async def test_a_partition_between_two_hosts_costs_one_of_them(lan, laptop, add_node, key):
    async def carry_on(failure):
        await failures.send(failure)
        return True

    nodes, (failures, heard) = (add_node(), add_node()), trio.open_memory_channel(2)
    urls = [node.ip for node in nodes]
    async with (
        HostMesh.attach(urls, key=key, settings=Settings(liveness=2)) as hosts,
        hosts.spawn_procs(preload=[]).supervised(carry_on) as procs,
        procs.spawn("probes", Probe) as probes,
    ):
        await assert_all_talk(probes)
        lan.partition(*nodes)
        (lost,) = (failure := await heard.receive()).points
        assert f"{urls[lost.rank]}:7470) was lost to host" in str(failure)
        assert await probes.slice(hosts=1 - lost.rank).echo.call_one(1) == 1


async def test_a_transfer_may_take_longer_than_every_deadline(laptop, add_node, key):
    node, ballast = add_node(), os.urandom(3 * MiB)
    laptop.limit_rate(MiB)
    hasty = Settings(liveness=2, grace=1, cleanup=1, handshake=2)
    async with open_probes([node.ip], key, settings=hasty) as probe:
        await probe.note.cast(0, ballast)
        assert await probe.noted.call_one() == [(0, digest(ballast))]


async def test_a_host_that_lacks_a_module_and_has_python_elsewhere(
    laptop, add_node, key, tmp_path, monkeypatch
):
    (project := tmp_path / "project").mkdir()
    (project / "only_here.py").write_text("def greet(): pass")
    monkeypatch.chdir(project)
    monkeypatch.syspath_prepend(project)
    import only_here

    (tmp_path / "elsewhere").symlink_to(sys.prefix)
    python = str(tmp_path / "elsewhere" / "bin" / "python")
    command = after(f"hostname node7 && mount -t tmpfs none {project}")
    node = add_node(command=[python if each == sys.executable else each for each in command])
    async with open_probes([node.ip], key) as probe:
        assert await probe.run.call_one(eval, "__import__('sys').executable") == python
        with pytest.raises(ActorError, match=r"'only_here' on host node7: install it there, or"):
            await probe.run.call_one(only_here.greet)
