"""The parts of training that need no procs: batches, plain attributes, logs and the bar."""

import collections
import dataclasses
import itertools
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from toy_trainers import Augmented

from monarch_trio.train import Batches, CheckpointError, Checkpoints, Step
from monarch_trio.train._logs import Logs
from monarch_trio.train._metrics import Ledger, as_numbers
from monarch_trio.train._progress import Progress
from monarch_trio.train._values import Values


def take(batches, count):
    return [index for batch in itertools.islice(batches, count) for index in batch.tolist()]


@given(st.integers(1, 20), st.integers(1, 30), st.integers(1, 30), st.integers(0, 5))
def test_batches_of_any_size_resume_in_one_stream_of_whole_epochs(length, size, new_size, count):
    first, second = Batches(range(length), size), Batches(range(length), new_size)
    stream = take(first, count)
    second.load_state_dict(first.state_dict())
    stream += take(second, 3)
    assert stream == take(Batches(range(length), len(stream)), 1)
    assert second.epoch == len(stream) // length
    for epoch in range(second.epoch):
        assert sorted(stream[epoch * length : (epoch + 1) * length]) == list(range(length))


def test_the_order_depends_on_epoch_and_seed_and_leaves_the_random_state_alone():
    state = torch.get_rng_state()
    batches = Batches(range(30), 30)
    orders = take(batches, 1), take(batches, 1), take(Batches(range(30), 30, seed=1), 1)
    assert len(set(map(tuple, orders))) == 3
    assert take(Batches(range(3), 2, shuffle=False), 2) == [0, 1, 2, 0]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_augmentation_in_workers_does_not_depend_on_where_they_started():
    whole, resumed = Batches(Augmented(), 4, num_workers=2), Batches(Augmented(), 4, num_workers=1)
    next(whole)
    resumed.load_state_dict(whole.state_dict())
    assert torch.equal(next(whole)[1], next(resumed)[1])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Batches([], 1), "is empty"),
        (lambda: Batches(iter([1]), 1), r"needs len\(\)"),
        (lambda: Batches([1], 0), "batch_size must be at least 1"),
        (lambda: Checkpoints("runs", every=0), "every must be at least 1"),
        (lambda: Checkpoints("runs", every=1, keep=0), "keep must be at least 1"),
        (lambda: Checkpoints("", every=1), "empty name"),
        (lambda: as_numbers({"loss": torch.ones(2)}, "step()"), "'loss' .* not one number"),
        (lambda: as_numbers({"loss": "0.5"}, "step()"), "'loss' .* not one number"),
        (lambda: as_numbers({"step": 1}, "step()"), "any str but 'step'"),
    ],
)
def test_bad_input_is_named(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()


@dataclasses.dataclass
class Tally:
    hits: int = 0


@pytest.mark.parametrize(
    ("value", "change"),
    [
        ([], lambda value: value.append(1)),
        ({"a": {1}}, lambda value: value["a"].add(2)),
        (collections.deque([1], 1), lambda value: value.append(2)),
        (collections.Counter(), lambda value: value.update("a")),
        (np.zeros(3), lambda value: value.fill(1)),
        ([torch.zeros(2, dtype=torch.bfloat16)], lambda value: value[0].data.add_(1)),
        (Tally(), lambda value: setattr(value, "hits", 1)),
    ],
)
def test_a_change_inside_a_plain_attribute_is_noticed_and_can_be_undone(value, change):
    model = torch.nn.Linear(1, 1)
    attributes = {"value": value, "data": torch.arange(9), "weights": list(model.parameters())}
    values, before = Values(attributes), repr(value)
    first = values.copy()
    assert values.sort()[0] == {}
    change(value)
    model.weight.detach().add_(1)
    attributes["new"] = 1
    assert list(values.sort()[0]) == ["value", "new"]
    values.revert(first)
    assert repr(attributes["value"]) == before
    assert "new" not in attributes


def test_a_step_is_entered_once_and_only_when_every_rank_has_finished_it():
    steps = []
    ledger = Ledger({}, steps.extend)
    ledger.enter([[(1, {"a": 1}), (2, {"a": float("inf")})], [(1, {"a": 3})]])
    ledger.enter([[(1, {"a": 1}), (2, {"a": float("inf")})], [(1, {"a": 3}), (2, {"a": 0})]])
    assert [(step.number, step.metrics["a"]) for step in steps] == [(1, 2), (2, float("inf"))]


def resume_log(path, step, rows):
    logs = Logs(path, None)
    with logs.opened():
        logs.resume(step)
        logs.write_steps(rows)


ONE, TWO, THREE = (b'{"step":%d}' % number for number in (1, 2, 3))


@pytest.mark.parametrize(
    ("content", "abandoned"),
    [
        (ONE + b"\n" + TWO + b"\n" + THREE + b"\n", THREE + b"\n"),
        (ONE + b'\n{"step":2,"lo', b'{"step":2,"lo\n'),
        (ONE + b"\n" + TWO, None),
        (b"\xef\xbb\xbf" + ONE + b"\r\n\r\n" + TWO + b"\r\n", None),
    ],
    ids=["ahead", "torn", "no final newline", "saved on Windows"],
)
def test_a_resumed_log_has_each_step_once_and_loses_nothing(tmp_path, content, abandoned):
    path, rest = tmp_path / "log", tmp_path / "log.abandoned"
    path.write_bytes(content)
    resume_log(path, 2, [(2, {}), (3, {'a\n"': float("nan")})])
    assert path.read_text("utf-8-sig").encode().split() == [ONE, TWO, b'{"step":3,"a\\n\\"":null}']
    assert (rest.read_bytes() if rest.exists() else None) == abandoned


def test_a_full_disk_is_named_once(tmp_path):
    (tmp_path / "log").write_bytes(THREE + b"\n")
    (tmp_path / "log.abandoned").symlink_to("/dev/full")
    with pytest.raises(CheckpointError, match=r"metrics to .*log\.abandoned.*No space left"):
        resume_log(tmp_path / "log", 2, [])
    assert (tmp_path / "log").read_bytes() == THREE + b"\n"
    logs = Logs(Path("/dev/full"), None)
    with pytest.raises(CheckpointError, match="No space left"), logs.opened():
        logs.write([(1, {})])


def test_a_controller_does_not_need_torch():
    program = "import sys, monarch_trio.train; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_file_that_is_no_log_is_left_alone(tmp_path):
    (tmp_path / "notes").write_text("my notes")
    with pytest.raises(ValueError, match=r"line 1 of .*notes is not a step's metrics"):
        resume_log(tmp_path / "notes", 0, [])
    assert (tmp_path / "notes").read_text() == "my notes"


def test_on_a_terminal_the_bar_makes_way_for_what_is_printed(monkeypatch):
    screen, device = pty.openpty()
    with open(device, "w", buffering=1) as terminal:
        monkeypatch.setattr(sys, "stdout", terminal)
        progress = Progress(terminal)
        with progress.opened():
            progress.begin(0, 10)
            progress.update(Step(5, {"other": 1, "loss": 0.25}, []), restarts=2)
            print("evaluated")
        assert sys.stdout is terminal
        print("end")
        shown = b""
        while not shown.endswith(b"end\r\n"):
            shown += os.read(screen, 4096)
    os.close(screen)
    _, bar, printed, last = shown.decode().split("\r\x1b[K")
    assert "50%|" in bar
    assert bar.endswith("step/s, loss=0.25, restarts=2]")
    assert printed == "evaluated\r\n"
    assert last.endswith("restarts=2]\r\nend\r\n")
