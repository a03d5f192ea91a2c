import asyncio
import contextlib
import gc
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import trio

from monarch_trio import (
    Actor,
    ActorError,
    HostMesh,
    MeshFailure,
    Port,
    Restart,
    current_rank,
    endpoint,
    open_port,
)
from monarch_trio.blocking import Portal


class Worker(Actor):
    def __init__(self, farewell=None):
        self.farewell = farewell
        self.napping, self.woken = trio.Event(), trio.Event()
        self.notes = []

    @endpoint
    async def add(self, a: int, b: int = 0) -> int:
        return a + b + current_rank().rank

    @endpoint
    async def pid(self) -> int:
        return os.getpid()

    @endpoint
    async def fail(self) -> None:
        raise ValueError("as asked")

    @endpoint
    async def crash(self) -> None:
        os._exit(3)

    @endpoint
    async def note(self, text: str) -> None:
        await trio.sleep(0.05)
        self.notes.append(text)

    @endpoint(concurrent=True)
    async def nap(self) -> None:
        self.napping.set()
        try:
            await trio.sleep_forever()
        finally:
            self.woken.set()

    @endpoint(concurrent=True)
    async def wait_for(self, event: str) -> None:
        await getattr(self, event).wait()

    @endpoint
    async def count(self, port: Port[int], up_to: int) -> None:
        async with port:
            for number in range(up_to):
                await port.send(number)

    def __cleanup__(self, exc):
        if self.farewell:
            Path(self.farewell).write_text(f"{self.notes} {type(exc).__name__}")


class Stillborn(Actor):
    def __init__(self):
        raise KeyError("no")


@pytest.fixture(scope="module")
def portal():
    with Portal() as portal:
        yield portal


@pytest.fixture(scope="module")
def hosts(portal):
    return portal.enter(HostMesh.local())


@pytest.fixture
def procs(portal, hosts):
    with portal.block(hosts.spawn_procs({"gpus": 2}, preload=[])) as procs:
        yield procs


@pytest.fixture
def workers(portal, procs):
    with portal.block(procs.spawn("workers", Worker)) as workers:
        yield workers


def interrupt_after(function, *args):
    def interrupt():
        function(*args)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()


def test_calls_return_results_and_raise_errors(portal, workers):
    assert portal.run(workers.add.call, 1, b=10).values() == [11, 12]
    with pytest.raises(ActorError, match="as asked"):
        portal.run(workers.fail.call)
    with pytest.raises(TypeError, match="argument 'a'"):
        portal.run(workers.add.call, "one")


def test_ports_and_streams_are_iterated(portal, workers):
    port, receiver = portal.run(open_port, int, senders=2)
    workers.count.broadcast(port, 2)
    assert sorted(portal.iterate(receiver)) == [0, 0, 1, 1]
    with portal.block(workers.add.stream(5)) as replies:
        assert sorted(portal.iterate(replies)) == [5, 6]


def test_many_threads_share_a_portal(portal, workers):
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda n: portal.run(workers.slice(gpus=0).add.call_one, n), range(200))
        assert list(results) == list(range(200))


def test_a_start_up_error_is_raised_by_enter_and_not_again(portal, procs, workers):
    with pytest.raises(ActorError, match="KeyError"):
        portal.enter(procs.spawn("stillborn", Stillborn))
    assert portal.run(workers.add.call, 0).values() == [0, 1]


def test_leaving_waits_for_casts(portal, procs, tmp_path):
    worker = portal.enter(procs.slice(gpus=0).spawn("worker", Worker, tmp_path / "farewell"))
    worker.note.broadcast("last")
    portal.leave(worker)
    assert (tmp_path / "farewell").read_text() == "['last'] NoneType"
    with pytest.raises(trio.ClosedResourceError):
        portal.run(worker.pid.call)


