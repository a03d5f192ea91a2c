"""A bad network. But for the cuts on real sockets, these run on a virtual clock."""

import attrs
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from rig import DEFAULTS, KEY, Blob, MiB, Tap, check_both_ways, noise, open_rig
from trio.testing import MockClock

from monarch_trio._network import bulk_stream, memory_wire
from monarch_trio._network.errors import DialError
from monarch_trio._network.station import Station

LEASE = DEFAULTS.liveness
NOISE = noise(3 * MiB)

sides = st.sampled_from([0, 1])
steps = st.one_of(
    st.tuples(st.just("frame"), sides, st.sampled_from([0, 1, 200, 70_000, 300_000])),
    st.tuples(st.just("bulk"), sides, st.sampled_from([0, 9, bulk_stream.PIECE_SIZE, 1_200_000])),
    st.tuples(st.just("wait"), sides, st.sampled_from([0, 0.0005, 0.002, 0.004, 0.01, 1.5])),
    st.tuples(st.sampled_from(["reset", "silence", "partition", "hold"]), sides, st.floats(0, 5)),
)


async def disturb(internet, fault, side, seconds, near, far):
    """Inject a fault. After one that uses up some of the lease, wait until it is renewed."""
    if fault == "reset":
        internet.drop("near", "far")
        return
    if fault == "silence":
        internet.drop("near", "far", silently=True)
    elif fault == "partition":
        internet.partition("near", "far")
        await trio.sleep(seconds)
        internet.repair("near", "far")
    else:
        route = [("near", "far"), ("far", "near")][side]
        internet.hold(*route)
        await trio.sleep(seconds)
        internet.release(*route)
    for end in (near, far):
        heard = end.trunk.statistics().messages_received
        while end.trunk.statistics().messages_received == heard:
            assert end.error is None
            await trio.sleep(0.002 if seconds < 0.1 else 0.1)


async def play(script, seed):
    async with open_rig("memory", seed=seed) as rig:
        ends = await rig.connect()
        frames, blobs = ([], []), ([], [])
        for number, (action, side, amount) in enumerate(script):
            if action == "frame":
                frames[side].append(NOISE[number : number + amount])
                ends[side].trunk.send(frames[side][-1])
            elif action == "bulk":
                blobs[side].append((number, NOISE[number : number + amount]))
                ends[side].send_bulk(*blobs[side][-1])
            elif action == "wait":
                await trio.sleep(amount)
            else:
                await disturb(rig.internet, action, side, amount, *ends)
        await trio.sleep(2 * LEASE)  # time for repeats to show, too
        for side, receiver in enumerate(reversed(ends)):
            assert receiver.error is None
            assert receiver.frames == frames[side]
            assert sorted(receiver.blobs) == blobs[side]
        assert rig.internet.open_connections() <= 4
        return [end.trunk.statistics() for end in ends]


def run_virtually(function, *args):
    return trio.run(function, *args, clock=MockClock(autojump_threshold=0))


@given(st.lists(steps, min_size=3, max_size=20), st.integers(0, 1000))
def test_nothing_is_lost_repeated_or_reordered(script, seed):
    run_virtually(play, script, seed)


@pytest.mark.parametrize("kind", ["ws", "wss"])
async def test_real_connections_that_keep_being_cut_lose_nothing(kind):
    async with open_rig(kind) as rig:
        near, far = await rig.connect(await Tap(budget=1_700_001).start(rig))
        await check_both_ways(near, far, 8 * MiB)
        assert near.trunk.statistics().connections >= 8


async def test_an_idle_trunk_stays_on_its_connection(autojump_clock):
    async with open_rig("memory") as rig:
        near, far = await rig.connect()
        await check_both_ways(near, far)
        await trio.sleep(20 * LEASE)
        await check_both_ways(near, far)
        assert near.trunk.statistics().connections == 2


@pytest.mark.parametrize("phase", [0.01, 0.5, 0.99])
async def test_a_partition_of_six_seconds_is_survived(autojump_clock, phase):
    async with open_rig("memory") as rig:
        near, far = await rig.connect()
        await trio.sleep(3 + phase)
        rig.internet.partition("near", "far")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(check_both_ways, near, far)
            await trio.sleep(6)
            rig.internet.repair("near", "far")


@pytest.mark.parametrize(
    "fault",
    [
        lambda internet: internet.partition("near", "far"),
        lambda internet: internet.crash("far"),
        lambda internet: internet.crash("near", silently=False),
        lambda internet: internet.crash("far", silently=False),
    ],
)
async def test_g8_both_ends_give_up_when_the_lease_runs_out(autojump_clock, fault):
    async with open_rig("memory") as rig:
        near, far = await rig.connect()
        await trio.sleep(3.5)
        fault(rig.internet)
        failed_at = trio.current_time()
        assert f"{rig.address} has been silent for 8 s" in str(await near.outcome())
        assert "silent for 8 s" in str(await far.outcome())
        for end in (near, far):
            assert LEASE - 1 <= end.ended_at - failed_at <= LEASE
        await trio.sleep(1)
        assert rig.internet.open_connections() == 0


