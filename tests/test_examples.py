"""The examples, run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parent.parent / "examples"


def run_example(name, *arguments, cwd):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, encoding="utf-8", check=False)


def held_out_losses(output, when):
    line = re.search(rf"^held-out loss {when}, by rank: (.*)$", output, re.MULTILINE)
    return [float(loss) for loss in line[1].split()]


def test_hello_prints_its_totals_and_nothing_else(tmp_path):
    done = run_example("hello.py", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[11, 12, 13, 14]\n16\n", "")


def test_training_lowers_the_loss_and_keeps_the_replicas_equal(tmp_path):
    done = run_example("train_lm.py", "--steps", "30", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    before, after = (held_out_losses(done.stdout, when) for when in ("before", "after"))
    assert after == [after[0]] * 2
    assert after[0] < 0.75 * before[0]
    assert "30/30" in done.stderr


def test_training_learns_the_text_that_the_user_names(tmp_path):
    phrase = "Größe zählt, 網 too. "
    (tmp_path / "my text.txt").write_text(phrase * 25, "utf-8")
    done = run_example("train_lm.py", "my text.txt", "--steps", "60", "--ranks", "3", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert len(held_out_losses(done.stdout, "after")) == 3
    assert phrase * 2 in done.stdout.partition("sample:\n")[2]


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
def test_training_refuses_an_unusable_file(tmp_path, content, complaint):
    if content is not None:
        (tmp_path / "input.txt").write_bytes(content)
    done = run_example("train_lm.py", "input.txt", cwd=tmp_path)
    assert done.returncode == 2
    assert complaint in done.stderr
    assert "Traceback" not in done.stderr
