"""Bad input gets a clear error at the place of the mistake, and the mesh keeps working."""

import sys
import threading

import pytest
import trio
from core_actors import Probe
from core_support import on_both_engines, procs_on, spawned
from shared_hosts import on_hosts

from monarch_trio import (
    Actor,
    ActorError,
    BootstrapCommand,
    HostMesh,
    Settings,
    endpoint,
    open_port,
    send,
)


@on_both_engines
@on_hosts
async def test_a_bad_message_is_refused(one_host, cls):
    async with spawned(one_host, cls) as probe:
        port, receiver = open_port()
        for mistake, kind, words in [
            (lambda: probe.note.call(), TypeError, r"Probe.note\(.* missing .*'value'"),
            (lambda: probe.note.cast(1, 2, 3), TypeError, r"Probe.note\(.* positional"),
            (lambda: probe.note.call(1, colour=2), TypeError, "'colour'"),
            (lambda: probe.note.call([threading.Lock()]), TypeError, r"'value\[0\]' cannot be"),
            (lambda: probe.run.call(threading.Lock), ActorError, "result cannot be sent"),
            (lambda: probe.note(1), TypeError, "say how to send it"),
            (lambda: probe.notes, AttributeError, "no endpoint 'notes'; its endpoints are: echo"),
            (lambda: send(cls.note, [1], {}), TypeError, "takes an endpoint of a mesh"),
            (lambda: send(probe.note, "ab", {}), TypeError, "list or tuple of arguments"),
            (lambda: send(probe.note, [1], {}, receiver), TypeError, "takes the Port"),
            (lambda: send(probe.note, [1], {}, port, "any"), ValueError, "'all' or 'choose'"),
            (lambda: open_port(int, senders=0), ValueError, "at least one sender"),
        ]:
            with pytest.raises(kind, match=words):
                await mistake()
        assert await probe.recall.call_one() == []


@on_hosts
async def test_a_module_that_one_side_lacks_is_named_with_a_remedy(one_host, monkeypatch):
    def make_module():
        module = type(sys)("one_sided")
        module.Actor = Actor
        exec("class Thing: pass\nclass Worker(Actor): pass", vars(module))
        return module

    def make_thing_there():
        sys.modules["one_sided"] = module = make_module()
        return module.Thing()

    async with procs_on(one_host) as procs, procs.spawn("probe", Probe) as probe:
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "one_sided", module := make_module())
            with pytest.raises(ActorError, match=r"No module named 'one_sided' on host .*install"):
                await probe.echo.call(module.Thing())
            with pytest.raises(ActorError, match="No module named 'one_sided'"):
                async with procs.spawn("worker", module.Worker):
                    pass
        with pytest.raises(ModuleNotFoundError, match="'one_sided'"):
            await probe.run.call(make_thing_there)
        assert await probe.echo.call_one(1) == 1


@pytest.mark.cluster(settings=Settings(max_message=100_000))
async def test_a_message_past_the_limit_is_refused(hosts):
    async with spawned(hosts) as probe:
        with pytest.raises(ValueError, match="over the limit of 100,000 bytes"):
            await probe.echo.call(bytes(100_001))
        with pytest.raises(ActorError, match="over the limit"):
            await probe.run.call(bytes, 100_001)
        with pytest.raises(ValueError, match="over the limit"):
            await open_port()[0].send(bytes(100_001))
        assert await probe.echo.call_one(bytes(90_000)) == bytes(90_000)


async def test_use_after_the_block_is_refused(mesh_backend):
    async def enter(launch):
        async with launch:
            pytest.fail("the block ran")

    async def check_refused(*uses):
        for use in uses:
            with pytest.raises(trio.ClosedResourceError, match="block"):
                await use()

    async with HostMesh.local() as hosts:
        async with procs_on(hosts) as procs:
            async with procs.spawn("probe", Probe) as probe:
                rank, view, prepared = probe.rank, probe.slice(gpus=0), procs.spawn("late", Probe)
            uses = [rank.call, rank.choose, rank.cast, rank.broadcast, view.rank.call_one]
            uses.append(lambda: enter(rank.stream()))
            await check_refused(*uses)
        uses.append(lambda: enter(procs.slice().spawn("late", Probe)))
        await check_refused(*uses, lambda: enter(prepared))
        prepared = procs_on(hosts)
    await check_refused(*uses, lambda: enter(prepared), lambda: enter(procs_on(hosts)))
    for mesh in (probe, procs, hosts):
        await mesh.stop()
        mesh.cancel()


