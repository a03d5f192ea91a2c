"""The options of `spawn_procs`, and what a proc inherits."""

import importlib
import os
import random
import site
import sys
import venv
from pathlib import Path

import pytest
import trio
from core_actors import Probe
from core_support import descendants, eventually, procs_on, spawned
from shared_hosts import on_hosts

from monarch_trio import (
    Actor,
    ActorError,
    BootstrapCommand,
    HostMesh,
    MeshFailure,
    current_rank,
    default_bootstrap_cmd,
    endpoint,
    this_host,
)

CPUS = sorted(os.sched_getaffinity(0))
CPUS_OF_NODE_0 = {
    int(each.name[3:]) for each in Path("/sys/devices/system/node/node0").glob("cpu*[0-9]")
}


@pytest.fixture
def witness(tmp_path, monkeypatch):
    """A module that records the circumstances of its import."""
    (tmp_path / "witness.py").write_text(
        "import os\nPID = os.getpid()\nCOLOUR = os.environ.get('COLOUR')\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    return lambda: ((module := importlib.import_module("witness")).COLOUR, module.PID, os.getpid())


async def values(hosts, function, *args, **options):
    async with spawned(hosts, **options) as mesh:
        return (await mesh.run.call(function, *args)).values()


@on_hosts
async def test_by_default_there_is_one_proc_with_no_dimensions(one_host):
    async with one_host.spawn_procs(preload=[]) as procs, procs.spawn("probe", Probe) as probe:
        assert (procs.sizes, len(procs), repr(procs)) == ({}, 1, "<ProcMesh 'procs' {}>")
        assert await probe.run.call_one(lambda: os.getpid()) != os.getpid()


@pytest.mark.parametrize("kind", ["sync", "async"])
@on_hosts
async def test_a_bootstrap_runs_in_each_proc_before_its_actors(one_host, kind):
    def bootstrap():
        os.environ["READY"] = str(current_rank())

    async def async_bootstrap():
        await trio.sleep(0.01)
        bootstrap()

    class Early(Actor):
        def __init__(self):
            self.ready = os.environ["READY"]

        @endpoint
        def seen(self):
            return self.ready

    chosen = bootstrap if kind == "sync" else async_bootstrap
    async with spawned(one_host, Early, count=2, bootstrap=chosen) as mesh:
        assert (await mesh.seen.call()).values() == ["gpus=0/2", "gpus=1/2"]


@pytest.mark.parametrize(
    ("ending", "expected", "words"),
    [
        (ValueError("no GPU"), ActorError, "bootstrap .* failed on rank gpus=1/3: ValueError"),
        (BaseException("odd"), ActorError, "rank gpus=1/3: BaseException: odd"),
        (SystemExit(5), MeshFailure, "lost rank gpus=1/3 .* status 5"),
    ],
)
@on_hosts
async def test_a_failed_bootstrap_is_raised_by_the_start(one_host, ending, expected, words):
    def bootstrap():
        if current_rank().rank == 1:
            raise ending

    await values(one_host, int)  # the host's own processes are up after this
    before = descendants()
    with pytest.raises(expected, match=words):
        async with procs_on(one_host, 3, bootstrap=bootstrap):
            pytest.fail("the block ran")
    assert descendants() <= before


@pytest.mark.parametrize("preload", [[], ["witness"]])
@on_hosts
async def test_each_ranks_environment_is_there_when_modules_are_imported(
    one_host, witness, preload
):
    def command(point):
        return default_bootstrap_cmd().with_env(COLOUR=["red", "red", "blue"][point["gpus"]])

    seen = await values(one_host, witness, count=3, bootstrap_command=command, preload=preload)
    assert [colour for colour, *_ in seen] == ["red", "red", "blue"]


@on_hosts
async def test_variables_that_an_interpreter_reads_as_it_starts_take_effect(one_host):
    command = default_bootstrap_cmd().with_env({"PYTHONOPTIMIZE": "1"}, TZ="UTC-3")
    flags = await values(
        one_host,
        lambda: (sys.flags.optimize, importlib.import_module("time").timezone),
        bootstrap_command=command,
    )
    assert flags == [(1, -3 * 3600)]


@on_hosts
async def test_a_command_may_wrap_the_default_one(one_host):
    usual = default_bootstrap_cmd()
    wrapped = BootstrapCommand("env", ["WRAPPED=yes", usual.program, *usual.args], {"OWN": "1"})
    assert wrapped.with_env(OWN="2").env == {"OWN": "2"} != wrapped.env
    seen = await values(
        one_host, lambda: os.getenv("WRAPPED") + os.getenv("OWN"), bootstrap_command=wrapped
    )
    assert seen == ["yes1"]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (BootstrapCommand("/no/such/python"), "No such file or directory: '/no/such/python'"),
        (BootstrapCommand("sh", ["-c", "echo no licence >&2; exit 9"]), "exited: no licence"),
        (BootstrapCommand("true", []), "its interpreter exited"),
    ],
)
@on_hosts
async def test_a_proc_that_dies_before_it_connects_is_named(one_host, command, words):
    def commands(point):
        return command if point.rank == 2 else default_bootstrap_cmd()

    await values(one_host, int)
    before = descendants()
    with pytest.raises(MeshFailure, match=words) as caught:
        async with procs_on(one_host, 4, bootstrap_command=commands):
            pytest.fail("the block ran")
    assert caught.value.points == [{"gpus": 2}]
    await eventually(lambda: descendants() <= before)  # a fork server that failed may linger


