"""Leasing worlds from a provider."""

import re
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest
import trio
from pool_rig import Resident, daemon_of

from monarch_trio import HostMesh, MeshFailure, Settings, Workspace
from monarch_trio.pool import PoolDeviceMeshProvider, System, WorldState, local_bootstrap

HOLDER = """
import sys, trio
from monarch_trio.pool import *

async def main(url, key):
    provider = PoolDeviceMeshProvider(1, 1, System(url, key=key))
    async with provider.new_hosts() as hosts, hosts.spawn_procs():
        print("holding")
        await trio.sleep_forever()

trio.run(main, *sys.argv[1:])
"""

LOCAL_HOLDER = """
import contextlib, signal, trio
from monarch_trio.pool import *

async def main():
    async with local_bootstrap(preload=False) as pool, pool.provider.new_hosts() as hosts:
        async with hosts.spawn_procs():
            print("holding")
            await trio.sleep_forever()

signal.signal(signal.SIGINT, signal.default_int_handler)
with contextlib.suppress(KeyboardInterrupt):
    trio.run(main)
"""


def descendants():
    return {each.pid for each in psutil.Process().children(recursive=True)}


async def test_lose_a_world_take_another_and_leave_nothing():
    before = descendants()
    async with local_bootstrap(0, hosts=2, gpus=1, preload=False) as pool:
        async with trio.open_nursery() as nursery:
            for name in "ab":
                nursery.start_soon(partial(pool.spawn_mesh, name, labels={"name": name}))
        assert sorted(pool.get_mesh_worlds()) == ["a", "b"]

        async def use_a_world(*, then_kill):
            async with (
                pool.provider.new_hosts() as hosts,
                hosts.spawn_procs(preload=[]) as procs,
                procs.spawn("residents", Resident) as residents,
            ):
                names, points = zip(*(await residents.where.call()).values(), strict=True)
                assert points == ({"hosts": 0, "gpus": 0}, {"hosts": 1, "gpus": 0})
                used.extend(set(names))
                if then_kill:
                    await pool.kill_mesh(names[0])
                    await trio.sleep_forever()

        used = []
        with pytest.raises(MeshFailure, match="was lost"):
            await use_a_world(then_kill=True)
        for _ in range(2):
            await use_a_world(then_kill=False)
        lost, spare, again = used
        assert lost != spare == again
        assert pool.get_mesh_worlds() == [spare]
        with pytest.raises(ValueError, match=f"there is no world '{lost}'"):
            await pool.kill_mesh(lost)
        with pytest.raises(ValueError, match="running already"):
            await pool.spawn_mesh(spare)
        await pool.spawn_mesh(lost)
        assert (await pool.system.snapshot())[lost].state is WorldState.LIVE
        family = descendants() - before
    assert len(family) > 10
    assert not [pid for pid in family if is_running(pid)]
    with pytest.raises(trio.ClosedResourceError):
        await pool.spawn_mesh()


def is_running(pid):
    """One whose files have been closed is as good as gone."""
    try:
        return psutil.Process(pid).num_fds() > 0
    except psutil.Error:
        return False


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_local_pool_ends_with_its_controller(number):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-uc", LOCAL_HOLDER], **pipes) as controller:
        try:
            assert controller.stdout.readline() == "holding\n"
            family = psutil.Process(controller.pid).children(recursive=True)
            controller.send_signal(number)
            assert controller.communicate(timeout=60) == ("", "")  # every daemon has its stderr
        finally:
            controller.kill()
    assert not [each for each in family if is_running(each.pid)]


async def test_waiters_take_turns_and_a_cancelled_one_holds_nothing():
    holders, turns = [], []

    async def take_a_turn():
        async with pool.provider.new_hosts():
            holders.append(None)
            turns.append(len(holders))
            await pool.system.snapshot()
            holders.pop()

    async with local_bootstrap(0, preload=False) as pool:
        with pytest.raises(
            TimeoutError, match=r"waited 0\.05 s for a free live world .* no worlds"
        ):
            async with pool.provider.new_hosts(0.05):
                pass
        async with trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(take_a_turn)
            await pool.spawn_mesh()
        assert turns == [1] * 5
        for milliseconds in range(0, 30, 2):
            with trio.move_on_after(milliseconds / 1000):
                await take_a_turn()
        async with pool.provider.new_hosts(60):
            with pytest.raises(TimeoutError, match=r"world_0 \(live, 1 of 1 procs joined, in use"):
                async with pool.provider.new_hosts(0):
                    pass
        with pytest.raises(TimeoutError, match="world of 2 procs"):
            async with PoolDeviceMeshProvider(1, 2, pool.system).new_hosts(0):
                pass


