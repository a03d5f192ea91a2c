"""What procs print."""

import collections
import ctypes
import logging
import os
import subprocess
import sys

import pytest
from core_support import spawned

from monarch_trio import HostMesh, MeshFailure, current_rank


async def test_all_output_appears_in_whole_lines_labelled_by_rank(capfd):
    def chatter():
        for number in range(2000):  # more than a pipe holds
            sys.stdout.write(f"{current_rank().rank} ")
            sys.stdout.write(f"{number} {'x' * 100}\n")
        print("é" * 200_000)
        os.write(1, b"raw \xff\n")
        subprocess.run(["echo", "child"], check=True)
        ctypes.CDLL(None).printf(b"buffered by C")
        logging.getLogger("library").warning("logged")

    async with HostMesh.local() as hosts, spawned(hosts, count=2, name="talkers") as mesh:
        await mesh.run.call(chatter)
    captured, by_label = capfd.readouterr(), collections.defaultdict(list)
    for line in captured.out.splitlines():
        label, _, text = line.partition("] ")
        by_label[label].append(text)
    ending = ["é" * 200_000, r"raw \xff", "child", "buffered by C"]
    assert by_label == {
        f"[talkers gpus={rank}/2": [*(f"{rank} {n} {'x' * 100}" for n in range(2000)), *ending]
        for rank in range(2)
    }
    assert sorted(captured.err.splitlines()) == [f"[talkers gpus={n}/2] logged" for n in range(2)]


@pytest.mark.parametrize("stream_logs", [True, False])
async def test_half_a_line_survives_a_crash(capfd, stream_logs):
    def crash():
        print("whole\n" * 20_000 + "half", end="")
        print("of an error", end="", file=sys.stderr)
        os._exit(1)

    with pytest.raises(MeshFailure) as caught:
        async with HostMesh.local(stream_logs=stream_logs) as hosts, spawned(hosts) as probe:
            await probe.run.call(crash)
    label = "[procs gpus=0/1]"
    shown = (f"{label} whole\n" * 20_000 + f"{label} half\n", f"{label} of an error\n")
    assert capfd.readouterr() == (shown if stream_logs else ("", ""))
    assert caught.value.stderr == "of an error"


async def test_lines_that_ranks_share_can_be_folded(capfd):
    async with HostMesh.local(fold_logs=True) as hosts, spawned(hosts, count=3) as mesh:
        await mesh.run.call(lambda: print("same\nrank", current_rank().rank))
    counts = collections.Counter()
    for line in capfd.readouterr().out.splitlines():
        who, text = line.removeprefix("[procs ").split("] ")
        counts[text] += int(who[1:]) if who.startswith("x") else 1
    assert counts == {"same": 3, "rank 0": 1, "rank 1": 1, "rank 2": 1}


def test_a_closed_stdout_does_not_fail_the_mesh(program):
    script = program("""
        async def main():
            async with HostMesh.local() as hosts, hosts.spawn_procs() as procs:
                async with procs.spawn("probe", Probe) as probe:
                    await probe.run.call(print, "line\\n" * 100_000)
        trio.run(main)
        os._exit(0)  # Python itself would complain of the pipe as it exits
    """)
    script.read_until("line")
    script.process.stdout.close()
    assert (script.process.stderr.read(), script.process.wait()) == ("", 0)
