import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import trio

from monarch_trio import (
    Actor,
    ActorError,
    HostMesh,
    MeshFailure,
    Restart,
    Settings,
    current_rank,
    default_bootstrap_cmd,
    endpoint,
    this_host,
    this_proc,
)
from monarch_trio._network.keys import Key
from monarch_trio.alloc import (
    AllocConstraints,
    AllocSpec,
    LocalAllocator,
    ProcessAllocator,
    RemoteAllocator,
    StaticRemoteAllocInitializer,
)
from monarch_trio.cli.host import host

PATIENT = Settings(handshake=30, liveness=60)


class Witness(Actor):
    @endpoint
    async def pid(self) -> int:
        return os.getpid()

    @endpoint
    async def place(self) -> tuple[dict[str, int], str | None]:
        return dict(current_rank()), this_host().labels.get("name")

    @endpoint
    async def variable(self, name: str) -> str | None:
        return os.environ.get(name)

    @endpoint
    async def pid_of(self, other: "Witness") -> int:
        return await other.pid.call_one()

    @endpoint
    async def exit(self, status: int) -> None:
        sys.exit(status)


@pytest.fixture(scope="module")
def daemons(serve, tmp_path_factory):
    key = tmp_path_factory.mktemp("key") / "key"
    serve.key.save(key)
    gpus = {"a": "h100", "b": "t4", "c": "h100"}
    return key, [serve(f"--label=name={n}", f"--label=gpu={gpu}")[1] for n, gpu in gpus.items()]


@pytest.fixture
def remote(daemons):
    key, urls = daemons
    return RemoteAllocator("workers", StaticRemoteAllocInitializer(*urls), key=key)


@pytest.fixture(params=["local", "process", "remote"])
def allocator(request):
    if request.param == "remote":
        return request.getfixturevalue("remote")
    return LocalAllocator() if request.param == "local" else ProcessAllocator()


def allocate(allocator, labels=None, **dims):
    return allocator.allocate(AllocSpec(AllocConstraints(labels or {}), **dims), settings=PATIENT)


async def ask(alloc, name, *args):
    async with alloc.spawn_procs(preload=[]) as procs, procs.spawn("w", Witness) as witnesses:
        return (await getattr(witnesses, name).call(*args)).values()


async def stories(alloc):
    told = {}
    async for event in alloc.events():
        told.setdefault(event.point.rank, []).append(event)
    return told


def kinds(events):
    return [event.kind for event in events]


def test_a_spec():
    spec = AllocSpec(AllocConstraints(match_labels={"a": "b"}), hosts=2, gpus=8)
    assert (spec.extent, spec.constraints.match_labels) == ({"hosts": 2, "gpus": 8}, {"a": "b"})
    assert AllocSpec(gpus=1) == AllocSpec(AllocConstraints(), gpus=1)
    with pytest.raises(ValueError, match="'gpus' must be at least 1"):
        AllocSpec(gpus=0)
    with pytest.raises(TypeError, match="expected AllocConstraints and then the sizes"):
        AllocSpec({"gpus": 2})
    with pytest.raises(TypeError, match="from str to str"):
        AllocConstraints({"rack": 7})


async def test_an_alloc_gives_one_mesh_and_tells_its_story(allocator):
    async with allocate(allocator, hosts=2, gpus=2) as alloc:
        assert alloc.extent == {"hosts": 2, "gpus": 2}
        async with alloc.spawn_procs(preload=[]) as procs, procs.spawn("w", Witness) as witnesses:
            assert procs.extent == alloc.extent
            pids = set((await witnesses.pid.call()).values())
            fake = isinstance(allocator, LocalAllocator)
            assert procs.host_mesh.is_fake_in_process == fake
            assert (len(pids), os.getpid() in pids) == ((1, True) if fake else (4, False))
        assert not any(map(psutil.pid_exists, pids - {os.getpid()}))
        with pytest.raises(RuntimeError, match="used for a proc mesh already"):
            alloc.spawn_procs()
        told = await stories(alloc)
    assert [kinds(told[rank]) for rank in range(4)] == [["created", "running", "stopped"]] * 4
    last = told[3][-1]
    assert last.point == {"hosts": 1, "gpus": 1}
    assert (last.host, last.reason) == (socket.gethostname(), "its proc was stopped")


async def test_reshaping_relabels_the_same_procs(remote):
    async with allocate(remote, hosts=2, gpus=3) as alloc:
        with pytest.raises(ValueError, match=r"which is 6 procs, to \{x: 4\}, which is 4"):
            alloc.reshape({"x": 4})
        places = await ask(alloc.reshape({"dp": 3, "tp": 2}), "place")
        points = [{"dp": dp, "tp": tp} for dp in range(3) for tp in range(2)]
        assert places == list(zip(points, "aaabbb", strict=True))
        assert (await stories(alloc))[5][0].point == points[5]
        for use in (alloc.spawn_procs, lambda: alloc.reshape({"x": 6})):
            with pytest.raises(RuntimeError, match="used for a proc mesh already"):
                use()


