"""What crosses the network, and what happens when the network is bad."""

import os
from functools import partial

import numpy as np
import pytest
import trio
import trio.testing
from host_actors import Probe, digest
from host_rig import MiB, Relay, are_gone, open_probes, until

from monarch_trio import HostMesh, MeshFailure, Settings, open_port


@pytest.fixture
async def relay(daemons, nursery):
    """In front of the daemon on ws://, whose traffic can be read."""
    return await nursery.start(Relay(daemons[1]).serve)


@pytest.fixture
async def secure_relay(daemons, nursery):
    return await nursery.start(Relay(daemons[0]).serve)


@pytest.mark.parametrize("size", [30_000, 8 * MiB])
async def test_a_cast_crosses_the_network_once_for_each_host(size, relay, key):
    ballast = os.urandom(size)
    async with open_probes([relay.url], key, {"gpus": 4}) as probes:
        before = relay.sent
        await probes.note.cast(0, ballast)
        assert (await probes.noted.call()).values() == [[(0, digest(ballast))]] * 4
        assert size < relay.sent - before < 1.2 * size


async def test_bulk_data_lands_in_shared_memory_once_for_each_host(daemons, key):
    async with open_probes([daemons[0].url], key, {"gpus": 3}) as probes:
        places = (await probes.place_of.call(np.ones(8 * MiB, np.uint8))).values()
    assert len(set(places)) == 1
    assert "/memfd:" in places[0]


async def test_the_replies_of_a_host_come_back_together(relay, key):
    async with open_probes([relay.url], key, {"gpus": 3}) as probes, trio.open_nursery() as nursery:
        nursery.start_soon(probes.answer_unless_last.call)
        await trio.testing.wait_all_tasks_blocked()
        for _ in range(2):  # the first two ranks have answered by then
            await probes.echo.call(None)
        assert b"the answer" not in relay.returned
        await probes.release.cast()
    assert relay.returned.count(b"the answer") == 3


async def test_actors_talk_daemon_to_daemon_at_the_advertised_address(
    start_daemon, daemons, key, nursery
):
    for_peers = await nursery.start(Relay(None, "ws").serve)
    advertiser = start_daemon("--advertise", for_peers.url, listen="ws://127.0.0.1:0")
    for_peers.daemon = advertiser
    ours = [await nursery.start(Relay(each).serve) for each in (daemons[1], advertiser)]
    async with open_probes([relay.url for relay in ours], key) as probes:
        first, second = probes.slice(hosts=0), probes.slice(hosts=1)
        assert for_peers.sent == 0
        assert await first.bounce.call_one(second, MiB) == MiB
        assert await second.bounce.call_one(first, MiB) == MiB
    assert for_peers.sent > 2 * MiB
    assert all(relay.sent + len(relay.returned) < MiB / 4 for relay in ours)


@pytest.mark.parametrize("adverb", ["cast", "call_one"])
async def test_g3_an_unreachable_peer_is_one_failure_that_names_the_flag(
    adverb, start_daemon, daemons, key
):
    mistaken = start_daemon("--advertise", daemons[1].url)
    patient = Settings(liveness=1000)
    complaint = f"{mistaken.url}.*is not the one that was meant.*--advertise URL"
    with pytest.raises(MeshFailure, match=complaint):  # noqa: PT012
        async with open_probes([daemons[0].url, mistaken.url], key, settings=patient) as probes:
            pids = (await probes.pid.call()).values()
            await probes.slice(hosts=0).tell.call_one(probes.slice(hosts=1), adverb)
    await until(partial(are_gone, pids))


