"""Real sockets on loopback, with other software at the far end or in between."""

import socket
from functools import partial

import attrs
import pytest
import trio
import trio_websocket
import wsproto
from rig import DEFAULTS, KEY, MiB, Tap, check_both_ways, noise, open_rig, serve_tcp
from wsproto import events
from wsproto.connection import CLIENT, SERVER

from monarch_trio._network import handshake, station
from monarch_trio._network.address import Address
from monarch_trio._network.errors import DialError


def events_in(data, side):
    """Read what follows the HTTP head as wsproto does at that side."""
    connection = wsproto.Connection(side)
    connection.receive_data(bytes(data.partition(b"\r\n\r\n")[2]))
    return list(connection.events())


async def test_wsproto_reads_whole_conversations():
    async with open_rig("ws") as rig:
        tap = Tap()
        near, far = await rig.connect(await tap.start(rig))
        await check_both_ways(near, far, MiB)
    bulk = tap.recordings[1]
    for recording in tap.recordings:
        for data, side in zip(recording, (SERVER, CLIENT), strict=True):
            messages = events_in(data, side)
            assert {type(each) for each in messages} == {events.BytesMessage}
            if recording is bulk:
                assert b"".join(each.data for each in messages if len(each.data) > 999) == noise(
                    MiB
                )
            assert KEY.secret not in b"".join(each.data for each in messages)


class Shredder(Tap):
    """A proxy that splits messages and pings in between, as RFC 6455 allows."""

    pongs = 0

    async def forward(self, source, sink, recording, from_client):
        while not recording.endswith(b"\r\n\r\n"):
            recording += await source.receive_some()
        await sink.send_all(recording)
        reader = wsproto.Connection(SERVER if from_client else CLIENT)
        writer = wsproto.Connection(CLIENT if from_client else SERVER)
        async for data in source:
            reader.receive_data(data)
            for event in reader.events():
                self.pongs += event == events.Pong(b"there?")
                if isinstance(event, events.BytesMessage):
                    shreds = (
                        events.BytesMessage(event.data[:5], message_finished=False),
                        events.Ping(b"there?"),
                        events.BytesMessage(
                            event.data[5:], message_finished=event.message_finished
                        ),
                    )
                    await sink.send_all(b"".join(map(writer.send, shreds)))


async def test_a_proxy_may_split_messages_and_ping():
    async with open_rig("ws") as rig:
        proxy = Shredder()
        near, far = await rig.connect(await proxy.start(rig))
        await check_both_ways(near, far, MiB)
        assert near.trunk.statistics().connections == 2
        assert proxy.pongs > 8  # more than the handshakes account for


async def test_tls_hides_the_traffic():
    async with open_rig("wss") as rig:
        tap = Tap()
        await rig.check_service(await tap.start(rig))
        assert not any(
            noise(32) in up + down or b"monarch" in up + down for up, down in tap.recordings
        )


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("kind", ["ws", "wss"])
@pytest.mark.parametrize(
    "host",
    [
        "localhost",
        pytest.param("[::1]", marks=pytest.mark.skipif(not has_ipv6(), reason="no IPv6")),
    ],
)
async def test_host_names_and_ipv6(kind, host):
    async with open_rig(kind) as rig:
        address = await rig.listen(Address.parse(f"{kind}://{host}:0"))
        assert str(address) == f"{kind}://{host}:{address.port}"
        await rig.check_service(address)


async def expect_failure(rig, address, complaint, **options):
    with trio.fail_after(DEFAULTS.handshake / 2), pytest.raises(DialError) as caught:
        await rig.connect(address, **options)
    assert str(caught.value).startswith(f"cannot reach {address}: ")
    assert complaint in str(caught.value)
    assert not rig.admitted


class EmptyResolver:
    async def getaddrinfo(self, *args):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")


async def test_a_name_that_does_not_resolve():
    async with open_rig("ws") as rig:
        trio.socket.set_custom_hostname_resolver(EmptyResolver())
        await expect_failure(rig, Address("nowhere.invalid"), "does not resolve")
        with pytest.raises(OSError, match=r"cannot listen on wss://nowhere\.invalid"):
            await rig.listen(Address("nowhere.invalid"))


