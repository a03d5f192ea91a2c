import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from click.testing import CliRunner
from launch_rig import PATIENT, probes_on

from monarch_trio import hosts_from_config
from monarch_trio._network.keys import Key
from monarch_trio.alloc import AllocSpec, LocalAllocator
from monarch_trio.cli import main
from monarch_trio.launch import SSH, Slurm
from monarch_trio.launch._file import read_hosts

ONE = '[it]\nkind = "ssh"\nhosts = ["né"]\n'


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text):
    Path(name).parent.mkdir(exist_ok=True, parents=True)
    Path(name).write_text(textwrap.dedent(text))


def launcher(name="it", path=None):
    return read_hosts(name, path).__self__


@pytest.mark.parametrize(("more", "extent"), [("", {"hosts": 1}), ("hosts = 2", {"hosts": 2})])
async def test_local_hosts(more, extent):
    write("monarch.toml", f'[it]\nkind = "local"\n{more}')
    async with hosts_from_config("it", settings=PATIENT) as hosts:
        assert hosts.extent == extent


async def test_attaching_finds_the_key_beside_the_file(serve, monkeypatch):
    _, url = serve("--label", "rack=7")
    serve.key.save("cluster.key")
    table = f'kind = "attach"\nurls = ["{url}"]\nkey = "cluster.key"'
    write("pyproject.toml", f"[tool.monarch-trio.it]\n{table}")
    write("deep/pyproject.toml", '[project]\nname = "has no hosts"')
    monkeypatch.chdir("deep")
    async with hosts_from_config("it", settings=PATIENT) as hosts, probes_on(hosts) as probes:
        assert (hosts.labels, len(probes)) == ({"rack": "7"}, 1)


def test_the_nearest_file_wins_and_then_monarch_toml(monkeypatch):
    write("monarch.toml", ONE)
    write("pyproject.toml", '[tool.monarch-trio.it]\nkind = "slurm"')
    write("deep/pyproject.toml", '[tool.monarch-trio.it]\nkind = "slurm"\nnodes = 2')
    assert launcher() == SSH(["né"])
    assert launcher(path="pyproject.toml") == Slurm()
    monkeypatch.chdir("deep")
    assert launcher() == Slurm(nodes=2)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_a_file_of_another_user_further_up_is_not_trusted(monkeypatch):
    write("monarch.toml", ONE)
    os.chown("monarch.toml", 12345, -1)
    os.mkdir("deep")
    monkeypatch.chdir("deep")
    with pytest.raises(ValueError, match="belongs to another user"):
        launcher()
    assert launcher(path="../monarch.toml") == SSH(["né"])


def test_a_path_may_start_at_the_home(monkeypatch, tmp_path):
    write("home/hosts.toml", ONE)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert launcher(path="~/hosts.toml") == SSH(["né"])


