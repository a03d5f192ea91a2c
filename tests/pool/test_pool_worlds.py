"""The life of a world, and the commands `system` and `worker`."""

import pytest
from click.testing import CliRunner
from pool_rig import Resident, daemon_of, eventually, outcome

from monarch_trio import HostMesh
from monarch_trio._network.keys import Key
from monarch_trio.cli import main
from monarch_trio.pool import PoolDeviceMeshProvider, System, WorldState


@pytest.mark.parametrize("cluster", ["wss://127.0.0.1:0"], indirect=True)
async def test_a_world_is_awaited_then_live_then_unhealthy_then_evicted(cluster):
    async with HostMesh.local():
        first = cluster.join("W[0]", "--world-size=2")
        world = (await cluster.system.snapshot())["W"]
        assert (world.state, world.size) == (WorldState.AWAITING_CREATION, 2)
        second = cluster.join("W[1]")
        world = (await cluster.system.snapshot())["W"]
        assert (world.state, world.in_use) == (WorldState.LIVE, False)
        assert [proc.url for proc in world.procs] == [first.url, second.url]
        assert first.url.startswith("wss://127.0.0.1:")

        async with PoolDeviceMeshProvider(1, 2, cluster.system).new_hosts() as hosts:
            async with hosts.spawn_procs(preload=[]) as procs, procs.spawn("r", Resident) as them:
                assert (await them.gpu.call()).values() == [(0, 2), (1, 2)]
            hosts._owned.policy = carry_on
            second.terminate()
            assert outcome(second) == (0, "")
            assert "until it is evicted" in outcome(cluster.start_worker("W[1]"))[1]
            world = (await cluster.system.snapshot())["W"]
            assert str(world) == "W (unhealthy, 2 of 2 procs joined, W[1] lost, in use)"
        assert WorldState.EVICTED in await cluster.states_until_forgotten("W")
    assert outcome(first) == (
        1,
        "Error: world W was evicted, because W[1] was lost: it has exited\n",
    )


async def carry_on(failure):
    return True


async def test_labels_split_at_the_first_equals_sign_and_filter_a_snapshot(cluster):
    label = "--extra-proc-labels"
    cluster.join("A[1]", label, "query=a=b", label, "rack=1", label, "empty=")
    async with HostMesh.local():
        assert (await cluster.system.snapshot())["A"].state is WorldState.AWAITING_CREATION
        cluster.join("A[0]", label, "query=a=b", label, "rack=2")
        cluster.join("B[0]", label, "rack=1")
        worlds = await cluster.system.snapshot()
        assert [world.state for world in worlds.values()] == [WorldState.LIVE] * 2
        assert worlds["A"].procs[1].labels == {"query": "a=b", "rack": "1", "empty": ""}
        assert list(await cluster.system.snapshot({"query": "a=b"})) == ["A"]
        assert list(await cluster.system.snapshot({"rack": "1"})) == ["B"]
        assert await cluster.system.snapshot({"rack": "3"}) == {}
        with pytest.raises(TimeoutError, match=r"labelled \{'rack': '2'\}"):
            async with PoolDeviceMeshProvider(1, 1, cluster.system, labels={"rack": "2"}).new_hosts(
                0
            ):
                pass


async def test_a_silent_worker_is_lost_after_its_interval(cluster):
    worker = cluster.join("W[0]", "--supervision-update-interval-in-sec=0.5")
    daemon = daemon_of(worker)
    daemon.suspend()
    try:
        async with HostMesh.local():
            await cluster.states_until_forgotten("W")
    finally:
        daemon.resume()
    status, errors = outcome(worker)
    assert status == 1
    assert errors.startswith("Error: the system was lost")


def test_a_system_turns_away_a_worker_that_does_not_fit(cluster):
    member = cluster.join("W[0]", "--world-size=2")
    misfits = {
        "W[0] has joined already": cluster.start_worker("W[0]"),
        "a world of 2 procs has no place for W[2]": cluster.start_worker("W[2]"),
        "world W has 2 procs, not 3": cluster.start_worker("W[1]", "--world-size=3"),
    }
    for complaint, worker in misfits.items():
        status, errors = outcome(worker)
        assert (status, errors.splitlines()) == (1, [errors.strip()])
        assert complaint in errors
    cluster.process.terminate()
    assert outcome(cluster.process) == outcome(member) == (0, "")


async def test_only_a_system_with_the_same_key_will_do(cluster):
    worker = cluster.join("W[0]")
    async with HostMesh.local():
        with pytest.raises(ConnectionError, match="key"):
            await System(cluster.url, key=Key.ephemeral()).snapshot()
        with pytest.raises(ConnectionError, match="is a host daemon, not a `monarch-trio system`"):
            await System(worker.url, key=cluster.key).snapshot()
    cluster.url = worker.url
    assert "not a `monarch-trio system`" in outcome(cluster.start_worker("W[1]"))[1]


async def test_a_worker_takes_one_controller_at_a_time_with_or_without_a_lease(cluster):
    worker = cluster.join("W[0]")
    provider = PoolDeviceMeshProvider(1, 1, cluster.system)

    async def is_in_use():
        return (await cluster.system.snapshot())["W"].in_use

    async with HostMesh.attach([worker.url], key=cluster.key):
        with pytest.raises(ConnectionError, match="another controller is using this worker"):
            async with HostMesh.attach([worker.url], key=cluster.key):
                pass
        await eventually(is_in_use)
        with pytest.raises(TimeoutError, match="in use"):
            async with provider.new_hosts(0):
                pass


async def test_work_goes_on_when_the_system_ends(cluster):
    worker = cluster.join("W[0]")
    async with (
        PoolDeviceMeshProvider(1, 1, cluster.system).new_hosts() as hosts,
        hosts.spawn_procs(preload=[]) as procs,
        procs.spawn("residents", Resident) as residents,
    ):
        before = await residents.pid.call_one()
        cluster.process.terminate()
        assert outcome(cluster.process) == (0, "")
        with pytest.raises(ConnectionError, match=cluster.url):
            await cluster.system.snapshot()
        assert await residents.pid.call_one() == before
    assert outcome(worker) == (0, "")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--extra-proc-labels=plain"], "'plain' is not of the form name=value"),
        (["--proc-id=X[0]"], "a proc of world W is like W[0], not 'X[0]'"),
        (["--proc-id=W[-1]"], "not 'W[-1]'"),
        (["--world-id=a b"], "'a b' cannot name a world"),
        (["--proc-id=W[2]", "--world-size=2"], "has no place for W[2]"),
        (["--supervision-update-interval-in-sec=nan"], "not a time above 0"),
        (["--extra-proc-labels=a=" + "x" * 9000], "may take 8192"),
        ([f"--world-size={10**30}"], "may have 1000000 procs"),
        (["--advertise=0.0.0.0"], "no other host can dial"),
        (["--bootstrap-addr=http://127.0.0.1"], "the scheme must be"),
    ],
)
def test_bad_options_of_a_worker(tmp_path, monkeypatch, arguments, complaint):
    monkeypatch.delattr("monarch_trio.cli.pool.run_worker")  # it would take over this process
    Key.ephemeral().save(tmp_path / "key")
    usual = ["--world-id=W", "--proc-id=W[0]", "--bootstrap-addr=ws://127.0.0.1:1", "--no-preload"]
    result = CliRunner().invoke(main, ["worker", f"--key={tmp_path / 'key'}", *usual, *arguments])
    assert result.exit_code == 2
    assert complaint in result.output