@on_hosts
async def test_a_bad_spawn_is_refused(one_host):
    class Sized(Actor):
        def __init__(self, size: int, extra=None):
            pass

    async def start_twice(launch):
        async with launch:
            pass
        async with launch:
            pass

    async with procs_on(one_host) as procs:
        for mistake, kind, words in [
            (lambda: one_host.with_python_executable("\0").spawn_procs(), ValueError, "NUL"),
            (lambda: procs.spawn(Sized, 1), TypeError, "a name first"),
            (lambda: procs.spawn("a", dict), TypeError, "subclass of Actor"),
            (lambda: procs.spawn("a", Sized(1)), TypeError, "subclass of Actor"),
            (lambda: procs.spawn("a", Sized), TypeError, "missing .*'size'"),
            (lambda: procs.spawn("a", Sized, "1"), TypeError, "'size': expected int"),
            (lambda: procs.spawn("a", Sized, 1, threading.Lock()), TypeError, "'extra' cannot"),
            (lambda: procs.spawn("a", Sized, 1), TypeError, "needs an owner"),
            (lambda: procs.spawn("a", Sized, 1).start(), RuntimeError, "needs an owner"),
            (lambda: start_twice(procs.spawn("a", Sized, 1)), RuntimeError, "started already"),
        ]:
            with pytest.raises(kind, match=words):
                await mistake()


@pytest.mark.parametrize(
    ("options", "kind", "words"),
    [
        ({"per_host": {"gpus": 0}}, ValueError, "gpus"),
        ({"per_host": {"gpus": 1.5}}, TypeError, "gpus"),
        ({"per_host": 4}, TypeError, "4"),
        ({"per_host": {"gpus": 10**9}}, ValueError, "more than 4096 procs"),
        ({"bootstrap": "setup.py"}, TypeError, "must be a function"),
        ({"bootstrap": threading.Lock().acquire}, TypeError, "bootstrap function cannot be sent"),
        ({"name": 1}, TypeError, "name must be a str"),
        ({"preload": "torch"}, TypeError, "list of module names"),
        ({"preload": [sys]}, TypeError, "list of module names"),
        ({"bootstrap_command": "python"}, TypeError, "BootstrapCommand"),
        ({"bootstrap_command": ""}, TypeError, "BootstrapCommand"),
        ({"bootstrap_command": lambda point: None}, TypeError, "BootstrapCommand"),
        ({"proc_bind": [{}, {}]}, ValueError, "one dict for each of a host's 1 procs"),
        ({"proc_bind": {"cpus": "0"}}, ValueError, "one dict for each"),
        ({"proc_bind": ["0-3"]}, ValueError, "one dict for each"),
        ({"proc_bind": [{"cores": "0"}]}, ValueError, "no key 'cores'"),
        ({"proc_bind": [{"cpus": "0", "physcpubind": "0"}]}, ValueError, "not both"),
        ({"proc_bind": [{"cpus": "3-1"}]}, ValueError, "not a list such as"),
        ({"proc_bind": [{"membind": "0-99999999999"}]}, ValueError, "not a list such as"),
    ],
)
@on_hosts
async def test_a_bad_option_of_spawn_procs_is_refused_at_once(one_host, options, kind, words):
    with pytest.raises(kind, match=words):
        one_host.spawn_procs(**options)


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda: BootstrapCommand("python", "-m x"), TypeError, "list of strings"),
        (lambda: BootstrapCommand("python", ["a\0"]), ValueError, "NUL"),
        (lambda: BootstrapCommand("a\0"), ValueError, "NUL"),
        (lambda: BootstrapCommand(""), ValueError, "program"),
        (lambda: BootstrapCommand(["python", "-O"]), TypeError, "str"),
        (lambda: BootstrapCommand("python").with_env(RANK=0), TypeError, "'RANK': 0"),
        (lambda: BootstrapCommand("python").with_env({"A=B": ""}), ValueError, "'A=B'"),
        (lambda: HostMesh.local(hosts=0), ValueError, "hosts"),
        (lambda: Settings(grace=0), ValueError, "grace"),
        (lambda: Settings(window=float("nan")), ValueError, "window"),
    ],
)
def test_a_bad_command_or_setting_is_refused_at_once(mistake, kind, words):
    with pytest.raises(kind, match=words):
        mistake()


async def test_settings_of_another_type_are_refused():
    with pytest.raises(TypeError, match="settings must be a Settings"):
        async with HostMesh.local(settings={"grace": 1}):
            pass


@pytest.mark.parametrize(
    ("definition", "words"),
    [
        ("@endpoint\n def slice(self): pass", "every mesh has an attribute 'slice'"),
        ("@endpoint\n def stop(self): pass", "every mesh has an attribute 'stop'"),
        ("@endpoint\n def _target(self): pass", "every mesh has an attribute '_target'"),
        ("size = endpoint(lambda self: 1)", "every mesh has an attribute 'size'"),
        ("@endpoint\n def f(self): yield", "generator"),
        ("@endpoint\n async def f(self): yield", "generator"),
        ("@endpoint(concurrent=True)\n def f(self): pass", "must be `async def`"),
        ("@endpoint(explicit_response_port=True)\n def f(self): pass", "response port"),
        ("@endpoint\n def f(): pass", "self"),
        ("@endpoint\n @staticmethod\n def f(): pass", "ordinary method"),
        ("@staticmethod\n @endpoint\n def f(x): pass", "ordinary method"),
        ("@classmethod\n @endpoint\n def f(cls): pass", "ordinary method"),
    ],
)
def test_a_bad_endpoint_is_refused_where_it_is_written(definition, words):
    with pytest.raises(TypeError, match=words):
        exec(f"class Bad(Actor):\n {definition}", {"Actor": Actor, "endpoint": endpoint})