async def test_events_come_as_they_happen_through_a_restart(allocator):
    async with (
        allocate(allocator, gpus=2) as alloc,
        alloc.spawn_procs(preload=[]).supervised(Restart(1, within=600)) as procs,
        procs.spawn("w", Witness).supervised(Restart(1, within=600)) as witnesses,
    ):
        await witnesses.slice(gpus=1).exit.cast(3)
        seen = []
        async for event in alloc.events():
            if event.point.rank == 1:
                seen.append(event)
            if len(seen) == 5:
                break
    assert kinds(seen) == ["created", "running", "stopped", "created", "running"]
    assert (seen[2].reason, seen[2].exit_code) == ("exited with status 3", 3)
    assert kinds((await stories(alloc))[0]) == ["created", "running", "stopped"]


async def test_a_killed_proc_fails_the_block_and_is_reported():
    async def kill_one():
        async with alloc.spawn_procs(preload=[]) as procs, procs.spawn("w", Witness) as witnesses:
            os.kill(await witnesses.slice(gpus=0).pid.call_one(), signal.SIGKILL)
            await trio.sleep_forever()

    async with allocate(ProcessAllocator(), gpus=2) as alloc:
        with pytest.raises(MeshFailure, match="gpus=0/2"):
            await kill_one()
        told = await stories(alloc)
    assert [(told[rank][-1].kind, told[rank][-1].signal) for rank in (0, 1)] == [
        ("stopped", signal.SIGKILL),
        ("stopped", None),
    ]


async def test_a_proc_that_cannot_start_has_failed():
    async with allocate(ProcessAllocator("/no/python"), gpus=1) as alloc:
        with pytest.raises(MeshFailure, match="could not be started"):
            await ask(alloc, "pid")
        [created, failed] = (await stories(alloc))[0]
    assert (created.kind, failed.kind, "/no/python" in failed.reason) == ("created", "failed", True)


async def test_a_bootstrap_that_raises_has_failed():
    def bootstrap():
        if this_proc().region.ranks[0] == 1:
            raise OSError("no such GPU")

    async with allocate(LocalAllocator(), gpus=2) as alloc:
        with pytest.raises(ActorError, match="no such GPU"):
            async with alloc.spawn_procs(bootstrap=bootstrap):
                pytest.fail("the block was entered")
        told = await stories(alloc)
    assert (kinds(told[0]), kinds(told[1])) == (["created", "stopped"], ["created", "failed"])
    assert "no such GPU" in told[1][1].reason


async def test_a_restart_whose_bootstrap_raises_has_failed(tmp_path):
    async def exit_once():
        launch = alloc.spawn_procs(bootstrap=(tmp_path / "only once").mkdir)
        async with (
            launch.supervised(Restart(1, within=600)) as procs,
            procs.spawn("w", Witness).supervised(Restart(1, within=600)) as witness,
        ):
            await witness.exit.cast(3)
            await trio.sleep_forever()

    async with allocate(LocalAllocator()) as alloc:
        with pytest.raises(MeshFailure):
            await exit_once()
        [*earlier, last] = (await stories(alloc))[0]
    assert kinds(earlier) == ["created", "running", "stopped", "created"]
    assert (last.kind, "FileExistsError" in last.reason) == ("failed", True)


async def test_settings_are_checked():
    with pytest.raises(TypeError, match="settings must be a Settings"):
        async with LocalAllocator().allocate(AllocSpec(), settings={"grace": 1}):
            pytest.fail("the block was entered")


async def test_an_unused_alloc_ends_with_its_block():
    async with allocate(LocalAllocator()) as alloc:
        pass
    assert await stories(alloc) == {}
    with pytest.raises(trio.ClosedResourceError):
        alloc.spawn_procs()


async def test_the_command_of_a_process_allocator():
    usual = default_bootstrap_cmd()
    wrapped = ProcessAllocator(
        "env", ["A=from args", usual.program, *usual.args], {"B": "from env"}
    )
    async with (
        allocate(wrapped, gpus=1) as alloc,
        alloc.spawn_procs(preload=[]) as procs,
        procs.spawn("w", Witness) as witness,
    ):
        assert [await witness.variable.call_one(name) for name in "AB"] == ["from args", "from env"]


async def test_a_python_needs_no_arguments():
    async with allocate(ProcessAllocator(sys.executable, [], {"A": "1"}), gpus=1) as alloc:
        assert await ask(alloc, "variable", "A") == ["1"]


