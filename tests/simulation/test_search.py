"""The strategies, the model test, and searches that must find what is there."""

import itertools
import pickle
import re
import runpy
from pathlib import Path

import mesh_model
import pytest
import soak
import torch
from hypothesis import find, given, settings
from hypothesis import strategies as st
from toy_programs import Log, Writer, count_to, open_logs

from monarch_trio import ActorError, MeshFailure, Region, Restart
from monarch_trio._runtime.mailbox import Mailbox
from monarch_trio.testing import (
    CrashHost,
    DropConnection,
    KillProc,
    Partition,
    Simulation,
    current_simulation,
    explore,
    strategies,
)

EXAMPLE = Path(__file__).parents[2] / "examples" / "find_a_bug.py"

choices = st.integers(0, mesh_model.LARGEST_CHOICE)
commands = st.builds(mesh_model.Command, st.sampled_from(mesh_model.VERBS), *[choices] * 3)
scenarios = st.builds(
    mesh_model.Scenario,
    st.sampled_from([None, 1, 2, 3]),
    st.booleans(),
    st.lists(commands, min_size=2, max_size=20),
)


@settings(max_examples=150)
@given(scenarios, strategies.seeds())
def test_meshes_follow_the_model(scenario, seed):
    mesh_model.run(scenario, seed)


def test_the_model_notices_a_mailbox_that_is_out_of_order(monkeypatch):
    def take_newest(mailbox, queue, take=Mailbox.take):
        queue.reverse()
        return take(mailbox, queue)

    monkeypatch.setattr(Mailbox, "take", take_newest)
    errors = (soak.failure_of(soak.scenario_for(seed), seed) for seed in range(100))
    assert re.match(r"\('mesh \d+', \d+\) got", str(next(filter(None, errors))))


def test_the_example_finds_its_bug_shrinks_it_and_passes_once_fixed(capsys):
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    output = capsys.readouterr().out
    assert output.startswith("Found a bug: 6 updates of 1 made a weight of 5")
    assert re.search(r"Replay with: Simulation\(.*faults=\[KillProc\(1, at=\d+\)\]\)", output)
    assert output.endswith("The fixed server passes the same search.\n")


async def count_to_three(hosts):
    assert await count_to(hosts, 3) == [[0, 1, 2]] * 4


def test_a_search_tolerates_loud_failures_unless_told_not_to():
    explore(count_to_three, runs=20)
    with pytest.raises(MeshFailure) as caught:
        explore(count_to_three, kinds=[CrashHost], tolerate=())
    assert re.search(r"faults=\[CrashHost\(0[^()]*\)\]", caught.value.__notes__[-1])


def test_a_search_tolerates_a_death_that_an_endpoint_passes_on():
    runs = itertools.count()

    async def program(hosts):
        async with (
            open_logs(hosts, Restart(9)) as logs,
            hosts.spawn_procs() as procs,
            procs.spawn("writer", Writer) as writer,
        ):
            if next(runs):  # the first is the rehearsal
                current_simulation().inject(KillProc(0, at=3))
            await writer.write_now.call_one(logs)

    explore(program, None, max_faults=0, runs=3)
    runs = itertools.count()
    with pytest.raises(ActorError, match="MeshFailure"):
        explore(program, None, max_faults=0, runs=3, tolerate=())


async def echo(hosts, value, per_host=None, selection={}):  # noqa: B006
    async with hosts.spawn_procs(per_host) as procs, procs.spawn("logs", Log) as logs:
        await logs.slice(**selection).add.cast(value)
        return (await logs.read.call()).values()


@settings(max_examples=25)
@given(st.data(), strategies.extents(max_ranks=6), strategies.payloads(bulk=True))
def test_a_payload_reaches_the_slice_and_no_other_rank(data, extent, payload):
    selection = data.draw(strategies.slices(extent))
    chosen = Region.whole(extent).slice(**selection).ranks
    entries = Simulation(None).run(echo, payload, extent, selection)
    assert entries == [[payload] if rank in chosen else [] for rank in range(extent.nelements)]


@settings(max_examples=25)
@given(strategies.tensors(), strategies.fault_plans(1, steps=40, kinds=[DropConnection]))
def test_a_tensor_arrives_equal(tensor, faults):
    [[copy]] = Simulation(1, faults=faults).run(echo, tensor)
    assert copy.dtype == tensor.dtype
    assert torch.equal(copy, tensor)


def test_the_strategies_reach_the_awkward_cases():
    quick = settings(max_examples=1000, phases=["generate"])
    for awkward in (torch.Tensor.is_conj, lambda t: not t.is_contiguous(), lambda t: not t.ndim):
        find(strategies.tensors(), awkward, settings=quick)
    sizes = strategies.payloads(bulk=True).map(lambda value: len(pickle.dumps(value)))
    find(sizes, lambda size: size > 65536, settings=quick)


def test_a_plan_shrinks_to_one_mild_fault():
    plan = find(strategies.fault_plans(), lambda p: any(isinstance(f, Partition) for f in p))
    assert plan == [Partition("controller", 0, seconds=0.01)]


def test_without_hosts_only_procs_are_struck():
    assert find(strategies.fault_plans(None), bool) == [KillProc(0)]
    with pytest.raises(ValueError, match=r"Partition.* hosts=None"):
        strategies.fault_plans(None, kinds=[Partition])
