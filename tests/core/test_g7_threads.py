"""G7: an actor lives on one thread."""

import threading

import pytest
import trio
from core_actors import Probe, ThreadProbe
from core_support import drain, procs_on, spawned, stalled

from monarch_trio import Actor, ActorError, context, current_rank, endpoint, open_port


async def test_g7_a_def_class_has_a_new_thread_from_constructor_to_cleanup(hosts):
    class Tenant(Actor):
        def __init__(self, port):
            self.port = port
            self.report()

        @endpoint
        def report(self):
            thread = threading.current_thread()
            visits = vars(thread)["visits"] = vars(thread).get("visits", 0) + 1
            self.port.send_nowait((visits, trio.lowlevel.in_trio_run()))

        def __cleanup__(self, exc):
            self.report()
            self.port.close()

    async with procs_on(hosts) as procs:
        for _ in range(2):
            port, receiver = open_port()
            async with procs.spawn("tenant", Tenant, port) as tenant:
                await tenant.report.call()
                await tenant.report.cast()
            assert await drain(receiver) == [(visits, False) for visits in (1, 2, 3, 4)]


async def test_g7_any_other_class_lives_on_the_loop(hosts):
    class Mixed(Probe):
        def __init__(self):
            self.built_in_a_task = trio.lowlevel.in_trio_task()

        @endpoint
        def plain(self):
            return self.built_in_a_task, trio.lowlevel.in_trio_task()

    async with spawned(hosts, Mixed) as mixed:
        assert await mixed.plain.call_one() == (True, True)
        with pytest.raises(ActorError, match="on the Trio loop, use `await`"):
            await mixed.run.call(lambda: context().run(trio.sleep, 0))


async def test_g7_a_thread_reaches_others_through_context_run(hosts):
    def ask(other, port):
        port.send_nowait(context().run(other.echo.call_one, current_rank().rank))
        other.note.broadcast("from a thread")
        try:
            context().run(other.fail.call_one, KeyError())
        except ActorError as error:
            return type(error.exception)

    async with spawned(hosts, ThreadProbe) as thread, spawned(hosts) as other:
        port, receiver = open_port(once=True)
        assert await thread.run.call_one(ask, other, port) is KeyError
        assert await receiver.receive() == 0
        assert await other.recall.call_one() == ["from a thread"]
        with pytest.raises(ActorError, match=r"use it in __setup__"):
            await thread.run.call(lambda: context().nursery)


async def test_g7_a_blocked_thread_holds_up_no_other_actor_of_its_proc(hosts):
    async with (
        procs_on(hosts) as procs,
        procs.spawn("blocked", ThreadProbe) as blocked,
        procs.spawn("thread", ThreadProbe) as thread,
        procs.spawn("loop", Probe) as loop,
        stalled(blocked),
    ):
        assert [await each.echo.call_one(1) for each in (thread, loop)] == [1, 1]
