"""The examples, run as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.mark.parametrize("name", ["data_parallel.py", "pipeline.py"])
def test_training_learns_and_matches_one_process(name, tmp_path):
    command = [sys.executable, EXAMPLES / name]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    first, *_, last = map(float, re.findall(r"loss (.*)", done.stdout))
    assert last < first / 4
    assert float(re.search(r"from one process: (.*)", done.stdout)[1]) < 1e-4
