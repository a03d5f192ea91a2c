"""The listings in the README and the tutorial run, and print what is shown."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
LISTING = r"```python\n(.*?)```\n"
TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text()
PROGRAMS = re.findall(LISTING + r"\n```text\n(.*?)```", TUTORIAL, re.DOTALL)


def run(program, folder):
    (folder / "program.py").write_text(program)
    done = subprocess.run(
        [sys.executable, "program.py"], cwd=folder, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_the_readme_shows_the_first_example_and_what_it_prints(tmp_path):
    (program,) = re.findall(LISTING, (ROOT / "README.md").read_text(), re.DOTALL)
    assert (ROOT / "examples" / "hello.py").read_text().endswith(program)
    assert run(program, tmp_path).splitlines() == re.findall(r"print\(.*  # (.*)", program)


def test_every_listing_of_the_tutorial_shows_its_output():
    assert len(PROGRAMS) == TUTORIAL.count("```python") > 0


@pytest.mark.parametrize(("program", "output"), PROGRAMS, ids=range(len(PROGRAMS)))
def test_a_listing_of_the_tutorial(program, output, tmp_path):
    assert run(program, tmp_path) == output
