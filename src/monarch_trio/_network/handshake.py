"""How two ends prove the key to each other, and say what a connection is for. No I/O.

    dialler                                 listener
    hello: version, nonce       ->
                                <-          challenge: version, nonce, proof
    proof, request              ->
                                <-          proof, reply

A proof is an HMAC of its step's name, both nonces and what it accompanies. The nonces defeat
replay and the names reflection; the request names the trunk, and the reply's proof covers that too.
"""

import enum
import hmac
import struct
import sys
from typing import Annotated, TypeAlias

import attrs
import msgspec

from .errors import Broken, WrongPeer
from .seam import STRANGER_LIMIT, Buffer

PROTOCOL_VERSION = 1
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
NONCE_SIZE = 32
LARGEST_GREETING = STRANGER_LIMIT - 1024
NOT_OURS = "it is a websocket server, but not a monarch-trio host"

# Every version starts its first message like this, so that any two can tell that they differ.
_OPENING = struct.Struct(f"!13sH{NONCE_SIZE}s")
_HELLO = b"monarch-trio?"
_CHALLENGE = b"monarch-trio!"
_PROOF_SIZE = 32


class Purpose(enum.Enum):
    FRAMES = "frames"
    BULK = "bulk"


class Open(msgspec.Struct, tag=True, frozen=True):
    """Asks for a new trunk, whose frames this connection will carry."""

    trunk_id: bytes
    python: str
    liveness: Annotated[float, msgspec.Meta(gt=0)]
    greeting: bytes


class Join(msgspec.Struct, tag=True, frozen=True):
    """Gives this connection to a trunk that exists."""

    trunk_id: bytes
    purpose: Purpose


class Welcome(msgspec.Struct, tag=True, frozen=True):
    answer: bytes = b""


class Rejection(msgspec.Struct, tag=True, frozen=True):
    reason: str


Request: TypeAlias = Open | Join
Reply: TypeAlias = Welcome | Rejection

_REQUESTS: msgspec.msgpack.Decoder[Request] = msgspec.msgpack.Decoder(Request)
_REPLIES: msgspec.msgpack.Decoder[Reply] = msgspec.msgpack.Decoder(Reply)


@attrs.define(repr=False)
class _Transcript:
    """All that has been said on one connection, which each proof vouches for."""

    _secret: bytes
    _said: bytes

    def seal(self, step: bytes, payload: bytes) -> bytes:
        self._said = hmac.digest(self._secret, step + self._said + payload, "sha256")
        return self._said + payload

    def unseal(self, step: bytes, message: Buffer) -> bytes:
        payload = bytes(message[_PROOF_SIZE:])
        if not hmac.compare_digest(self.seal(step, payload), message):
            raise WrongPeer("it holds another key; give both ends the same key file")
        return payload


class DiallerHandshake:
    """The dialler's steps, in the order of their definition."""

    def __init__(self, secret: bytes, nonce: bytes) -> None:
        self.hello = _OPENING.pack(_HELLO, PROTOCOL_VERSION, nonce)
        self._transcript = _Transcript(secret, self.hello)

    def check_challenge(self, message: bytes) -> None:
        version = _version_of(message, _CHALLENGE)
        if version != PROTOCOL_VERSION:
            raise WrongPeer(
                f"it speaks protocol version {version} and we speak {PROTOCOL_VERSION}; "
                "install the same monarch-trio at both ends"
            )
        opening, proof = message[: _OPENING.size], message[_OPENING.size :]
        self._transcript.unseal(b"challenge", proof + opening)

    def write_request(self, request: Request) -> bytes:
        return self._transcript.seal(b"request", msgspec.msgpack.encode(request))

    def read_reply(self, message: Buffer) -> bytes:
        """Return the listener's answer, or raise its rejection."""
        try:
            reply = _REPLIES.decode(self._transcript.unseal(b"reply", message))
        except msgspec.DecodeError as error:
            raise WrongPeer(f"its reply makes no sense: {error}") from None
        if isinstance(reply, Rejection):
            raise WrongPeer(reply.reason)
        return reply.answer


class ListenerHandshake:
    """The listener's steps, in the order of their definition."""

    def __init__(self, secret: bytes, nonce: bytes, hello: bytes) -> None:
        # A dialler of another version is challenged too: that is how it learns ours.
        self._version = _version_of(hello, _HELLO)
        self._transcript = _Transcript(secret, hello[: _OPENING.size])
        opening = _OPENING.pack(_CHALLENGE, PROTOCOL_VERSION, nonce)
        self.challenge = opening + self._transcript.seal(b"challenge", opening)[:_PROOF_SIZE]

    def read_request(self, message: bytes) -> Request:
        if self._version != PROTOCOL_VERSION:
            raise WrongPeer(f"it speaks protocol version {self._version}")
        try:
            return _REQUESTS.decode(self._transcript.unseal(b"request", message))
        except msgspec.DecodeError as error:
            raise WrongPeer(f"its request makes no sense: {error}") from None

    def write_reply(self, reply: Reply) -> bytes:
        return self._transcript.seal(b"reply", msgspec.msgpack.encode(reply))


def _version_of(message: bytes, magic: bytes) -> int:
    if len(message) < _OPENING.size or not message.startswith(magic):
        raise Broken(NOT_OURS)
    return int(_OPENING.unpack_from(message)[1])
