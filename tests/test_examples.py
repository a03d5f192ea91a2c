"""The examples, run as a user runs them."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


def run_example(name, *arguments, cwd):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, encoding="utf-8", check=False)


def held_out_losses(output, step):
    line = re.search(rf"^held-out loss at step {step}\b.*: (.*)$", output, re.MULTILINE)
    return [float(loss) for loss in line[1].split()]


def test_hello_prints_its_totals_and_nothing_else(tmp_path):
    done = run_example("hello.py", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[11, 12, 13, 14]\n16\n", "")


def test_the_demo_recovers_lowers_the_loss_and_keeps_the_replicas_equal(tmp_path):
    done = run_example("train_lm.py", "--kill-a-rank", "--steps", "44", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    before, after = (held_out_losses(done.stdout, step) for step in (0, 44))
    assert after == [after[0]] * 2
    assert after[0] < 0.75 * before[0]
    assert re.search(r"killed by SIGKILL\n(.*\n)*.* 44/44 .*restarts=1", done.stderr)


def test_training_learns_the_text_that_the_user_names(tmp_path):
    phrase = "Größe zählt, 網 too. "
    (tmp_path / "my text.txt").write_text(phrase * 25, "utf-8")
    done = run_example("train_lm.py", "my text.txt", "--steps", "60", "--ranks", "3", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert len(held_out_losses(done.stdout, 60)) == 3
    assert phrase * 2 in done.stdout.partition("sample:\n")[2]


@pytest.mark.timeout(600)  # the first run downloads the model
def test_fine_tuning_lowers_the_loss_and_exports_the_model(tmp_path):
    (tmp_path / "book.txt").write_text("Seven purple otters audit the lighthouse. " * 40)
    options = "--steps", "3", "--context", "16", "--output", "tuned"
    done = run_example("fine_tune.py", "book.txt", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert held_out_losses(done.stdout, 3)[0] < 0.75 * held_out_losses(done.stdout, 0)[0]
    assert (tmp_path / "tuned/tokenizer.json").exists()
    (tmp_path / "tuned/model.safetensors").unlink()  # which is there, and too large to keep


def test_reinforcement_learning_balances_the_pole(tmp_path):
    done = run_example("reinforce.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    first, *_, last = map(int, re.findall(r"up for (\d+) ticks", done.stdout))
    assert first < 30
    assert last > 120


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "cannot read input.txt: No such file or directory"),
        (b"", "input.txt is empty"),
        (b"too short", "input.txt has only 9 characters; training needs 490"),
        (b"\xff" * 1000, "input.txt is not UTF-8 text"),
    ],
    ids=["missing", "empty", "short", "binary"],
)
def test_training_refuses_an_unusable_file(tmp_path, monkeypatch, capsys, content, complaint):
    if content is not None:
        (tmp_path / "input.txt").write_bytes(content)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(sys, "argv", ["train_lm.py", "input.txt"])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(EXAMPLES / "train_lm.py"), run_name="__main__")
    assert complaint in capsys.readouterr().err
