"""The fixtures, as a user's tests have them."""

import os
import signal
import subprocess
import sys
import textwrap
import time

import pytest
import trio

from monarch_trio import Actor, HostMesh, MeshFailure, Restart, Settings, current_rank, endpoint
from monarch_trio.testing import KillProc, kill_procs, kill_this_proc


class Probe(Actor):
    @endpoint
    def where(self) -> tuple[int, int]:
        return current_rank().rank, os.getpid()

    @endpoint
    def die(self) -> None:
        kill_this_proc()


@pytest.mark.cluster(hosts=2)
async def test_one_body_runs_on_both_back_ends(hosts, mesh_backend):
    async with (
        hosts.spawn_procs({"gpus": 2}, preload=[]).supervised(Restart(2)) as procs,
        procs.spawn("probes", Probe) as probes,
    ):
        await kill_procs(procs.slice(hosts=1, gpus=0))
        with pytest.raises(MeshFailure) as caught:
            await probes.slice(hosts=0, gpus=1).die.call_one()
        assert caught.value.signal == signal.SIGKILL
        ranks, pids = zip(*(await probes.where.call()).values(), strict=True)
    assert ranks == (0, 1, 2, 3)
    assert (os.getpid() in pids) == (mesh_backend == "simulated")


@pytest.mark.cluster(settings=Settings(grace=0.5))
async def test_real_hosts_are_this_machine_by_default(real_hosts):
    assert real_hosts.sizes == {}
    assert real_hosts._node.settings.grace == 0.5


@pytest.mark.cluster(hosts=3, faults=[KillProc(1, at=20)])
async def test_simulated_hosts_take_a_plan(simulated_hosts, simulation):
    with pytest.raises(MeshFailure, match="hosts=1/3"):  # noqa: PT012
        async with simulated_hosts.spawn_procs() as procs, procs.spawn("probes", Probe) as probes:
            for _ in range(10):
                await probes.where.call()
    assert "FAULT KillProc(1, at=20)" in simulation.timeline()


async def test_hosts_that_a_simulated_test_opens_itself_are_simulated(simulation):
    async with (
        HostMesh.local(),
        HostMesh.local(hosts=2, settings=Settings(grace=1)) as hosts,
        hosts.spawn_procs() as procs,
        procs.spawn("probes", Probe) as probes,
    ):
        began = time.monotonic()
        await trio.sleep(300)
        assert time.monotonic() - began < 300
        assert (await probes.where.call()).values() == [(0, os.getpid()), (1, os.getpid())]


def run_pytest(folder, source, *arguments):
    (folder / "test_it.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:hypothesispytest", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


def test_failures_tell_of_leaks_deadlocks_and_how_to_replay(tmp_path):
    source = """
        import subprocess, pytest, trio
        from monarch_trio.testing import _leaks

        def test_leak(no_leaked_processes):
            _leaks._SECONDS_TO_END = 0
            subprocess.run("setsid sleep 54 &", shell=True, check=True)

        async def test_deadlock(simulated_hosts):
            await trio.Event().wait()

        async def test_skip(simulated_hosts):
            pytest.skip()

        def test_not_async(simulation):
            pass
    """
    output = run_pytest(tmp_path, source, "-o", "trio_mode=true", "--simulation-seed=7")
    assert "1 failed, 1 passed, 1 skipped, 2 errors" in output
    assert "the test left processes behind" in output
    assert "sleep 54" in output
    assert "in test_deadlock: await trio.Event().wait()" in output
    assert "Replay with: pytest 'test_it.py::test_deadlock' --simulation-seed=7" in output
    assert "simulated hosts are for an async test" in output


def test_a_pytest_without_the_extra_is_unharmed(tmp_path):
    for missing in ("hypothesis", "pytest_trio", "psutil"):
        (tmp_path / f"{missing}.py").write_text("raise ModuleNotFoundError(name=__name__)")
    source = """
        def test_plain(request):
            assert request.config.pluginmanager.has_plugin("monarch_trio")
    """
    output = run_pytest(tmp_path, source, "-p", "no:trio", "-W", "error")
    assert "1 passed" in output
