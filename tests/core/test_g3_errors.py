"""G3: no error is lost, and none is told twice."""

import copy
import ctypes
import os
import pickle
import resource
import signal
import socket
import sys
import threading

import pytest
import trio
import trio.testing
from core_actors import Probe, fail_in_the_background, wait_at_gate
from core_support import on_both_engines, procs_on, spawned
from shared_hosts import on_hosts

from monarch_trio import (
    Actor,
    ActorError,
    HostMesh,
    MeshFailure,
    context,
    current_rank,
    open_port,
    this_proc,
)

# The caller waits


@on_both_engines
async def test_g3_a_caller_gets_the_error_and_the_actor_lives(hosts, cls, caplog):
    async with spawned(hosts, cls, count=2) as mesh:
        for error in (ValueError("bad"), KeyboardInterrupt("bad"), StopIteration("bad")):
            with pytest.raises(ActorError) as caught:
                await mesh.slice(gpus=slice(1, 2)).fail.call(error)
            assert repr(error) in (repr(e := caught.value.exception), repr(e.__cause__))
            assert caught.value.point == {"gpus": 0}
            assert "core_actors.py" in caught.value.remote_traceback
            assert "_runtime" not in caught.value.remote_traceback
            assert caught.value.remote_traceback.splitlines()[-1] in str(caught.value)
        assert (await mesh.rank.call()).values() == [0, 1]
    assert caplog.records == []


async def test_g3_call_raises_at_the_first_failure_and_cancels_those_who_wait_for_it(hosts):
    async def step(actor):
        if current_rank().rank == 1:
            raise ValueError("bad batch")
        try:
            await trio.sleep_forever()
        finally:
            actor.notes.append("cancelled")

    async with spawned(hosts, count=3) as mesh:
        with pytest.raises(ActorError, match="rank gpus=1/3: ValueError: bad batch"):
            await mesh.act.call(step)
        assert (await mesh.recall.call()).values() == [["cancelled"], [], ["cancelled"]]


@on_both_engines
async def test_g3_an_error_after_its_caller_has_left_is_logged_once(hosts, cls, caplog):
    async def fail_late(port):
        with trio.CancelScope(shield=True):
            await wait_at_gate(port)
        raise ValueError("too late")

    async with spawned(hosts, cls) as probe:
        port, gates = open_port()
        async with probe.run.stream(fail_late, port):
            gate = await gates.receive()
        await gate.send(None)
        await probe.echo.call(None)
    assert [each.getMessage().count("ValueError: too late") for each in caplog.records] == [1]


async def test_g3_every_ranks_error_is_told_once(hosts, caplog):
    def fail():
        raise ValueError(f"<{current_rank().rank}>")

    async with spawned(hosts, count=3) as mesh:
        with pytest.raises(ActorError) as caught:
            await mesh.run.call(fail)
    told = [caught.value.headline, *getattr(caught.value, "__notes__", ()), caplog.text]
    assert ["".join(told).count(f"<{rank}>") for rank in range(3)] == [1, 1, 1]


@on_hosts
async def test_g3_an_exception_that_cannot_be_rebuilt_still_tells_its_story(one_host):
    class Picky(Exception):
        def __init__(self, *, code):
            super().__init__(f"code {code}")
            self.code = code
            self.lock = threading.Lock()

    def only_there():
        module = sys.modules["only_there"] = type(sys)("only_there")
        exec("class Foreign(KeyError): pass", vars(module))
        return module.Foreign("far")

    def fail():
        try:
            raise only_there()
        except KeyError as cause:
            raise ExceptionGroup("several", [Picky(code=7), only_there()]) from cause

    async with spawned(one_host) as probe:
        with pytest.raises(ActorError, match="ExceptionGroup: several") as caught:
            await probe.run.call(fail)
        assert await probe.echo.call_one(1) == 1
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        picky, foreign = error.exception.exceptions
        assert (type(picky), str(picky), picky.code) == (Picky, "code 7", 7)
        for each in (foreign, error.exception.__cause__):
            assert (type(each).__name__, str(each)) == ("Foreign", "'far'")
            assert isinstance(each, KeyError)
        assert all(word in str(error) for word in ("in fail", "Picky: code 7", "direct cause"))


