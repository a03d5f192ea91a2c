"""`RemoteBuffer`, between the controller and procs on two hosts."""

import os
import pickle
import threading
import weakref
from contextlib import asynccontextmanager

import pytest
import torch
import trio
from buffer_actors import Holder
from shared_hosts import on_hosts, two_hosts

from monarch_trio import MeshFailure, RemoteBuffer, open_port

__all__ = ["two_hosts"]


@asynccontextmanager
async def open_holders(hosts):
    async with hosts.spawn_procs() as procs, procs.spawn("holders", Holder) as holders:
        yield holders.slice(hosts=0), holders.slice(hosts=1)


async def contents(buffer, dtype=torch.float32):
    await buffer.read_into(result := torch.empty(buffer.shape, dtype=dtype))
    return result


@on_hosts
async def test_a_buffer_is_a_small_handle_to_a_live_tensor(two_hosts):
    values = torch.rand(1 << 20)
    async with open_holders(two_hosts) as (owner, other):
        buffer = await owner.offer.call_one(values)
        assert len(pickle.dumps(buffer)) < 500
        assert torch.equal(await contents(buffer), values)
        await owner.add.call_one(1)
        assert torch.equal(await other.read.call_one(buffer), values + 1)
        await other.write.call_one(buffer, values * 2)
        assert torch.equal(await owner.value.call_one(), values * 2)
        await buffer.write_from(values)
        assert torch.equal(await owner.read.call_one(buffer), values)


@on_hosts
async def test_views_parameters_and_inference_tensors_of_the_controller(two_hosts):
    matrix = torch.zeros(3, 4)
    with torch.inference_mode():
        inferred = torch.zeros(3)
    async with open_holders(two_hosts) as (holder, _):
        for tensor in (matrix[:, 1], torch.nn.Parameter(torch.zeros(3)), inferred):
            buffer = RemoteBuffer(tensor)
            await holder.write.call_one(buffer, torch.arange(3.0))
            assert tensor.tolist() == (await holder.read.call_one(buffer)).tolist() == [0, 1, 2]
            await (await holder.offer.call_one(torch.ones(3))).read_into(tensor)
            assert tensor.tolist() == [1, 1, 1]
    assert matrix.tolist() == [[0, 1, 0, 0]] * 3


@on_hosts
async def test_a_buffer_is_served_while_its_owner_is_busy(two_hosts):
    async with open_holders(two_hosts) as (owner, _), trio.open_nursery() as nursery:
        buffer = await owner.share.call_one()
        port, started = open_port(None)
        nursery.start_soon(owner.spin_until_overwritten.call_one, port)
        await started.receive()
        assert (await contents(buffer)).tolist() == [0, 0]
        await buffer.write_from(torch.ones(2))


@on_hosts
async def test_a_tensor_that_does_not_fit_is_refused(two_hosts):
    buffer = RemoteBuffer(torch.zeros(2, 3))
    for wrong in (torch.zeros(3), torch.zeros(2, 3, dtype=torch.int32)):
        for method in (buffer.read_into, buffer.write_from):
            with pytest.raises(ValueError, match=r"is torch.float32 of shape \(2, 3\), and this"):
                await method(wrong)
    with pytest.raises(TypeError, match="torch tensors, not list"):
        RemoteBuffer([1.0])


@on_hosts
async def test_any_holder_can_drop_a_buffer_which_frees_the_tensor(two_hosts):
    async with open_holders(two_hosts) as (holder, _):
        tensor = torch.zeros(2)
        buffer, freed = RemoteBuffer(tensor), threading.Event()
        weakref.finalize(tensor, freed.set)
        del tensor
        assert (await holder.read.call_one(buffer)).tolist() == [0, 0]
        await holder.drop.call_one(buffer)
        await trio.to_thread.run_sync(freed.wait, abandon_on_cancel=True)
        with pytest.raises(trio.BrokenResourceError, match="was dropped"):
            await contents(buffer)
        buffer.drop()
        with pytest.raises(trio.ClosedResourceError):
            await contents(buffer)


@on_hosts
async def test_a_buffer_dies_with_its_owner(two_hosts):
    async def carry_on(failure):
        return True

    async with two_hosts.slice(hosts=0).spawn_procs().supervised(carry_on) as procs:
        async with procs.spawn("first", Holder) as owner:
            buffer = await owner.offer.call_one(torch.zeros(2))
        with pytest.raises(trio.BrokenResourceError, match="its owner has ended"):
            await contents(buffer)
        async with procs.spawn("second", Holder) as owner:
            buffer = await owner.offer.call_one(torch.zeros(2))
            os.kill(await owner.pid.call_one(), 9)
            with pytest.raises(MeshFailure, match="SIGKILL"):
                await contents(buffer)