def test_an_exception_abandons_the_block_and_comes_out_as_it_went_in(portal, procs, tmp_path):
    error = ExceptionGroup("mine", [ValueError()])

    def body():
        launch = procs.slice(gpus=0).spawn("worker", Worker, tmp_path / "farewell")
        with portal.block(launch) as worker:
            worker.nap.broadcast()
            raise error

    with pytest.raises(ExceptionGroup) as caught:
        body()
    assert caught.value is error
    assert {entry.path for entry in caught.traceback} == {Path(__file__)}
    assert (tmp_path / "farewell").read_text() == "[] BrokenResourceError"


def test_a_block_can_swallow_or_replace_an_exception(portal):
    @contextlib.asynccontextmanager
    async def picky():
        with contextlib.suppress(KeyError):
            try:
                yield
            except ValueError as error:
                raise TypeError from error

    with portal.block(picky()):
        raise KeyError
    with pytest.raises(TypeError), portal.block(picky()):
        raise ValueError


def test_an_interrupt_cancels_only_its_own_call(portal, workers):
    interrupted, other = workers.slice(gpus=0), workers.slice(gpus=1)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(portal.run, interrupted.wait_for.call_one, "woken")
        interrupt_after(portal.run, interrupted.wait_for.call_one, "napping")
        with pytest.raises(KeyboardInterrupt):
            portal.run(interrupted.nap.call_one)
        assert waiting.result() is None
    assert portal.run(other.add.call_one, 1) == 1


def test_an_interrupted_enter_is_undone(portal, hosts, tmp_path):
    os.mkfifo(pipe := tmp_path / "pid")
    pids = []

    async def bootstrap():
        await trio.Path(pipe).write_text(str(os.getpid()))
        await trio.sleep_forever()

    interrupt_after(lambda: pids.append(int(pipe.read_text())))
    with pytest.raises(KeyboardInterrupt):
        portal.enter(hosts.spawn_procs(bootstrap=bootstrap))
    assert not psutil.pid_exists(pids[0])


def test_a_death_shows_once_at_the_next_use_and_spares_other_meshes(portal, hosts, workers):
    doomed_procs = portal.enter(hosts.spawn_procs({"gpus": 2}, name="doomed", preload=[]))
    doomed = portal.enter(doomed_procs.spawn("victims", Worker))
    victim, sibling = map(psutil.Process, portal.run(doomed.pid.call).values())
    victim.kill()
    sibling.wait(60)
    with pytest.raises(MeshFailure, match=r"proc mesh 'doomed' lost rank gpus=0/2.*SIGKILL"):
        portal.run(workers.add.call, 0)
    assert portal.run(workers.add.call, 0).values() == [0, 1]
    with pytest.raises(trio.ClosedResourceError):
        portal.run(doomed.pid.call)


@pytest.mark.parametrize("attempt", range(4))  # Trio wakes the caller and the holders in any order
def test_a_call_that_kills_its_actor_is_told_once(portal, workers, attempt):
    with pytest.raises(MeshFailure, match="exited with status 3"):
        portal.run(workers.slice(gpus=0).crash.call_one)
    assert portal.run(int) == 0


def test_a_failure_ends_every_call_under_way(portal, procs, workers):
    started = threading.Event()

    async def wait_for_ever():
        started.set()
        await trio.sleep_forever()

    with ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(portal.run, wait_for_ever)]
        calls += [pool.submit(portal.run, workers.slice(gpus=1).nap.call_one)]
        started.wait()
        portal.run(workers.slice(gpus=1).wait_for.call_one, "napping")
        workers.slice(gpus=0).fail.broadcast()
        for call in calls:
            with pytest.raises(MeshFailure, match=r"a cast to Worker\.fail"):
                call.result()
    with portal.block(procs.spawn("successors", Worker)) as successors:
        assert portal.run(successors.add.call, 0).values() == [0, 1]


def test_a_failure_that_no_call_has_seen_leaves_the_block(portal, procs):
    with (
        pytest.raises(MeshFailure, match="as asked"),
        portal.block(procs.spawn("workers", Worker)) as workers,
    ):
        workers.fail.broadcast()


def test_a_restart_is_no_failure_of_the_portal(portal, procs):
    with portal.block(procs.spawn("workers", Worker).supervised(Restart(1, 60))) as workers:
        with pytest.raises(MeshFailure):
            portal.run(workers.slice(gpus=0).crash.call_one)
        assert portal.run(workers.add.call, 0).values() == [0, 1]