@pytest.mark.parametrize(("kind", "advice"), [("ws", "with ws://"), ("wss", "with wss://")])
async def test_the_wrong_scheme(kind, advice):
    async with open_rig(kind) as rig:
        await expect_failure(rig, attrs.evolve(rig.address, secure=kind == "ws"), advice)


@pytest.mark.parametrize(
    ("answer", "secure", "complaint"),
    [
        (
            b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n",
            False,
            "'HTTP/1.1 404 Not Found', not as",
        ),
        (b"HTTP/1.1 200 OK\r\n\r\n" + bytes(MiB), False, "'HTTP/1.1 200 OK', not as"),
        (b"SSH-2.0-OpenSSH_9.2\r\n", False, "'SSH-2.0-OpenSSH_9.2', not as"),
        (b"\x1b[2J\xff", False, r"'\x1b[2J\xff', not as"),
        (b"HTTP/1.1 101 OK\r\n\r\n", False, "does not speak the websocket protocol"),
        (b"SSH-2.0-OpenSSH_9.2\r\n", True, "does not speak TLS"),
        (b"", True, "TLS handshake failed"),
    ],
    ids=range(7),
)
async def test_a_server_that_is_not_ours(answer, secure, complaint):
    async def serve(stream):
        await stream.receive_some()
        await stream.send_all(answer)

    async with open_rig("ws") as rig:
        address = Address("127.0.0.1", await serve_tcp(rig.nursery, serve), secure)
        await expect_failure(rig, address, complaint)


@pytest.mark.parametrize("subprotocol", [None, "monarch-trio"])
async def test_a_websocket_server_that_is_not_ours(subprotocol):
    async def echo(request):
        websocket = await request.accept(subprotocol=subprotocol)
        with pytest.raises(trio_websocket.ConnectionClosed):  # noqa: PT012
            await websocket.send_message(await websocket.get_message())
            await websocket.get_message()

    async with open_rig("ws") as rig:
        server = await rig.nursery.start(trio_websocket.serve_websocket, echo, "127.0.0.1", 0, None)
        await expect_failure(rig, Address("127.0.0.1", server.port, False), "not a monarch-trio")


async def test_a_server_that_says_nothing():
    async def serve(stream):
        await trio.sleep_forever()

    async with open_rig("ws") as rig:
        port = await serve_tcp(rig.nursery, serve)
        hasty = attrs.evolve(DEFAULTS, handshake=0.05)
        await expect_failure(rig, Address("127.0.0.1", port), "timed out", settings=hasty)


async def test_another_protocol_version(monkeypatch):
    def newer_listener(*args, make=handshake.ListenerHandshake):
        with monkeypatch.context() as patch:
            patch.setattr(handshake, "PROTOCOL_VERSION", 2)
            return make(*args)

    monkeypatch.setattr(station, "ListenerHandshake", newer_listener)
    async with open_rig("wss") as rig:
        await expect_failure(rig, rig.address, "speaks protocol version 2 and we speak 1")


async def test_another_python(monkeypatch):
    monkeypatch.setattr(station, "PYTHON_VERSION", "3.99")
    async with open_rig("wss") as rig:
        complaint = f"runs Python 3.99 and the dialler Python {handshake.PYTHON_VERSION}"
        await expect_failure(rig, rig.address, complaint)


async def test_g10_the_certificate_alone_admits_nobody():
    async with open_rig("wss") as rig:
        await expect_failure(rig, rig.address, "another key", key=attrs.evolve(KEY, secret=b"?"))


async def test_ca_replaces_the_pinned_certificate(tmp_path):
    async with open_rig("wss") as rig:
        failure = partial(expect_failure, rig, rig.address)
        await failure("IP address mismatch", ca=KEY.certificate)
        await failure("`ca` cannot be loaded", ca=str(tmp_path / "missing.pem"))
