"""Handing a key to a new daemon over a stream that others may read, such as that of a Slurm step.

The daemon writes a line with a public key that it uses once, and is answered by a line with the
cluster's key sealed to that (HPKE, RFC 9180).
"""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from .keys import Key, KeyFileError

_PREFIX = "monarch-trio awaits a key sealed to "
REQUEST = _PREFIX + "[0-9a-f]{64}"

_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.CHACHA20_POLY1305)


class Recipient:
    def __init__(self) -> None:
        self._private = X25519PrivateKey.generate()
        self.request = _PREFIX + self._private.public_key().public_bytes_raw().hex()

    def unseal(self, answer: bytes) -> Key:
        try:
            data = _SUITE.decrypt(bytes.fromhex(answer.decode()), self._private)
        except (InvalidTag, ValueError):
            raise KeyFileError("no key that was sealed to this process has come") from None
        return Key.from_bytes(data, origin="the sealed key")


def seal(key: Key, request: str) -> bytes:
    """Return the line that answers a `Recipient`'s request."""
    public = X25519PublicKey.from_public_bytes(bytes.fromhex(request.removeprefix(_PREFIX)))
    return _SUITE.encrypt(key.to_bytes(), public).hex().encode() + b"\n"