@on_hosts
async def test_procs_have_the_controllers_environment_and_folder_of_the_moment(
    one_host, tmp_path, monkeypatch
):
    def look():
        return os.environ.get("COLOUR"), os.getcwd(), sys.stdin.read()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLOUR", "grün")
    assert await values(one_host, look) == [("grün", str(tmp_path), "")]
    monkeypatch.delenv("COLOUR")
    assert await values(one_host, look) == [(None, str(tmp_path), "")]


@on_hosts
async def test_preloaded_modules_are_imported_once_for_all_procs(one_host, witness, monkeypatch):
    first, second = await values(one_host, witness, count=2, preload=["witness"])
    assert first[1] == second[1] not in (first[2], second[2])
    monkeypatch.setenv("COLOUR", "changed")
    [(colour, *_)] = await values(one_host, witness, preload=["witness"])
    assert colour == "changed"
    [(_, importer, proc)] = await values(one_host, witness)
    assert importer == proc
    with pytest.raises(MeshFailure, match="No module named 'absent'"):
        await values(one_host, int, preload=["absent"])


def test_torch_is_preloaded_if_the_controller_has_it_and_there_is_no_bootstrap(program, tmp_path):
    # Only the name matters here, and the real one takes seconds to load.
    (tmp_path / "torch.py").write_text("import random as default_generator\nclass Tensor: pass\n")
    assert program("""
        async def has_torch(hosts, **options):
            async with hosts.spawn_procs(**options) as procs, procs.spawn("a", Probe) as probe:
                print(await probe.run.call_one(eval, "'torch' in __import__('sys').modules"))

        async def main():
            async with HostMesh.local() as hosts:
                await has_torch(hosts)
                import torch
                await has_torch(hosts)
                await has_torch(hosts, preload=[])
                await has_torch(hosts, bootstrap=int)
        trio.run(main)
    """).output() == ["False", "True", "False", "False"]


@on_hosts
async def test_forked_procs_draw_different_random_numbers(one_host):
    def draw():
        return random.random(), sys.modules["numpy.random"].rand()

    draws = await values(one_host, draw, count=3, preload=["random", "numpy.random"])
    assert len({number for pair in draws for number in pair}) == 6


@on_hosts
async def test_procs_share_the_cores_unless_the_user_says_otherwise(one_host, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for count in (1, 3):
        threads = await values(one_host, os.getenv, "OMP_NUM_THREADS", count=count)
        assert threads == [str(max(1, len(CPUS) // count))] * count
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    assert await values(one_host, os.getenv, "OMP_NUM_THREADS") == ["7"]


@on_hosts
async def test_proc_bind_pins_each_proc_to_its_cpus(one_host):
    bindings = [{"cpus": str(CPUS[0])}, {"physcpubind": f"{CPUS[-1]}-{CPUS[-1]}"}, {}]
    seen = await values(one_host, os.sched_getaffinity, 0, count=3, proc_bind=bindings)
    assert seen == [{CPUS[0]}, {CPUS[-1]}, set(CPUS)]


@pytest.mark.skipif(not CPUS_OF_NODE_0, reason="this kernel has no NUMA nodes")
@on_hosts
async def test_proc_bind_binds_to_numa_nodes(one_host):
    def look():
        return os.sched_getaffinity(0), Path("/proc/self/numa_maps").read_text().split()[1]

    seen = await values(one_host, look, count=2, proc_bind=[{"cpunodebind": "0"}, {"membind": "0"}])
    assert seen == [(CPUS_OF_NODE_0 & set(CPUS), "default"), (set(CPUS), "bind:0")]


@pytest.mark.parametrize("key", ["cpus", "cpunodebind", "membind"])
@on_hosts
async def test_proc_bind_to_what_the_host_lacks_fails_the_start(one_host, key):
    with pytest.raises(MeshFailure, match="proc_bind asks for what this host lacks"):
        await values(one_host, int, proc_bind=[{key: "8000"}])


@on_hosts
async def test_another_python_is_inherited_by_the_procs_of_its_procs(one_host, tmp_path):
    async def prefixes():
        async with this_host().spawn_procs() as procs, procs.spawn("inner", Probe) as inner:
            return [sys.prefix, await inner.run.call_one(lambda: sys.prefix)]

    venv.create(tmp_path, symlinks=True)
    [packages] = tmp_path.glob("lib/*/site-packages")
    (packages / "ours.pth").write_text(
        f"import site; site.addsitedir({site.getsitepackages()[0]!r})"
    )
    other = one_host.with_python_executable(tmp_path / "bin" / "python")
    assert await values(other, prefixes) == [[str(tmp_path)] * 2]
    assert await values(one_host, prefixes) == [[sys.prefix] * 2]


async def test_nested_host_blocks_know_each_other_and_separate_ones_say_that_they_do_not():
    async with HostMesh.local() as outer, spawned(outer) as first:
        async with HostMesh.local() as inner, spawned(inner) as second:
            assert await second.run.call_one(first.echo.call_one, 1) == 1
        assert await first.echo.call_one(2) == 2
    async with HostMesh.local() as later, spawned(later) as third:
        with pytest.raises(ActorError, match="another outermost HostMesh block"):
            await third.echo.call(first)
