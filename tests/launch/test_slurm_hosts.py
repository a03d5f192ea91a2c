import os
import re
import signal
import sys
import textwrap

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

from monarch_trio import MeshFailure
from monarch_trio.launch import Slurm
from monarch_trio.launch._jobs import _BATCH, STEP_NAME


async def refuse(launcher):
    async with launcher.open(settings=PATIENT):
        pytest.fail("the block was entered")


async def test_a_job_is_submitted_and_cancelled(slurm):
    comment = HOSTILE.replace("\n", "")
    launcher = Slurm(
        nodes=2,
        partition="main",
        account="research",
        time=5,
        gpus_per_node=2,
        cpus_per_node=3,
        memory="100M",
        options=[f"--comment={comment}"],
        env={"TEXT": HOSTILE},
    )
    async with launcher.open(settings=PATIENT) as hosts, probes_on(hosts) as probes:
        assert slurm.jobs("%D %a %l %C %m %k") == [f"2 research 5:00 6 100M {comment}"]
        networks = await probes.slice(hosts=1).networks_of.call_one(probes)
        assert networks == [network_of(node) for node in slurm.nodes]
        assert hosts.slice(hosts=1).address == slurm.nodes[1].ip
        expected = {"TEXT": HOSTILE, "CUDA_VISIBLE_DEVICES": "0,1", "SLURM_CPUS_ON_NODE": "3"}
        for name, value in expected.items():
            assert (await probes.variable.call(name)).values() == [value] * 2
        daemons = (await probes.daemon.call()).values()
        assert_key_is_hidden(hosts, daemons, slurm.folder)
    assert all(map(is_gone, daemons))
    assert (slurm.jobs(), children_named("srun")) == ([], [])