@pytest.mark.parametrize("outer", [LocalAllocator(), ProcessAllocator()], ids=["fake", "real"])
@pytest.mark.parametrize("inner", [LocalAllocator(), ProcessAllocator()], ids=["fake", "real"])
async def test_an_allocator_keeps_its_nature_inside_another(outer, inner):
    async with (
        allocate(outer) as first,
        first.spawn_procs(preload=[]) as first_procs,
        first_procs.spawn("w", Witness) as one,
        allocate(inner) as second,
        second.spawn_procs(preload=[]) as second_procs,
        second_procs.spawn("w", Witness) as other,
    ):
        pid = await other.pid.call_one()
        assert (pid == os.getpid()) == isinstance(inner, LocalAllocator)
        if type(outer) is type(inner):
            assert await one.pid_of.call_one(other) == pid


@pytest.mark.parametrize(
    ("labels", "dims", "hosts"),
    [
        ({"gpu": "h100"}, {"hosts": 2, "gpus": 1}, "ac"),
        ({"gpu": "h100", "name": "c"}, {"gpus": 2}, "cc"),
        ({}, {"zones": 3, "hosts": 1, "gpus": 1}, "abc"),
        ({"gpu": "t4"}, {}, "b"),
    ],
)
async def test_labels_choose_the_hosts(remote, labels, dims, hosts):
    async with allocate(remote, labels, **dims) as alloc:
        assert "".join(name for _, name in await ask(alloc, "place")) == hosts


async def test_a_dead_address_is_passed_over_and_too_few_hosts_are_explained(daemons, caplog):
    key, urls = daemons
    asked = []

    class Directory:
        async def initialize_alloc(self, match_labels):
            asked.append(match_labels)
            return [dead, urls[0], urls[0].removeprefix("wss://"), urls[1]]

    allocator = RemoteAllocator("workers", Directory(), key=key)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        dead = f"wss://127.0.0.1:{closed.getsockname()[1]}"
        async with allocate(allocator, hosts=2, gpus=1) as alloc:
            assert [name for _, name in await ask(alloc, "place")] == ["a", "b"]
        assert dead in caplog.text
        with pytest.raises(ConnectionError) as caught:
            async with allocate(allocator, {"gpu": "h100"}, hosts=2, gpus=8):
                pytest.fail("the block was entered")
    assert asked == [{}, {"gpu": "h100"}]
    headline, refused, unfit = str(caught.value).splitlines()
    assert headline == "'workers' needs 2 hosts for {hosts: 2, gpus: 8}, and has 1"
    assert dead in refused
    assert f"{urls[1]} has the labels {{'name': 'b', 'gpu': 't4'}}, not {{'gpu': 'h100'}}" in unfit


async def test_a_spare_host_is_let_go(serve, daemons):
    key, urls = daemons
    spare, url = serve()
    allocator = RemoteAllocator("workers", StaticRemoteAllocInitializer(urls[0], url), key=key)
    async with allocate(allocator, gpus=1) as alloc:
        async with HostMesh.attach([url], key=key, settings=Settings(handshake=31)) as other:
            await other.shutdown()  # refused if the allocator were still attached
        assert await trio.to_thread.run_sync(spare.wait, 60) == 0
        assert await ask(alloc, "place") == [({"gpus": 0}, "a")]


async def test_the_key_file_may_be_named_by_a_variable(daemons, monkeypatch):
    key, urls = daemons
    initializer = StaticRemoteAllocInitializer(urls[1])
    monkeypatch.delenv("MONARCH_TRIO_KEY_FILE", raising=False)
    with pytest.raises(ValueError, match=r"as key=\.\.\., or in \$MONARCH_TRIO_KEY_FILE"):
        RemoteAllocator("workers", initializer)
    monkeypatch.setenv("MONARCH_TRIO_KEY_FILE", str(key))
    async with allocate(RemoteAllocator("workers", initializer), gpus=1) as alloc:
        assert await ask(alloc, "place") == [({"gpus": 0}, "b")]
    assert host.make_context("host", []).params["key"] == Key.load(key)


async def test_no_address_and_no_key(daemons, tmp_path):
    key, urls = daemons
    with pytest.raises(ConnectionError, match="the initializer of 'workers' gave no address"):
        async with allocate(RemoteAllocator("workers", StaticRemoteAllocInitializer(), key=key)):
            pytest.fail("the block was entered")
    with pytest.raises(ValueError, match="there is no key file"):
        RemoteAllocator("workers", StaticRemoteAllocInitializer(*urls), key=tmp_path / "none")
    with pytest.raises(ValueError, match="holds no certificate"):
        RemoteAllocator("workers", StaticRemoteAllocInitializer(*urls), key=key, ca=os.devnull)
    with pytest.raises(TypeError, match="each a str"):
        StaticRemoteAllocInitializer(urls)
    with pytest.raises(TypeError, match="use StaticRemoteAllocInitializer"):
        RemoteAllocator("workers", urls, key=key)


def test_the_listing_of_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "clusters.md").read_text()
    program = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)[-1]
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.splitlines() == re.findall(r"print\(.*  # (.*)", program)