def test_a_file_as_windows_saves_it():
    Path("monarch.toml").write_bytes(ONE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert launcher() == SSH(["né"])
    Path("monarch.toml").write_bytes(ONE.encode("utf-16"))
    with pytest.raises(ValueError, match=r"monarch\.toml is not saved as UTF-8"):
        launcher()


SSH_TO_A = 'kind = "ssh"\nhosts = ["a"]\n'


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("", "'kind' is missing; the kinds are local, attach, ssh, slurm"),
        ('kind = "k8s"', "'kind' cannot be 'k8s'; the kinds are local, attach, ssh, slurm"),
        ("kind = []", "'kind' cannot be []"),
        ('kind = "local"\nnodes = 2', "'nodes' is unknown; the keys of the kind local are hosts"),
        ('kind = "local"\nhosts = 0', "'hosts' must be a whole number from 1 up, not 0"),
        ('kind = "slurm"\nnodes = true', "'nodes' must be a whole number from 1 up, not True"),
        ('kind = "slurm"\nnodes = "2"', "'nodes' must be a whole number from 1 up, not '2'"),
        ('kind = "slurm"\ntime = 02:00:00', "'time' must be a number of minutes or a string"),
        ('kind = "slurm"\nmemory = 64', "'memory' must be a string such as \"64G\""),
        ('kind = "slurm"\noptions = "-p x"', "'options' must be a list of strings"),
        ('kind = "slurm"\njob = "a"\nsubmit = true', "'job' joins a job and 'submit' makes one"),
        ('kind = "slurm"\noptions = ["-Mother"]', "'options' cannot choose a cluster"),
        ('kind = "ssh"', "'hosts' is missing; the keys of the kind ssh are addresses, env, hosts"),
        ('kind = "ssh"\nhosts = "a"', "'hosts' must be a list"),
        ('kind = "ssh"\nhosts = []', "'hosts' must be a list"),
        ('kind = "ssh"\nhosts = ["-v"]', "'hosts' must be a list of what ssh takes for a host"),
        ('kind = "ssh"\nhosts = ["a, b"]', "'hosts' must be a list of what ssh takes for a host"),
        (SSH_TO_A + 'tunnel = "no"', "'tunnel' must be true or false, not 'no'"),
        (SSH_TO_A + "port = 70000", "'port' must be a number up to 65535"),
        (SSH_TO_A + 'python = "\\u0000"', "'python' must be a path or a list of strings"),
        (SSH_TO_A + 'env = {"A; B" = "1"}', "'env' must be a table from names of variables"),
        (SSH_TO_A + 'addresses = {b = "b"}', "'addresses' names 'b'; the hosts are ['a']"),
        (SSH_TO_A + 'addresses = {a = "a:22"}', "'addresses' must give a host name or an IP"),
        ('kind = "attach"\nurls = ["http://a"]\nkey = "k"', "'urls': 'http://a' is not an address"),
        ('kind = "attach"\nurls = ["a"]\nkey = "k"', "'key': there is no key file at"),
        ('kind = "attach"\nurls = ["a"]\nkey = "k"\nca = "c"', "'ca': cannot read"),
        ('kind = "attach"\nurls = ["a"]\nkey = "k"\nca = "."', "'ca': cannot read"),
        ('kind = "attach"\nurls = ["a"]\nkey = "k"\nca = "monarch.toml"', "'ca': the `ca` file"),
    ],
)
def test_a_wrong_table_is_refused_by_file_and_key(tmp_path, table, message):
    write("monarch.toml", f"[it]\n{table}")
    with pytest.raises(ValueError, match=re.escape(f"{tmp_path}/monarch.toml: [it]: {message}")):
        hosts_from_config("it")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("other.toml", ONE, "there is no monarch.toml, nor a pyproject.toml"),
        ("monarch.toml", "[a]\n[b]", "monarch.toml has no table [it]; it has [a], [b]"),
        ("monarch.toml", "it = 1", "monarch.toml has no table [it]; it has none"),
        ("pyproject.toml", "[tool.monarch-trio.a]", "it]; it has [tool.monarch-trio.a]"),
        ("monarch.toml", "[it]\nkind = ssh", "monarch.toml as TOML: Invalid value (at line 2"),
        pytest.param("monarch.toml", "#" * (2 << 20), "larger than 1 MiB", id="large"),
    ],
)
def test_a_wrong_file_is_refused(name, text, message):
    write(name, text)
    with pytest.raises(ValueError, match=re.escape(message)):
        hosts_from_config("it")


def test_the_constructors_check_as_the_file_does():
    assert SSH(("a",), python=Path("/usr/bin/python3")).python == "/usr/bin/python3"
    with pytest.raises(ValueError, match="'hosts' must be a list"):
        SSH("node1")


@pytest.mark.parametrize("real", [SSH(["127.0.0.1"]), Slurm()], ids=["ssh", "slurm"])
async def test_nothing_is_launched_that_a_runtime_in_process_could_not_reach(real, monkeypatch):
    monkeypatch.setenv("PATH", "")
    async with LocalAllocator().allocate(AllocSpec()):
        with pytest.raises(RuntimeError, match="real hosts cannot be launched"):
            async with real.open():
                pytest.fail("the block was entered")


def test_the_manual_shows_tables_that_are_right():
    manual = (Path(__file__).parents[2] / "docs" / "clusters.md").read_text()
    text = "".join(re.findall(r"```toml\n(.*?)```", manual, re.DOTALL))
    write("monarch.toml", text)
    Key.ephemeral().save("cluster.key")
    names = re.findall(r"^\[(\w+)\]", text, re.MULTILINE)
    assert len(names) >= 4
    assert all(callable(read_hosts(name, None)) for name in names)


def test_the_run_command_tells_what_is_wrong_without_a_traceback(ssh_loopback):
    write("script.py", "")
    write("monarch.toml", f'[it]\nkind = "ssh"\nhosts = ["dead"]\noptions = {ssh_loopback.options}')
    result = CliRunner().invoke(main, ["run", "--hosts", "other", "script.py"])
    assert (result.exit_code, "has no table [other]; it has [it]" in result.output) == (2, True)
    result = CliRunner().invoke(main, ["run", "--hosts", "it", "script.py"])
    assert (result.exit_code, "Error: ssh dead exited" in result.output) == (1, True)


def test_the_launchers_are_imported_only_when_used():
    code = "import sys, monarch_trio; print({'tomllib', 'monarch_trio.launch'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