async def test_g3_an_explicit_port_that_will_never_answer_is_an_error(hosts):
    def raises(actor, port):
        actor.kept = port
        raise ValueError("no answer")

    async with spawned(hosts) as probe:
        for body, words in (
            (raises, "ValueError: no answer"),
            (lambda actor, port: port.close(), "will never answer"),
            (lambda actor, port: None, "will never answer: it dropped its response port"),
        ):
            with pytest.raises(ActorError, match=words):
                await probe.act_with_port.call(body)
        async with probe.act_with_port.stream(lambda a, port: a.notes.append(port)) as replies:
            await probe.stop()
            with pytest.raises(MeshFailure, match="stopped"):
                await anext(replies)


# Nobody waits


@on_both_engines
@pytest.mark.parametrize("source", ["cast", "background task"])
async def test_g3_an_error_that_nobody_waits_for_ends_the_owners_block(hosts, cls, source):
    async def sleep_while_it_fails():
        async with spawned(hosts, cls, count=2) as mesh:
            if source == "cast":
                await mesh.slice(gpus=1).fail.cast(KeyError("lost?"))
            else:
                await mesh.slice(gpus=1).run.call(fail_in_the_background, KeyError("lost?"))
            await trio.sleep_forever()

    with pytest.raises(MeshFailure, match=f"a {source}.* raised KeyError: 'lost") as caught:
        await sleep_while_it_fails()
    failure = caught.value
    assert (failure.mesh_name, failure.points) == ("probes", [{"gpus": 1}])
    assert repr(failure.exception) == "KeyError('lost?')"
    assert failure.exit_code is failure.signal is None


async def test_g3_a_cast_that_fails_as_its_block_ends_is_not_lost(hosts):
    with pytest.raises(MeshFailure, match="KeyError"):
        async with spawned(hosts) as probe:
            await probe.fail.cast(KeyError())


@pytest.mark.parametrize("where", ["__init__", "__setup__", "background", "__cleanup__"])
async def test_g3_a_base_exception_in_any_hook_is_the_actors_alone(hosts, where):
    class Odd(BaseException):
        pass

    class Thrower(Actor):
        def __init__(self):
            self.visit("__init__")

        async def __setup__(self):
            self.visit("__setup__")
            if where == "background":
                await context().nursery.start(self.fail_at_the_end)

        async def fail_at_the_end(self, task_status):
            task_status.started()
            try:
                await trio.sleep_forever()
            finally:
                self.visit("background")

        def __cleanup__(self, exc):
            self.visit("__cleanup__")

        def visit(self, place):
            if place == where:
                raise Odd

    expected = ActorError if where in ("__init__", "__setup__") else MeshFailure
    async with procs_on(hosts) as remote:
        for procs in (remote, this_proc()):
            with pytest.raises(expected) as caught:
                async with procs.spawn("thrower", Thrower):
                    pass
            assert isinstance(caught.value.exception, Odd)
            async with procs.spawn("next", Probe) as probe:
                assert await probe.echo.call_one(1) == 1


# Deaths


DEATHS = {
    "exited with status 3": (lambda: os._exit(3), 3, None),
    "exited with status 4": (lambda: sys.exit(4), 4, None),
    "exited with status 0": (lambda: sys.exit(), 0, None),
    "killed by SIGKILL": (lambda: signal.raise_signal(signal.SIGKILL), None, signal.SIGKILL),
    "killed by SIGTERM": (lambda: signal.raise_signal(signal.SIGTERM), None, signal.SIGTERM),
    "killed by SIGSEGV": (lambda: ctypes.string_at(0), None, signal.SIGSEGV),
}


@on_both_engines
@pytest.mark.parametrize("words", DEATHS)
@on_hosts
async def test_g3_a_death_gives_host_rank_pid_status_and_last_words(one_host, cls, words):
    how, exit_code, number = DEATHS[words]
    pids = []

    def die():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        print("last words", file=sys.stderr)
        how()

    async def call_the_doomed():
        async with spawned(one_host, cls, count=2, name="workers") as mesh:
            pids.append(await mesh.slice(gpus=1).run.call_one(os.getpid))
            await mesh.slice(gpus=1).run.call(die)

    with pytest.raises(MeshFailure) as caught:
        await call_the_doomed()
    failure, host = caught.value, socket.gethostname()
    assert failure.headline == (
        f"proc mesh 'workers' lost rank gpus=1/2 (pid {pids[0]} on {host}): {words}"
    )
    assert (failure.exit_code, failure.signal) == (exit_code, number)
    assert (failure.pid, failure.host, failure.points) == (pids[0], host, [{"gpus": 1}])
    assert failure.stderr.startswith("last words")
    assert "last words" in str(failure)
    assert ("in string_at" in failure.stderr) == (number == signal.SIGSEGV)
    assert failure.exception is failure.__context__ is None