def test_the_run_command_uses_the_allocation_that_it_is_in(slurm, tmp_path):
    (tmp_path / "monarch.toml").write_text('[it]\nkind = "slurm"\n')
    script = """
        import os
        names = "RANK WORLD_SIZE SLURM_JOB_ID SLURMD_NODENAME SLURM_CPUS_ON_NODE"
        print(*map(os.environ.get, [*names.split(), "CUDA_VISIBLE_DEVICES"]))
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    command = f"{sys.executable} -m monarch_trio run --hosts it --fresh script.py"
    shape = ["--nodes=2", "--ntasks-per-node=2", "--cpus-per-task=2", "--gpus-per-task=1"]
    job = slurm.submit(*shape, f"--chdir={tmp_path}", "--output=log", f"--wrap={command}")
    wait_until(lambda: not slurm.jobs(), seconds=100)
    log = (tmp_path / "log").read_text()
    assert sorted(re.findall(r"\d 2 .*", log)) == [f"0 2 {job} n1 4 0,1", f"1 2 {job} n2 4 0,1"], (
        log
    )


async def test_a_job_is_joined_by_name_once_it_runs_and_is_left_running(slurm, caplog):
    name = "a job, it's|odd"
    job = slurm.submit("--nodes=2", "--gpus=3", "--hold", f"--job-name={name}")
    other = slurm.submit("--hold", "--job-name=a job")

    async def release():
        await eventually(lambda: f"Slurm job {job} is PENDING (JobHeld" in caplog.text)
        slurm.run("scontrol", "release", job)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(release)
        async with Slurm(job=name).open(settings=PATIENT) as hosts, probes_on(hosts) as probes:
            gpus = await probes.variable.call("CUDA_VISIBLE_DEVICES")
            assert sorted(gpus.values()) == ["0", "0,1"]
    await eventually(lambda: not slurm.steps())
    assert sorted(slurm.jobs()) == sorted([job, other])
    with pytest.raises(ConnectionError, match=f"'nodes' is 3, and Slurm job {job} has only 2"):
        await refuse(Slurm(job=name, nodes=3))


async def test_a_name_must_belong_to_one_job(slurm):
    jobs = [slurm.submit("--hold", "--job-name=twin") for _ in range(2)]
    with pytest.raises(ConnectionError, match="no Slurm job named 'twim'; you have 'twin'"):
        await refuse(Slurm(job="twim"))
    with pytest.raises(ConnectionError, match="are all named 'twin'") as caught:
        await refuse(Slurm(job="twin"))
    assert set(re.findall(r"\d+", str(caught.value))) == set(jobs)


async def test_what_slurm_refuses_is_quoted(slurm, monkeypatch):
    with pytest.raises(ConnectionError, match=r"sbatch exited with status 1: .*invalid partition"):
        await refuse(Slurm(partition="nowhere"))
    with pytest.raises(ConnectionError, match=r"(?s)srun on n\d .* status 127: .*set `python`"):
        await refuse(Slurm(python="/no/python"))
    assert slurm.jobs() == []
    monkeypatch.setenv("SLURM_JOB_ID", "99999")
    with pytest.raises(ConnectionError, match="Invalid job id"):
        await refuse(Slurm())


async def test_a_cancelled_wait_leaves_the_queue(slurm, caplog, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "99999")
    monkeypatch.setenv("SQUEUE_PARTITION", "main")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(refuse, Slurm(partition="closed", submit=True))
        await eventually(lambda: "is PENDING (PartitionDown)" in caplog.text)
        nursery.cancel_scope.cancel()
    monkeypatch.undo()
    assert slurm.jobs() == []


async def test_a_job_that_ends_in_the_queue(slurm, caplog):
    async def cancel():
        await eventually(lambda: "is PENDING" in caplog.text)
        slurm.cancel_all()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(cancel)
        with pytest.raises(ConnectionError, match=r"Slurm job \d+ is CANCELLED"):
            await refuse(Slurm(partition="closed"))


async def test_a_lost_daemon_is_started_again_and_a_lost_job_fails_the_mesh(slurm):
    failures = []

    async def note(failure):
        failures.append(failure)
        return True

    async def lose_both():
        async with Slurm(nodes=2).open(settings=PATIENT) as hosts:
            async with hosts.spawn_procs(preload=[]).supervised(note) as procs:
                before = (await procs._invoke("daemon", os.getppid)).values()
                os.kill(before[1], signal.SIGKILL)
                await eventually(lambda: failures)
            await hosts.reattach()
            async with probes_on(hosts) as probes:
                after = (await probes.daemon.call()).values()
            assert (after[0] == before[0], after[1] == before[1]) == (True, False)
            slurm.cancel_all()
            await trio.sleep_forever()

    with pytest.raises(MeshFailure, match="host mesh 'slurm' lost"):
        await lose_both()
    assert re.search(r"srun on n2 of job \d+ exited with status 137", failures[0].headline)
    assert not children_named("srun")


def test_daemons_and_job_end_with_a_controller_that_is_killed(slurm, tmp_path):
    (tmp_path / "monarch.toml").write_text('[it]\nkind = "slurm"\n')
    with controller_in(tmp_path) as controller:
        fork, pids = pids_of(controller)
        pids += {each.pid for each in psutil.Process(controller.pid).children()} - {fork}
        assert len(slurm.jobs()) == 1
        controller.kill()
        wait_until(lambda: all(map(is_gone, pids)))
        assert (slurm.jobs(), is_gone(fork)) == ([], False)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_a_waiting_job_ends_with_its_controller(slurm, tmp_path, number):
    (tmp_path / "monarch.toml").write_text('[it]\nkind = "slurm"\npartition = "closed"\n')
    with controller_in(tmp_path) as controller:
        assert re.match(r"Slurm job \d+ is PENDING", controller.stderr.readline())
        os.killpg(controller.pid, number)
        assert controller.wait() == -number
        wait_until(lambda: not slurm.jobs())


def test_a_job_gives_up_its_nodes_once_no_daemon_runs_in_it(slurm, tmp_path):
    """Its script runs alone here, as when all of the login node's processes have been killed."""
    step = f"srun --job-name={STEP_NAME} sh -c 'touch up; until [ -e done ]; do sleep .1; done'"
    count_rounds = 'sleep() { echo >>rounds; command sleep "$1"; }'
    batch = _BATCH.format(seconds=0.1, step=STEP_NAME)
    script = f"{step} &\nuntil [ -e up ]; do sleep .1; done\n{count_rounds}\n{batch}"
    (rounds := tmp_path / "rounds").touch()
    job = slurm.submit(f"--chdir={tmp_path}", f"--wrap={script}")
    wait_until(lambda: rounds.stat().st_size > 3)
    assert slurm.jobs() == [job]
    (tmp_path / "done").touch()
    wait_until(lambda: not slurm.jobs())
