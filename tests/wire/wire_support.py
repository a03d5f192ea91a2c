"""Sends values through the real codec, with blobs in ordinary memory."""

import mmap

from monarch_trio._wire.payload import Codec, decode
from monarch_trio._wire.signature import Form, Signature


def allocate(size, parts):
    blob = bytearray(size)
    for offset, data in parts:
        blob[offset : offset + len(data)] = data
    return bytes(blob)


codec = Codec(allocate, 1 << 30)


def receive(payload):
    """Decode as a receiver does, from a mapping of its own."""
    body, blob = payload
    if blob is None:
        return decode(body, None)
    mapping = mmap.mmap(-1, len(blob))
    mapping.write(blob)
    return decode(body, memoryview(mapping))


def signature_taking(annotation):
    def step(x: annotation): ...

    return Signature.of(step, "Trainer.step", skip=0)


def encode(value, annotation=object):
    return codec.encode_call(signature_taking(annotation), (value,), {})


def send(value, annotation=object):
    """What arrives for a value given as the parameter ``x``."""
    (arrived,), _ = receive(encode(value, annotation))
    return arrived


def reply(value, annotation=object):
    return receive(codec.encode_value(Form(annotation, "Trainer.step() result"), value))


def size_of(value, annotation=object):
    body, blob = encode(value, annotation)
    return len(body) + len(blob or b"")


def assert_same(arrived, sent):
    """Stricter than ``==``, for which ``True``, ``1`` and ``1.0`` are alike and order is not."""
    assert type(arrived) is type(sent)
    if isinstance(sent, dict):
        assert_same(list(arrived.items()), list(sent.items()))
    elif isinstance(sent, list | tuple):
        for pair in zip(arrived, sent, strict=True):
            assert_same(*pair)
    elif isinstance(sent, set | frozenset):
        assert sorted(map(repr, arrived)) == sorted(map(repr, sent))
    else:
        assert repr(arrived) == repr(sent)
