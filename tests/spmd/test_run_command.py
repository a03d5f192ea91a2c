"""``monarch-trio run``, with scripts that know nothing of us."""

import os
import signal
import subprocess
import sys
import textwrap

import psutil
import pytest
from click.testing import CliRunner
from shared_hosts import on_hosts

from monarch_trio.cli.run import run
from monarch_trio.spmd._script import Job, Script

COMMAND = [sys.executable, "-m", "monarch_trio", "run"]


def write(path, source):
    path.write_text(textwrap.dedent(source))
    return str(path)


def test_a_torchrun_script_runs_unchanged_restarts_and_gives_its_status(tmp_path):
    write(tmp_path / "beside.py", "GREETING = 'hello'")
    write(
        tmp_path / "my script.py",
        """
        import asyncio, atexit, os, signal, sys
        import torch, torch.distributed as dist
        from beside import GREETING

        if __name__ == "__main__":
            signal.signal(signal.SIGUSR1, print)  # only on a main thread
            asyncio.run(asyncio.sleep(0))
            dist.init_process_group("gloo")
            rank, attempt = dist.get_rank(), os.environ["TORCHELASTIC_RESTART_COUNT"]
            if (rank, attempt) == (1, "0"):
                os.kill(os.getpid(), signal.SIGKILL)
            total = torch.tensor(rank)
            dist.all_reduce(total)
            unclosed = open(f"result{rank}", "w")
            unclosed.write(f"{GREETING} {total} {attempt} {sys.argv} {torch.get_num_threads()}")
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            dist.barrier()
            dist.destroy_process_group()
            if rank == 2:
                atexit.register(print, "goodbye")
                sys.exit(7)
        """,
    )
    arguments = [
        "--nproc-per-node=3",
        "--max-restarts",
        "1",
        "my script.py",
        "-m",
        "--help",
        "$a b",
    ]
    done = subprocess.run(
        [*COMMAND, *arguments],
        cwd=tmp_path,
        env=os.environ | {"OMP_NUM_THREADS": "2"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 7, done.stderr
    assert "rank 1 was killed by signal 9\n" in done.stderr
    assert done.stderr.endswith("restart 1 of 1\nrank 2 exited with status 7\n")
    assert done.stdout.endswith("goodbye\n")
    for rank in range(3):
        expected = "hello 3 1 ['my script.py', '-m', '--help', '$a b'] 2"
        assert (tmp_path / f"result{rank}").read_text() == expected


def test_a_signal_reaches_a_module_and_nothing_is_left(tmp_path):
    write(
        tmp_path / "waiting.py",
        """
        import signal, subprocess, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("saving"))
        subprocess.Popen(["sleep", "600"])
        print(__name__, __spec__.name, "torch" in sys.modules)
        time.sleep(600)
        """,
    )
    command = [*COMMAND, "--fresh", "--max-restarts=5", "-m", "waiting"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as launcher:
        try:
            assert launcher.stdout.readline().endswith("__main__ waiting False\n")
            family = psutil.Process(launcher.pid).children(recursive=True)
            launcher.terminate()
            output, errors = launcher.communicate(timeout=20)
        finally:
            launcher.kill()
    assert (launcher.returncode, output) == (128 + signal.SIGTERM, "")
    assert errors.endswith("saving\n")
    assert not [process for process in family if process.is_running()]


@pytest.mark.parametrize(
    ("source", "status", "words"),
    [
        ("", 0, ""),
        ("\ufeffimport sys\r\nsys.exit('bad input')\r\n", 1, "bad input"),
        ("def f(): 1 / 0\nf()", 1, "line 1, in f"),
        ("def", 1, "SyntaxError"),
        ("import os; os._exit(3)", 3, ""),
        (
            "import os, time\nif int(os.environ['RANK']): os.kill(os.getpid(), 9)\ntime.sleep(600)",
            137,
            "",
        ),
        ("import sys, trio; sys.exit(trio.run(trio.to_thread.run_sync, int, '5'))", 5, ""),
    ],
    ids=["empty", "from Windows", "error", "syntax", "hard exit", "one killed", "trio"],
)
@on_hosts
async def test_a_script_ends_as_under_python(one_host, tmp_path, capfd, source, status, words):
    script = Script(write(tmp_path / "script.py", source), ())
    assert await Job(script, per_host=2, max_restarts=0).run(one_host) == status
    errors = capfd.readouterr().err
    assert words in errors
    assert "monarch_trio" not in errors


@pytest.mark.parametrize(("module", "status"), [("json.tool", 0), ("no_such_module", 1)])
@on_hosts
async def test_a_module_runs_as_main(one_host, capfd, module, status):
    script = Script(module, ("--help",), is_module=True)
    assert await Job(script, per_host=2, max_restarts=0).run(one_host) == status
    assert ("No module named no_such_module" if status else "usage:") in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["missing.py"], "no file 'missing.py'"), (["--nproc-per-node=0", __file__], "x>=1")],
)
def test_bad_arguments_are_refused(arguments, words):
    result = CliRunner().invoke(run, arguments)
    assert result.exit_code == 2
    assert words in result.output