@pytest.mark.parametrize("route", [("near", "far"), ("far", "near")])
async def test_silence_in_one_direction_ends_both_ends(autojump_clock, route):
    async with open_rig("memory") as rig:
        near, far = await rig.connect()
        await trio.sleep(1.5)
        rig.internet.hold(*route)
        with trio.fail_after(2 * LEASE):
            assert await near.outcome()
            assert await far.outcome()


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("as_bulk", [False, True])
async def test_a_path_for_small_packets_only_is_given_up(
    autojump_clock, monkeypatch, side, as_bulk
):
    def put(pipe, message, put=memory_wire.Pipe.put):
        if len(message) > 1400:
            pipe.silence()
        put(pipe, message)

    monkeypatch.setattr(memory_wire.Pipe, "put", put)
    async with open_rig("memory") as rig:
        ends = await rig.connect()
        if as_bulk:
            ends[side].send_bulk(1, bytes(2000))
        else:
            ends[side].trunk.send(bytes(2000))
        with trio.fail_after((6 if as_bulk else 3) * LEASE):
            errors = [await end.outcome() for end in ends]
        assert all(errors)
        assert any("no bulk data" in str(error) for error in errors) == as_bulk


async def test_bulk_that_cannot_get_a_connection_does_not_hang(autojump_clock):
    async with open_rig("memory") as rig:
        near, _ = await rig.connect()
        rig.internet.machine("far").listeners[rig.address.port].close()
        near.send_bulk(1, b"data")
        assert "no bulk data has passed for 32 s" in str(await near.outcome())
        assert "refused" in str(near.error)


@pytest.mark.parametrize("side", [0, 1])
async def test_the_first_bulk_may_come_late_and_behind_slow_frames(autojump_clock, side):
    async with open_rig("memory") as rig:
        rig.internet.slow("near", "far", bandwidth=20_000)
        ends = await rig.connect()
        await trio.sleep(10 * LEASE)
        ends[side].trunk.send(bytes(MiB))
        ends[side].send_bulk(1, b"data")
        await ends[1 - side].has(frames=1, blobs=1)


async def test_the_dialler_sets_the_lease(autojump_clock):
    async with open_rig("memory") as rig:
        _, far = await rig.connect(settings=attrs.evolve(DEFAULTS, liveness=60))
        rig.internet.partition("near", "far")
        assert "60 s" in str(await far.outcome())
        assert far.ended_at > 59


async def test_a_direct_dialler_knows_at_once_that_the_listener_was_killed(autojump_clock):
    async with open_rig("memory") as rig:
        near, _ = await rig.connect(direct=True)
        rig.internet.crash("far", silently=False)
        assert "refused" in str(await near.outcome())
        assert near.ended_at < 0.1


async def test_a_restarted_listener_does_not_pass_for_the_old_one(autojump_clock):
    async with open_rig("memory") as rig:
        near, _ = await rig.connect()
        rig.internet.crash("far", silently=False)
        reborn = Station(rig.internet.machine("far"), KEY, DEFAULTS, rig.nursery, Blob)
        await rig.nursery.start(reborn.listen, rig.address, rig.admit)
        assert "restarted" in str(await near.outcome())
        assert len(rig.admitted) == 1


async def test_a_goodbye_that_never_arrives_is_an_error(autojump_clock):
    async with open_rig("memory") as rig:
        near, far = await rig.connect()
        rig.internet.partition("near", "far")
        near.trunk.send(b"last words")
        near.trunk.close()
        assert "silent" in str(await near.outcome())
        assert not far.frames


@given(sides, st.floats(0, 0.004), st.booleans(), st.integers(0, 1000))
def test_a_goodbye_survives_a_drop(side, delay, silently, seed):
    async def main():
        async with open_rig("memory", seed=seed) as rig:
            ends = await rig.connect()
            for end in ends:
                end.trunk.send(b"last words")
            ends[side].trunk.close()
            await trio.sleep(delay)
            rig.internet.drop("near", "far", silently=silently)
            assert [await end.outcome() for end in ends] == [None, None]
            assert [end.frames for end in ends] == [[b"last words"]] * 2

    run_virtually(main)


async def test_dialling_a_silent_host_times_out(autojump_clock):
    async with open_rig("memory") as rig:
        rig.internet.crash("far")
        with pytest.raises(DialError, match=f"{rig.address}: timed out after 5 s"):
            await rig.connect()


async def test_a_slow_link_fires_no_timeout(autojump_clock):
    async with open_rig("memory") as rig:
        rig.internet.slow("near", "far", latency=0.3, bandwidth=20_000)
        near, far = await rig.connect()
        await check_both_ways(near, far, 2 * MiB)
        assert trio.current_time() > 10 * LEASE
        assert near.trunk.statistics().connections == 2


async def test_frames_and_heartbeats_do_not_wait_for_bulk(autojump_clock):
    async with open_rig("memory") as rig:
        rig.internet.slow("near", "far", latency=0.01, bandwidth=100_000)
        near, far = await rig.connect()
        near.send_bulk(1, NOISE)
        await trio.sleep(2 * LEASE)
        assert far.trunk.statistics().messages_received >= 16
        near.trunk.send(b"cancel")
        with trio.fail_after(0.02):
            await far.has(frames=1)
        assert not far.blobs
        await far.has(blobs=1)


async def test_a_transfer_resumes_where_it_was_cut(autojump_clock):
    async with open_rig("memory") as rig:
        rig.internet.slow("near", "far", bandwidth=MiB)
        near, far = await rig.connect()
        near.send_bulk(1, NOISE * 4)
        await trio.sleep(10)
        rig.internet.drop("near", "far")
        await far.has(blobs=1)
        assert far.blobs == [(1, NOISE * 4)]
        assert near.trunk.statistics().bulk_bytes_sent < 15 * MiB