async def test_all_hosts_may_dial_each_other_at_once(daemons, key):
    async with open_probes([daemon.url for daemon in daemons] * 2, key) as probes:
        await probes.note_all.call(probes, 20)
        for notes in (await probes.noted.call()).values():
            numbers = [number for number, _ in notes]
            for sender in range(4):
                assert [each % 100 for each in numbers if each // 100 == sender] == [*range(20)]


async def test_procs_that_an_actor_spawns_on_an_unused_host_find_the_scripts_modules(daemons, key):
    async with (
        HostMesh.attach([daemon.url for daemon in daemons], key=key) as hosts,
        hosts.slice(hosts=0).spawn_procs(preload=[]) as procs,
        procs.spawn("parent", Probe) as parent,
    ):
        child = await parent.spawn_on.call_one(hosts.slice(hosts=1))
        assert await child.pid.call_one() in daemons[1].family()


async def test_g5_a_stalled_transfer_holds_up_only_its_own_queue(secure_relay, key):
    ballast = os.urandom(16 * MiB)
    async with (
        HostMesh.attach([secure_relay.url], key=key, settings=Settings(window=64 * MiB)) as hosts,
        hosts.spawn_procs(preload=[]) as procs,
        procs.spawn("receiver", Probe) as receiver,
        procs.spawn("neighbour", Probe) as neighbour,
    ):
        secure_relay.hold_bulk()
        for number, data in enumerate([b"", ballast, b"", ballast[:MiB], b""]):
            await receiver.note.cast(number, data)
        await secure_relay.holding.wait()

        port, news = open_port(str)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(neighbour.linger.call_one, port)
            assert await news.receive() == "started"
            nursery.cancel_scope.cancel()
        assert await news.receive() == "cancelled"
        assert await neighbour.ask.call_one(receiver, "not held up") == "not held up"

        secure_relay.release_bulk()
        notes = await receiver.noted.call_one()
    assert notes == [*enumerate(map(digest, [b"", ballast, b"", ballast[:MiB], b""]))]


async def test_g4_a_call_that_is_cancelled_during_its_transfer_never_starts(secure_relay, key):
    async with (
        HostMesh.attach([secure_relay.url], key=key) as hosts,
        hosts.spawn_procs(preload=[]) as procs,
        procs.spawn("probe", Probe) as probe,
        procs.spawn("neighbour", Probe) as neighbour,
    ):
        secure_relay.hold_bulk()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(probe.note.call_one, 0, bytes(8 * MiB))
            await secure_relay.holding.wait()
            nursery.cancel_scope.cancel()
        await neighbour.echo.call_one(None)  # so the cancellation has reached the host
        secure_relay.release_bulk()
        assert await probe.echo.call_one(1) == 1
        assert await probe.noted.call_one() == []


async def test_g1_cancelling_the_block_does_not_wait_for_a_transfer(secure_relay, key):
    patient = Settings(liveness=1000, grace=1)
    with trio.CancelScope() as scope:
        async with open_probes([secure_relay.url], key, settings=patient) as probe:
            pid = await probe.pid.call_one()
            secure_relay.hold_bulk()
            await probe.note.cast(0, bytes(8 * MiB))
            await secure_relay.holding.wait()
            scope.cancel()
            await trio.sleep_forever()
    assert are_gone([pid])


async def test_large_transfers_in_both_directions_at_once(daemons, key):
    async def exchange(probe, data):
        assert await probe.echo.call_one(data) == data

    async with open_probes([each.url for each in daemons], key, {"gpus": 2}) as probes:
        ranks = [probes.flatten("rank").slice(rank=rank) for rank in range(4)]
        async with trio.open_nursery() as nursery:
            for probe in ranks * 2:
                nursery.start_soon(exchange, probe, os.urandom(MiB) * 12)


async def test_g5_dropped_connections_lose_repeat_and_reorder_nothing(secure_relay, key):
    ballast = os.urandom(MiB)
    sent = [(number, ballast if number % 40 == 0 else b"") for number in range(400)]
    async with open_probes([secure_relay.url], key, {"gpus": 2}) as probes:
        port, numbers = open_port(int)
        await probes.slice(gpus=0).count.cast(port, 3000)
        for number, data in sent:
            await probes.note.cast(number, data)
            if number % 100 == 50:
                await probes.slice(gpus=1).echo.call_one(None)
                await probes.note.cast(-1)
                secure_relay.cut()
        assert [number async for number in numbers] == [*range(3000)]
        for notes in (await probes.noted.call()).values():
            assert [each for each in notes if each[0] >= 0] == [(n, digest(d)) for n, d in sent]
            assert len(notes) == len(sent) + 4


async def test_g8_a_silent_host_is_named_and_reaps_its_procs(relay, daemons, key):
    with pytest.raises(MeshFailure, match=f"{relay.url} has been silent for 2 s") as caught:  # noqa: PT012
        async with open_probes(
            [daemons[0].url, relay.url], key, settings=Settings(liveness=2)
        ) as probes:
            pids = (await probes.pid.call()).values()
            relay.freeze()
            await probes.echo.call(None)
    assert [point["hosts"] for point in caught.value.points] == [1]
    assert relay.url in caught.value.host
    await until(partial(are_gone, pids))


async def test_a_lost_host_can_be_attached_again(relay, key):
    async def carry_on(failure):
        lost.set()
        return True

    lost = trio.Event()
    async with HostMesh.attach([relay.url], key=key, settings=Settings(liveness=2)) as hosts:
        async with (
            hosts.spawn_procs(preload=[]).supervised(carry_on) as procs,
            procs.spawn("old", Probe) as old,
        ):
            relay.freeze()
            await lost.wait()
            with pytest.raises(MeshFailure, match="silent"):
                async with hosts.spawn_procs(preload=[]):
                    pass
            relay.thaw()
            await hosts.reattach()
            with pytest.raises(MeshFailure, match="silent"):
                await old.echo.call_one(1)
        async with hosts.spawn_procs(preload=[]) as procs, procs.spawn("new", Probe) as new:
            assert await new.echo.call_one(2) == 2
