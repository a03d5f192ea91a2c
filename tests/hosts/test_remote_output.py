"""What procs on other hosts print."""

import os
import re

import pytest
from host_rig import open_probes

from monarch_trio import MeshFailure


@pytest.fixture
def urls(daemons):
    return [daemon.url for daemon in daemons]


async def test_lines_reach_the_controllers_streams_labelled_by_rank(urls, key, capsys):
    async with open_probes(urls, key) as probes:
        await probes.say.call("héllo from {hosts}")
        await probes.slice(hosts=1).say.call("trouble", error=True)
    out, err = capsys.readouterr()
    assert sorted(out.splitlines()) == [f"[procs hosts={n}/2] héllo from {n}" for n in range(2)]
    assert err == "[procs hosts=1/2] trouble\n"


async def test_more_than_a_window_of_output_and_a_last_half_line_arrive(urls, key, capsys):
    lines = [f"{number:01000}" for number in range(6000)]
    with pytest.raises(MeshFailure) as caught:  # noqa: PT012
        async with open_probes(urls[:1], key) as probe:
            await probe.say.call_one(*lines)
            await probe.run.call_one(os.write, 2, b"half a li")
            await probe.run.call_one(os._exit, 3)
    out, err = capsys.readouterr()
    assert out.splitlines() == [f"[procs hosts=0/1] {line}" for line in lines]
    assert err == "[procs hosts=0/1] half a li\n"
    assert (caught.value.exit_code, caught.value.stderr) == (3, "half a li")


async def test_identical_lines_are_folded_and_none_is_lost(urls, key, capsys):
    async with open_probes(urls, key, {"gpus": 2}, fold_logs=True) as probes:
        for _ in range(5):
            await probes.say.call("same", "same", "only {hosts}.{gpus}")
    lines = capsys.readouterr().out.splitlines()
    # How many ranks fall into one fold depends on timing, but the counts always add up.
    folds = [re.fullmatch(r"\[procs (?:x(\d)|hosts=.*)\] same", line) for line in lines]
    counts = [int(fold[1] or 1) for fold in folds if fold]
    assert sum(counts) == 40
    assert 1 < max(counts) <= 4
    assert lines.count("[procs hosts=1/2, gpus=0/2] only 1.0") == 5


async def test_without_streaming_stderr_still_explains_a_death(urls, key, capsys):
    with pytest.raises(MeshFailure, match="last words"):  # noqa: PT012
        async with open_probes(urls[:1], key, stream_logs=False) as probe:
            await probe.say.call_one("last words", error=True)
            await probe.run.call_one(os._exit, 1)
    assert capsys.readouterr() == ("", "")
