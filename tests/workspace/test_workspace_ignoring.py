"""Ignore files mean to a sync what they mean to git."""

import os
import random
import subprocess

import pytest
import trio
from workspace_rig import write

from monarch_trio._workspace.ignore import Rules
from monarch_trio._workspace.scan import Scanner

NAMES = ["a", "b", "a.log", "c d", "#e"]
SEGMENTS = ["a", "b", "*", "**", "*.log", "?", "[ab]", "[!a]", "a*", "c d", "\\#e", "#e", "a "]


def scan(folder, scanner=None):
    files = trio.run(trio.to_thread.run_sync, (scanner or Scanner(Rules())).scan, {"w": folder})
    return {path.removeprefix("w/") for path in files}


def git(folder, *arguments):
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    return subprocess.check_output(["git", *arguments], cwd=folder, env=env, text=True)


def listed_by_git(folder):
    return set(git(folder, "ls-files", "-z", "--others", "--exclude-standard").split("\0")[:-1])


def random_ignore_file(draw):
    def pattern():
        path = "/".join(draw.choices(SEGMENTS, k=draw.choice([1, 1, 2, 3])))
        return draw.choice(["", "!", "/", "!/"]) + path + draw.choice(["", "", "/"])

    return "\n".join(pattern() for _ in range(draw.randrange(5)))


def test_random_patterns(tmp_path):
    git(tmp_path, "init", "--quiet")
    write(
        tmp_path, {f"{folder}/{name}": "" for folder in ("a/a", "a/b/a.log", "b") for name in NAMES}
    )
    write(tmp_path, {"a.log": "", "a/a.log": ""})
    draw, scanner = random.Random(0), Scanner(Rules())
    for _ in range(150):
        places = (".git/info/exclude", ".gitignore", "a/.gitignore", "a/b/.gitignore")
        ignore_files = {place: random_ignore_file(draw) for place in places}
        write(tmp_path, ignore_files)
        assert scan(tmp_path, scanner) == listed_by_git(tmp_path), ignore_files


@pytest.mark.parametrize(
    "text",
    [b"*.log\nout/\n", b"\xef\xbb\xbf*.log\r\nout/\r\n", b"# caf\xe9\n\n*.log  \n!\n[\n\\\nout/  "],
)
def test_files_as_people_save_them(tmp_path, text):
    write(tmp_path, {".gitignore": text, "a.log": "", "out/a": "", "kept/out": ""})
    assert scan(tmp_path) == {".gitignore", "kept/out"}


def test_a_folder_inside_a_repository(tmp_path):
    git(tmp_path, "init", "--quiet")
    files = {"src/lib/a.py": "", "src/lib/a.log": "", "src/lib/b.py": "", "out/a.log": ""}
    write(tmp_path, {".gitignore": "*.log\nout/", "src/.gitignore": "/lib/b.py", **files})
    assert scan(tmp_path / "src/lib") == listed_by_git(tmp_path / "src/lib") == {"a.py"}
    assert scan(tmp_path / "out") == {"a.log"}


def test_what_is_never_synced(tmp_path):
    write(tmp_path, {".gitignore": "!*", ".git/HEAD": "", "a/__pycache__/a.pyc": "", "a/.git": ""})
    write(tmp_path, {"env/pyvenv.cfg": "", "env/lib/trio.py": ""})
    assert scan(tmp_path) == {".gitignore"}
    assert scan(tmp_path / "env") == {"pyvenv.cfg", "lib/trio.py"}
