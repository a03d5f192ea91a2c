"""G10: a listener admits no stranger, holds little for one, and goes on serving."""

import collections
import gc
import logging
import ssl
import tracemalloc
from contextlib import AsyncExitStack, suppress

import attrs
import pytest
import trio
import wsproto
from rig import DEFAULTS, MiB, Tap, check_both_ways, noise, open_rig

from monarch_trio._network import lobby, rfc6455
from monarch_trio._network.handshake import DiallerHandshake

UPGRADE = (
    b"GET / HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n"
    b"Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\nSec-WebSocket-Version: 13\r\n"
    b"Sec-WebSocket-Protocol: monarch-trio\r\n\r\n"
)
PATIENT = attrs.evolve(DEFAULTS, handshake=1000)


def frame(payload, opcode=2):
    return b"".join(rfc6455.encode(opcode, payload, b"mask"))


HELLO = frame(DiallerHandshake(b"a guess", bytes(32)).hello)
NONSENSE = {
    "noise": [noise(5000) + b"\r\n\r\n"],
    "a broken TLS record": [b"\x16\x03\x01\x00\x08" + noise(100)],
    "plain HTTP": [b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"],
    "an endless header": [b"GET / HTTP/1.1\r\nHost: " + b"a" * MiB],
    "a header that is not ASCII": [UPGRADE.replace(b"localhost", b"\xff\xfe")],
    "no subprotocol": [UPGRADE.replace(b"monarch-trio", b"chat")],
    "noise for frames": [UPGRADE, noise(5000)],
    "text": [UPGRADE, frame(b"hello", 1)],
    "an unmasked frame": [UPGRADE, b"\x82\x01a"],
    "a huge frame": [UPGRADE, b"\x82\xff" + (1 << 40).to_bytes(8) + bytes(MiB)],
    "endless pings": [UPGRADE, frame(bytes(100), 9) * 1000],
    "endless pongs": [UPGRADE, frame(b"", 10) * 20_000],
    "a wrong proof": [UPGRADE, HELLO, frame(noise(100))],
    "a close": [UPGRADE, frame(b"", 8)],
}


@pytest.fixture(autouse=True)
def strangers_do_not_fill_the_log(caplog):
    yield
    assert [each for each in caplog.get_records("call") if each.levelno >= logging.WARNING] == []


async def connect(address, *, tls=False):
    stream = await trio.open_tcp_stream(address.host, address.port)
    if not tls:
        return stream
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return trio.SSLStream(stream, context, https_compatible=True)


async def converse(address, turns, *, tls=False, then_eof=False):
    """Take turns with the listener, and return all that it says until it hangs up."""
    heard = bytearray()
    async with await connect(address, tls=tls) as stream:
        with suppress(trio.BrokenResourceError), trio.fail_after(30):
            for turn in turns[:-1]:
                await stream.send_all(turn)
                heard += await stream.receive_some()
            await stream.send_all(turns[-1])
            if then_eof:
                await stream.send_eof()
            async for data in stream:
                heard += data
    return heard


@pytest.mark.parametrize(("kind", "tls"), [("ws", False), ("wss", False), ("wss", True)])
@pytest.mark.parametrize("name", NONSENSE)
async def test_nonsense_is_hung_up_on_without_waiting(kind, tls, name):
    async with open_rig(kind, PATIENT) as rig:
        near, far = await rig.connect()
        await converse(rig.address, NONSENSE[name], tls=tls)
        assert rig.admitted == [far]
        await check_both_ways(near, far)
        await rig.check_service()


@pytest.mark.parametrize("kind", ["ws", "wss"])
async def test_others_run_while_a_strangers_tiny_frames_are_parsed(kind):
    async def count_turns():
        nonlocal turns
        while True:
            turns += 1
            await trio.lowlevel.checkpoint()

    def note_turn(*args, parse=wsproto.Connection.receive_data):
        parsed[turns] += len(args[1] or b"")
        parse(*args)

    turns, parsed = 0, collections.Counter()
    async with open_rig(kind, PATIENT) as rig:
        rig.nursery.start_soon(count_turns)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(wsproto.Connection, "receive_data", note_turn)
            await converse(rig.address, NONSENSE["endless pongs"], tls=kind == "wss")
    assert 0 < max(parsed.values()) <= 1024


async def test_a_handshake_may_be_cut_short_anywhere():
    turns = [UPGRADE, HELLO, frame(noise(40))]
    async with open_rig("ws", PATIENT) as rig:
        for index, turn in enumerate(turns):
            for size in range(0, len(turn), 1 if index else 7):
                await converse(rig.address, [*turns[:index], turn[:size]], then_eof=True)
        assert not rig.admitted
        await rig.check_service()


@pytest.mark.parametrize("origin", [b"Origin: http://localhost", b"origin: null"])
async def test_a_browser_is_forbidden(origin):
    async with open_rig("ws") as rig:
        request = UPGRADE.replace(b"Host:", origin + b"\r\nHost:")
        assert (await converse(rig.address, [request])).startswith(b"HTTP/1.1 403")
        assert (await converse(rig.address, [UPGRADE, frame(b"")])).startswith(b"HTTP/1.1 101")


async def test_a_replayed_handshake_opens_and_joins_nothing():
    async with open_rig("ws", PATIENT) as rig:
        tap = Tap()
        near, far = await rig.connect(await tap.start(rig))
        await check_both_ways(near, far, 10)
        for recording, _ in tap.recordings:
            head, gap, rest = bytes(recording).partition(b"\r\n\r\n")
            turns = [head + gap, rest[: len(HELLO)], rest[len(HELLO) :]]
            assert b"monarch-trio!" in await converse(rig.address, turns)
        assert rig.admitted == [far]
        assert far.trunk.statistics().connections == 2
        await check_both_ways(near, far)


@pytest.mark.parametrize("said", [b"", UPGRADE[:20], UPGRADE])
async def test_an_idle_stranger_is_sent_away(said):
    async with open_rig("ws", attrs.evolve(DEFAULTS, handshake=0.05)) as rig:
        await converse(rig.address, [said])
        assert not rig.admitted


@pytest.mark.parametrize("kind", ["ws", "wss"])
async def test_a_crowd_of_idle_strangers_locks_nobody_out(kind):
    surplus = 60
    async with open_rig(kind) as rig, AsyncExitStack() as stack:
        crowd = [
            await stack.enter_async_context(await connect(rig.address))
            for _ in range(lobby.CAPACITY + surplus)
        ]
        await rig.check_service()
        with trio.fail_after(1):
            for oldest in crowd[:surplus]:
                assert await oldest.receive_some() == b""


async def test_little_memory_is_held_for_strangers_and_none_once_they_have_left():
    count, unfinished = 20, frame(bytes(64 << 10))[:-1]
    async with open_rig("ws", PATIENT) as rig:
        await converse(rig.address, NONSENSE["a wrong proof"])
        gc.collect()
        tracemalloc.start()
        try:
            async with AsyncExitStack() as stack:
                for _ in range(count):
                    stream = await stack.enter_async_context(await connect(rig.address))
                    await stream.send_all(UPGRADE)
                    await stream.receive_some()
                    await stream.send_all(unfinished)
                await trio.testing.wait_all_tasks_blocked(0.05)
                held, _ = tracemalloc.get_traced_memory()
            await trio.testing.wait_all_tasks_blocked(0.05)
            gc.collect()
            left, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert len(unfinished) < held / count < 200 << 10
        assert left / count < 4 << 10