async def test_g3_the_block_is_cancelled_first_and_one_failure_leaves_it(hosts):
    seen = []

    async def wait_for(mesh):
        try:
            await mesh.act_concurrently.call(lambda _: trio.Event().wait())
        except BaseException as error:
            seen.append(type(error))
            raise

    async def call_from_three_tasks():
        async with spawned(hosts, count=2) as mesh, trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(wait_for, mesh)
            await trio.testing.wait_all_tasks_blocked()
            await mesh.slice(gpus=0).run.cast(sys.exit, 3)

    with pytest.raises(MeshFailure, match="status 3"):
        await call_from_three_tasks()
    assert seen == [trio.Cancelled] * 3


async def test_g3_a_caller_outside_the_block_gets_the_failure_too(hosts):
    async def own(task_status):
        with pytest.raises(MeshFailure, match="status 3"):  # noqa: PT012
            async with spawned(hosts) as probe:
                task_status.started(probe)
                await trio.sleep_forever()

    async with trio.open_nursery() as nursery:
        probe = await nursery.start(own)
        with pytest.raises(MeshFailure, match="status 3"):
            await probe.run.call(sys.exit, 3)


async def test_g3_a_nursery_that_owns_a_mesh_is_cancelled_and_raises_its_failure(hosts):
    async def start_both():
        async with trio.open_nursery() as nursery:
            procs = await procs_on(hosts).start(nursery)
            probe = await procs.spawn("probe", Probe).start(nursery)
            await probe.run.call(sys.exit, 3)

    with pytest.RaisesGroup(pytest.RaisesExc(MeshFailure, match="status 3")):
        await start_both()


async def test_g3_a_failure_climbs_through_an_actor_that_owns_the_mesh(hosts):
    async def adopt_a_failure():
        child = await this_proc().spawn("child", Probe).start()
        await child.fail.cast(KeyError("deep"))

    async def sleep_above_it():
        async with spawned(hosts) as parent:
            await parent.run.cast(adopt_a_failure)
            await trio.sleep_forever()

    with pytest.raises(MeshFailure, match=r"^actor mesh 'child' lost .*KeyError") as caught:
        await sleep_above_it()
    assert caught.value.mesh_name == "probes"


# Our nurseries never show


@pytest.mark.parametrize(
    "error",
    [
        ValueError("mine"),
        KeyboardInterrupt(),
        SystemExit(2),
        ExceptionGroup("one", [ValueError()]),
        BaseExceptionGroup("nested", [ExceptionGroup("inner", [KeyError()]), SystemExit()]),
    ],
    ids=repr,
)
async def test_g3_what_the_block_raises_comes_out_as_it_went_in(mesh_backend, error):
    error = copy.copy(error)
    with pytest.raises(type(error)) as caught:
        async with HostMesh.local() as hosts, spawned(hosts):
            raise error
    assert caught.value is error
    assert error.__context__ is None


async def test_g3_independent_errors_come_out_as_a_group(hosts):
    class Untidy(Actor):
        def __cleanup__(self, exc):
            raise OSError("disk full")

    with pytest.RaisesGroup(pytest.RaisesExc(MeshFailure, match="disk full"), KeyError):
        async with spawned(hosts, Untidy):
            raise KeyError


def test_g3_an_actor_error_that_escapes_main_is_one_traceback(program):
    status, stdout, stderr = program("""
        class Divider(Actor):
            @endpoint
            def divide(self, by):
                return 1 / by

        async def main():
            async with HostMesh.local() as hosts, hosts.spawn_procs() as procs:
                async with procs.spawn("divider", Divider) as divider:
                    await divider.divide.call(0)
        trio.run(main)
    """).finish()
    assert (status, stdout) == (1, "")
    assert [line for line in stderr.splitlines() if line[:1].strip()] == [
        "Traceback (most recent call last):",
        "monarch_trio.ActorError: Divider.divide() of actor mesh 'divider' failed on rank 0: "
        "ZeroDivisionError: division by zero",
        "Remote traceback:",
    ]
    assert "return 1 / by" in stderr
    assert stderr.endswith("    ZeroDivisionError: division by zero\n")
