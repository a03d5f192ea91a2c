"""Whatever is killed, and whenever, the body sees the same steps and the weights end the same."""

import os
import signal
import tempfile
from pathlib import Path

import psutil
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from shared_hosts import on_hosts
from toy_trainers import Config, Kill, Toy, follow, open_toy, outcome

from monarch_trio import HostMesh, MeshFailure, Restart, endpoint

RANKS = st.integers(0, 2)
KILLS = st.one_of(
    st.builds(Kill, RANKS, st.sampled_from(["forward", "backward"]), st.integers(1, 14)),
    st.builds(Kill, RANKS, st.sampled_from(["evaluate", "recorded"]), st.sampled_from([3, 9, 12])),
    st.builds(Kill, RANKS, st.just("file"), st.integers(1, 12)),
    # The first rank also commits and prunes.
    st.builds(Kill, st.just(0), st.just("file"), st.integers(1, 70)),
    st.builds(Kill, RANKS, st.just("constructor")),
)


@pytest.fixture(scope="module")
def undisturbed(one_host, tmp_path_factory):
    config = Config(tmp_path_factory.mktemp("undisturbed"))
    return one_host.run(lambda hosts: outcome(hosts, config)), metrics_of(config)


def metrics_of(config):
    return (config.folder / "run" / "metrics.jsonl").read_text()


@settings(max_examples=int(os.environ.get("RECOVERY_EXAMPLES", 12)))
@given(kills=st.lists(KILLS, min_size=1, max_size=2, unique=True))
@example(kills=[Kill(1, "backward", 6)])
@example(kills=[Kill(2, "recorded", 12), Kill(0, "file", 9)])
def test_a_kill_at_any_moment_changes_nothing(one_host, undisturbed, kills):
    with tempfile.TemporaryDirectory() as folder:
        config = Config(Path(folder), tuple(kills))
        seen = one_host.run(lambda hosts: outcome(hosts, config))
        assert config.marks()
        assert (seen, metrics_of(config)) == undisturbed
        assert not list(config.folder.glob("run/damaged-*"))


@on_hosts
async def test_without_checkpoints_a_recovery_starts_again(one_host, undisturbed, tmp_path, caplog):
    config = Config(tmp_path, (Kill(1, "forward", 8),))
    async with open_toy(one_host, config, checkpoints=None) as run:
        assert await follow(run) == undisturbed[0]
        assert run.restarts == 1
    [message] = caplog.messages
    assert "restart 1" in message
    assert "ranks=1/3" in message
    assert "SIGKILL" in message


@pytest.mark.parametrize(
    "options",
    [{"sharded": True}, {"static_graph": True}, {"accumulate": 3}, {"workers": 2}],
    ids=lambda options: next(iter(options)),
)
@on_hosts
async def test_other_ways_of_training_recover_exactly(one_host, tmp_path, options):
    config = Config(tmp_path, (Kill(2, "backward", 8), Kill(0, "forward", 12)), **options)
    assert await outcome(one_host, config) == await outcome(one_host, Config(**options))
    assert len(config.marks()) == 2


@on_hosts
async def test_a_checkpoint_that_was_damaged_meanwhile_is_passed_over(
    one_host, undisturbed, tmp_path
):
    async with open_toy(one_host, Config(tmp_path)) as run:
        early, _ = await follow(run, 12)
        await run._keeper.attempt.finish_write()
        (tmp_path / "run/step-00000008/rank-1.pickle").write_bytes(b"")
        os.kill((await run.trainers.pid.call()).values()[0], signal.SIGKILL)
        late, weights = await follow(run)
    assert (early + late, weights) == undisturbed[0]
    assert list(tmp_path.glob("run/damaged-step-00000008-*"))


@on_hosts
async def test_a_spent_budget_raises_the_death(one_host, tmp_path):
    config = Config(tmp_path, (Kill(0, "forward", 2), Kill(1, "forward", 7)))
    with pytest.raises(MeshFailure, match="SIGKILL") as caught:
        await outcome(one_host, config, restart=Restart(1, within=600))
    assert caught.value.points == [{"ranks": 1}]
    assert "no restart left" in caught.value.__notes__[-1]


class OnHosts(Toy):
    @endpoint
    def daemon_pid(self) -> int:
        """The ancestor that the controller's own daemon started for this host."""
        return next(p.pid for p in psutil.Process().parents() if p.net_connections("tcp"))


@on_hosts
async def test_a_lost_local_host_is_started_again(two_hosts, tmp_path):
    expected = await outcome(two_hosts, Config(), ranks=2)
    async with open_toy(two_hosts, Config(tmp_path), ranks=2, trainer=OnHosts) as run:
        early, _ = await follow(run, 6)
        pid = await run.trainers.slice(hosts=1, ranks=0).daemon_pid.call_one()
        assert psutil.Process(pid) in psutil.Process().children(recursive=True)
        os.kill(pid, signal.SIGKILL)
        late, weights = await follow(run)
        assert run.restarts >= 1
    assert (early + late, weights) == expected


async def test_the_death_of_the_controllers_own_daemon_is_not_waited_out():
    with pytest.raises(MeshFailure, match=r"daemon .* has died"):  # noqa: PT012
        async with HostMesh.local() as hosts, open_toy(hosts, Config(), host_patience=None) as run:
            daemon = psutil.Process((await run.trainers.pid.call()).values()[0]).parent()
            assert daemon in psutil.Process().children(recursive=True)
            daemon.kill()
            await follow(run, 10**9)