async def test_a_world_is_not_leased_to_two_controllers_and_returns_when_one_is_killed(cluster):
    cluster.join("W[0]")
    provider = PoolDeviceMeshProvider(1, 1, cluster.system)
    command = [sys.executable, "-uc", HOLDER, cluster.url, cluster.key]
    async with HostMesh.local(), trio.open_nursery() as nursery:
        other = await nursery.start(
            partial(trio.run_process, stdout=subprocess.PIPE, check=False), command
        )
        async with other.stdout:
            said = b""
            # The whole line, or the holder dies of writing its end to a closed pipe.
            async for chunk in other.stdout:
                if (said := said + chunk).endswith(b"\n"):
                    break
        assert said == b"holding\n"
        with pytest.raises(TimeoutError, match="in use"):
            async with provider.new_hosts(0.1):
                pass
        other.kill()
        async with provider.new_hosts(60) as hosts:
            assert hosts.sizes == {"hosts": 1, "gpus": 1}


async def test_a_dead_world_that_the_system_has_not_missed_yet_is_passed_over(cluster, caplog):
    dead = cluster.join("dead[0]", "--supervision-update-interval-in-sec=600")
    daemon_of(dead).kill()
    dead.wait()
    provider = PoolDeviceMeshProvider(1, 1, cluster.system)
    async with HostMesh.local():
        with pytest.raises(TimeoutError, match="dead was passed over: cannot reach"):
            async with provider.new_hosts(0):
                pass
        cluster.join("sound[0]", "--extra-proc-labels=name=sound")
        async with provider.new_hosts() as hosts:
            assert hosts.labels == {"name": "sound"}
    assert "passing over world dead" in caplog.text


async def test_a_killed_daemon_is_missed_at_once_and_a_spare_gets_the_workspace(cluster, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "shipped.py").write_text("VALUE = 7")
    worker = cluster.join("W[0]")
    patient = System(cluster.url, key=cluster.key, settings=Settings(liveness=600))
    provider = PoolDeviceMeshProvider(1, 1, patient, workspace=Workspace([tmp_path / "code"]))

    async def work():
        async with (
            provider.new_hosts() as hosts,
            hosts.spawn_procs(preload=[]) as procs,
            procs.spawn("residents", Resident) as residents,
        ):
            assert await residents.look_up.call_one("shipped") == 7
            daemon_of(worker).kill()
            await trio.sleep(30)

    with pytest.raises(MeshFailure, match="host mesh 'W' lost"):
        await work()


async def test_device_meshes_hold_tensors_and_actors_and_are_leased_together():
    import torch

    from monarch_trio.tensors import fetch_shard

    async with local_bootstrap(2, preload=False, device_type="cpu") as pool:
        with pytest.raises(TimeoutError, match="3 free live worlds"):
            async with pool.provider.new_meshes(3, timeout_in_sec=0):
                pass
        async with pool.provider.new_meshes(2, timeout_in_sec=60) as meshes:
            pids = set()
            for mesh in meshes:
                async with mesh.procs.spawn("residents", Resident) as residents:
                    pids.add(await residents.pid.call_one())
            assert len(pids) == 2
        async with pool.provider.new_mesh() as mesh:
            assert mesh.sizes == {"hosts": 1, "gpus": 1}
            with mesh.activate():
                total = torch.ones(3).sum()
            assert (await fetch_shard(total)).item() == 3


async def test_bad_arguments(cluster):
    from monarch_trio.train import Trainer, open_training

    provider = PoolDeviceMeshProvider(1, 1, cluster.system)
    with pytest.raises(TypeError, match="expected System"):
        PoolDeviceMeshProvider(1, 1, cluster.url)
    with pytest.raises(ValueError, match="gpus"):
        PoolDeviceMeshProvider(1, 0, cluster.system)
    with pytest.raises(TypeError, match="dict of strings"):
        await cluster.system.snapshot({"rack": 1})
    with pytest.raises(ValueError, match="timeout_in_sec"):
        async with provider.new_hosts(-1):
            pass
    with pytest.raises(TypeError, match="leave per_host out"):
        async with open_training(provider, Trainer, per_host={"gpus": 2}):
            pass


def test_the_example_trains_on_in_a_spare_world(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "spare_world.py"
    done = subprocess.run([sys.executable, example], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    steps = re.findall(r"step (\d+) in (\w+): loss (.*)", done.stdout)
    numbers, worlds, losses = zip(*steps, strict=True)
    assert numbers == ("15", "30", "45", "60")
    assert worlds[0] == worlds[1] != worlds[2] == worlds[3]
    assert float(losses[3]) < float(losses[1]) < float(losses[0])
    assert "with the same weights: True" in done.stdout
    assert re.fullmatch(rf"restart 1, because host mesh '{worlds[0]}' lost .*\n", done.stderr)


def test_the_program_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "pool.md").read_text()
    program = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout == "lost a world\ntook another: {'hosts': 1, 'gpus': 2}\n"
