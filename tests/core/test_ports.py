"""Ports."""

import gc
import sys

import pytest
import trio
import trio.testing
from core_actors import Probe
from core_support import drain, procs_on, spawned
from shared_hosts import on_hosts

from monarch_trio import ActorError, HostMesh, MeshFailure, Settings, current_rank, open_port


async def send_until_broken(port):
    with pytest.raises(trio.BrokenResourceError, match="receiver is gone"):  # noqa: PT012
        while True:
            await port.send(None)


@on_hosts
async def test_a_port_is_a_trio_channel(one_host):
    port, receiver = open_port(int)
    assert isinstance(port, trio.abc.SendChannel)
    assert isinstance(receiver, trio.abc.ReceiveChannel)
    with pytest.raises(trio.WouldBlock):
        receiver.receive_nowait()
    for step in (lambda: port.send(1), receiver.receive, port.aclose, receiver.aclose):
        with trio.testing.assert_checkpoints():
            await step()
    for use in (lambda: port.send(1), receiver.receive):
        with pytest.raises(trio.ClosedResourceError):
            await use()


@on_hosts
async def test_values_are_checked_and_a_receiver_cannot_travel(one_host):
    port, receiver = open_port(list[int])
    async with spawned(one_host) as probe:
        with pytest.raises(TypeError, match=r"\[0\].*expected int, got str"):
            await port.send(["1"])
        with pytest.raises(ActorError, match=r"expected list\[int\], got int"):
            await probe.run.call(port.send, 1)
        with pytest.raises(TypeError, match="send its Port instead"):
            await probe.echo.call(receiver)
        await probe.run.call(port.send, [1])
        assert await receiver.receive() == [1]


@on_hosts
async def test_the_channel_ends_when_so_many_distinct_senders_have_closed(one_host):
    async def say(port):
        await port.send(f"from {current_rank().rank}")
        port.close()
        port.close()

    port, receiver = open_port(str, senders=3)
    async with spawned(one_host, count=2) as mesh:
        await mesh.run.call(say, port)
        ranked = receiver.ranked()
        heard = sorted([(await anext(ranked))[::-1] for _ in range(2)])
        assert heard == [("from 0", {"gpus": 0}), ("from 1", {"gpus": 1})]
    with pytest.raises(trio.WouldBlock):
        receiver.receive_nowait()
    async with port:
        await port.send("from here")
    assert await drain(receiver) == ["from here"]


@on_hosts
async def test_a_once_port_takes_one_value(one_host):
    port, receiver = open_port(once=True)
    await port.send(1)
    with pytest.raises(trio.ClosedResourceError, match="takes one value"):
        await port.send(2)
    assert await drain(receiver) == [1]

    port, receiver = open_port(once=True)
    async with spawned(one_host, count=3) as mesh:
        await mesh.run.call(port.send, "mine")
        assert await drain(receiver) == ["mine"]


@on_hosts
async def test_passing_a_port_on_makes_no_sender(one_host):
    async def finish(port):
        async with port:
            await port.send("done")

    port, receiver = open_port()
    async with spawned(one_host) as last:
        async with spawned(one_host) as middle:
            await middle.run.call(last.note.call, port)
        await last.act.call(lambda actor: finish(actor.notes[0]))
    assert await drain(receiver) == ["done"]


async def test_a_receiver_hears_after_the_last_value_that_its_only_sender_has_gone(hosts):
    async def send_and_exit(port):
        await port.send("last")
        sys.exit(3)

    for body, cause in [(send_and_exit, "status 3"), (lambda port: port.send("last"), "stopped")]:
        port, receiver = open_port()
        try:
            async with spawned(hosts) as probe:
                await probe.run.call(body, port)
        except MeshFailure as failure:
            assert failure.exit_code == 3  # noqa: PT017
        assert await receiver.receive() == "last"
        for _ in range(2):
            with pytest.raises(trio.BrokenResourceError, match=cause):
                await receiver.receive()


@pytest.mark.parametrize("ending", ["closed", "dropped", "actor stopped", "proc killed"])
@on_hosts
async def test_sending_to_a_receiver_that_has_gone_is_an_error(one_host, ending):
    def open_one(actor):
        port, actor.receiver = open_port()
        return port

    async with (
        procs_on(one_host) as procs,
        procs.spawn("reader", Probe) as reader,
        trio.open_nursery() as nursery,
    ):
        port = await reader.act.call_one(open_one)
        await port.send(bytes(Settings().window))
        with pytest.raises(trio.WouldBlock):
            port.send_nowait(None)
        nursery.start_soon(send_until_broken, port)
        await trio.testing.wait_all_tasks_blocked()
        if ending == "closed":
            await reader.act.call(lambda actor: actor.receiver.close())
        elif ending == "dropped":
            await reader.act.call(delattr, "receiver")
        elif ending == "actor stopped":
            await reader.stop()
        else:
            procs.kill()


@on_hosts
async def test_several_tasks_may_receive_and_a_loop_keeps_its_receiver_alive(one_host):
    async def take(ranked):
        seen.extend([value async for _, value in ranked])

    seen = []
    port, receiver = open_port()
    async with trio.open_nursery() as nursery, port:
        for _ in range(3):
            nursery.start_soon(take, receiver.ranked())
        del receiver
        gc.collect()
        for number in range(20):
            await port.send(number)
    assert sorted(seen) == list(range(20))


async def test_a_receiver_ends_with_the_host_block(mesh_backend):
    async def wait(receiver):
        with pytest.raises(trio.ClosedResourceError):
            await receiver.receive()

    async with trio.open_nursery() as nursery, HostMesh.local():
        port, receiver = open_port()
        nursery.start_soon(wait, receiver)
    await wait(receiver)
    with pytest.raises(trio.ClosedResourceError):
        await port.send(None)
    port.close()
