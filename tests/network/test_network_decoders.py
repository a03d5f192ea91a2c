"""Whatever bytes come, a decoder gives the right result or its own error."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rig import Blob, noise
from wsproto.frame_protocol import FrameProtocol

from monarch_trio._network import bulk_stream, frame_stream, rfc6455
from monarch_trio._network.errors import Broken, ProtocolError
from monarch_trio._network.handshake import (
    DiallerHandshake,
    Join,
    ListenerHandshake,
    Purpose,
    Welcome,
)

payloads = st.sampled_from([0, 1, 125, 126, 127, 4095, 4096, 4099, 65_535, 65_536]).map(noise)
small = st.integers(0, 6)


def decode(stream, *, from_client, step):
    """Return the header and payload of each whole frame, given ``step`` bytes at a time."""
    decoder, buffer, header, frames = (
        rfc6455.HeaderDecoder(from_client=from_client),
        bytearray(),
        None,
        [],
    )
    for start in range(0, len(stream), step):
        buffer += stream[start : start + step]
        while (header := header or decoder.take(buffer)) and len(buffer) >= header.length:
            payload = memoryview(buffer[: header.length])
            del buffer[: header.length]
            if header.mask:
                rfc6455.mask_in_place(payload, header.mask)
            frames.append((header, payload))
            header = None
    return frames


@given(payloads | st.binary(), st.just(b"") | st.binary(min_size=4, max_size=4))
def test_wsproto_reads_our_frames(payload, mask):
    theirs = FrameProtocol(client=not mask, extensions=[])
    theirs.receive_bytes(b"".join(rfc6455.encode(rfc6455.Opcode.BINARY, payload, mask)))
    [frame] = theirs.received_frames()
    assert (frame.opcode, frame.payload, frame.message_finished) == (2, payload, True)


@given(st.lists(payloads, min_size=1, max_size=3), st.booleans(), st.sampled_from([3, 7, 5000]))
def test_we_read_the_frames_of_wsproto(fragments, from_client, step):
    theirs = FrameProtocol(client=from_client, extensions=[])
    stream = b"".join(theirs.send_data(each, fin=False) + theirs.ping(b"?") for each in fragments)
    frames = decode(stream + theirs.send_data(b"end"), from_client=from_client, step=step)
    assert [payload for header, payload in frames if not header.is_control] == [*fragments, b"end"]
    assert sum(header.is_control for header, _ in frames) == len(fragments)


@pytest.mark.parametrize(
    "stream",
    ["8101", "c201", "8001", "8301", "8281", "0900", "897e0080", "02008200"],
    ids=[
        "text",
        "reserved bit",
        "no start",
        "opcode",
        "masked",
        "split ping",
        "long ping",
        "nested",
    ],
)
def test_frames_that_break_the_rules_are_refused(stream):
    with pytest.raises(Broken):
        decode(bytes.fromhex(stream), from_client=False, step=1)


@given(
    st.lists(st.sampled_from([b"\x82", b"\x02", b"\x80", b"\x89", b"\0"]) | st.binary()),
    st.booleans(),
)
def test_any_bytes_decode_the_same_however_they_are_cut(parts, from_client):
    def outcome(step):
        try:
            return decode(b"".join(parts), from_client=from_client, step=step)
        except Broken as error:
            return str(error)

    assert outcome(1) == outcome(1 << 20)


@given(st.lists(st.binary() | payloads), st.lists(st.sampled_from(["pass", "lose", "ack"])))
def test_a_frame_stream_resumes_anywhere(frames, fates):
    sender, receiver, received = frame_stream.FrameStream(), frame_stream.FrameStream(), []
    for frame, fate in zip(frames, fates + ["pass"] * len(frames), strict=False):
        sender.put(frame)
        message = sender.next_message()
        if fate == "lose":
            sender.rewind()
        else:
            received += receiver.receive(message)
        if fate == "ack":
            sender.receive(receiver.next_message())
    while sender.has_message:
        received += receiver.receive(sender.next_message())
    sender.receive(receiver.next_message())
    assert received == frames
    assert sender.settled


@given(
    st.lists(
        st.binary()
        | st.builds(
            lambda a, p, rest: frame_stream._HEADER.pack(a, p) + rest, small, small, st.binary()
        )
    )
)
def test_a_frame_stream_makes_nothing_up(messages):
    stream, frames = frame_stream.FrameStream(), []
    stream.put(b"")
    with suppress(ProtocolError):
        for message in messages:
            frames += [item for item in stream.receive(message) if isinstance(item, bytes)]
    assert sum(map(len, frames)) <= sum(map(len, messages))


@given(st.lists(st.binary() | st.builds(bulk_stream._LABEL.pack, *[small] * 5)))
def test_a_bulk_stream_delivers_only_blobs_that_are_full(messages):
    stream = bulk_stream.BulkStream(Blob)
    with suppress(ProtocolError):
        for message in messages:
            if (label := stream.receive(message)) is not None:
                stream.place_for(label)[:] = b"\1" * label.size
                blob = stream.placed(label)
                assert blob is None or all(blob.view)


def shake_hands(step, tamper):
    """Go through a handshake in which message number ``step`` is tampered with."""

    def carry(number, message):
        return tamper(message) if number == step else message

    dialler = DiallerHandshake(b"secret", b"d" * 32)
    listener = ListenerHandshake(b"secret", b"l" * 32, carry(0, dialler.hello))
    dialler.check_challenge(carry(1, listener.challenge))
    request = listener.read_request(carry(2, dialler.write_request(Join(b"id", Purpose.BULK))))
    return request, dialler.read_reply(carry(3, listener.write_reply(Welcome(b"answer"))))


def test_an_honest_handshake():
    assert shake_hands(None, None) == (Join(b"id", Purpose.BULK), b"answer")


@pytest.mark.parametrize("step", range(4))
@given(st.integers(0, 1000), st.integers(1, 255), st.booleans())
def test_g10_no_byte_of_a_handshake_can_be_changed(step, position, flip, truncate):
    def tamper(message):
        index = position % len(message)
        rest = bytes([message[index] ^ flip]) + message[index + 1 :]
        return message[:index] + (b"" if truncate else rest)

    with pytest.raises(Broken):
        shake_hands(step, tamper)


def test_g10_the_listeners_own_proof_does_not_pass_as_a_request():
    listener = ListenerHandshake(b"secret", b"l" * 32, DiallerHandshake(b"", b"l" * 32).hello)
    with pytest.raises(Broken, match="another key"):
        listener.read_request(listener.challenge[-32:] + listener.challenge[:-32])