def test_arguments_and_results_are_freed_without_the_collector(portal):
    class Thing:
        pass

    gc.disable()
    try:
        reference = weakref.ref(portal.run(lambda thing: thing, Thing()))
        portal.run(trio.lowlevel.checkpoint)
        assert reference() is None
    finally:
        gc.enable()


def test_mistakes_get_clear_errors(portal, workers):
    call = workers.pid.call()
    with pytest.raises(TypeError, match="the function and its arguments apart"):
        portal.run(call)
    call.close()
    with pytest.raises(TypeError, match="async with"):
        portal.enter(workers)
    with pytest.raises(RuntimeError, match="use `await` here"):
        portal.run(portal.run, int)


def test_closing_ends_the_procs_the_thread_and_calls_under_way():
    threads, started = set(threading.enumerate()), threading.Event()

    async def wait_for_ever():
        started.set()
        await trio.sleep_forever()

    with ThreadPoolExecutor(1) as pool, Portal() as portal:
        (thread,) = set(threading.enumerate()) - threads
        procs = portal.enter(portal.enter(HostMesh.local()).spawn_procs(preload=[]))
        pid = portal.run(portal.enter(procs.spawn("worker", Worker)).pid.call_one)
        call = pool.submit(portal.run, wait_for_ever)
        started.wait()
    assert not psutil.pid_exists(pid)
    assert not thread.is_alive()
    assert isinstance(call.exception(), trio.ClosedResourceError)
    with pytest.raises(trio.ClosedResourceError, match="portal is closed"):
        portal.run(int)
    portal.close()


def test_an_interrupted_close_abandons_what_it_was_waiting_for():
    leaving = threading.Event()

    @contextlib.asynccontextmanager
    async def innermost():
        yield
        leaving.set()

    portal = Portal()
    procs = portal.enter(portal.enter(HostMesh.local()).spawn_procs(preload=[]))
    worker = portal.enter(procs.spawn("worker", Worker))
    pid = portal.run(worker.pid.call_one)
    worker.nap.broadcast()
    portal.enter(innermost())
    interrupt_after(leaving.wait)
    with pytest.raises(KeyboardInterrupt):
        portal.close()
    assert not psutil.pid_exists(pid)


def test_asyncio_calls_run_side_by_side_and_are_cancelled_remotely(portal, workers):
    async def main():
        nap = asyncio.create_task(portal.arun(workers.nap.call))
        await portal.arun(workers.wait_for.call, "napping")
        sums = await asyncio.gather(*(portal.arun(workers.add.call, n) for n in range(50)))
        assert [each.item(gpus=0) for each in sums] == list(range(50))
        nap.cancel()
        await portal.arun(workers.wait_for.call, "woken")
        assert nap.cancelled()
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await portal.arun(workers.nap.call)
        async with portal.block(workers.add.stream(5)) as replies:
            assert sorted([each async for each in portal.iterate(replies)]) == [5, 6]

    asyncio.run(main())


def test_a_cancelled_asyncio_task_takes_its_meshes_with_it():
    async def own(pids):
        async with (
            Portal() as portal,
            portal.block(HostMesh.local()) as hosts,
            portal.block(hosts.spawn_procs(preload=[])) as procs,
            portal.block(procs.spawn("worker", Worker)) as worker,
        ):
            worker.nap.broadcast()
            pids.put_nowait(await portal.arun(worker.pid.call_one))
            await asyncio.Event().wait()

    async def main():
        task = asyncio.create_task(own(pids := asyncio.Queue()))
        pid = await pids.get()
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        assert not psutil.pid_exists(pid)

    asyncio.run(main())


def test_leaving_what_was_never_entered_is_an_error():
    with Portal() as portal:
        value = portal.enter(contextlib.nullcontext(["entered"]))
        with pytest.raises(ValueError, match="takes what this portal's enter"):
            portal.leave(value[:])
        portal.leave(value)
        portal.leave(value)
