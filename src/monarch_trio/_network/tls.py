"""TLS contexts made from a key, and what their failures mean."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from .. import _linux
from .errors import Broken, WrongPeer
from .keys import Key, KeyFileError

_NO_CERTIFICATE = "this key has no certificate, so it is good for ws:// only"
_DAMAGED = "the certificate in the key file is damaged; copy the file again"


def server_context(key: Key) -> ssl.SSLContext:
    if not key.certificate:
        raise KeyFileError(_NO_CERTIFICATE)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0
    try:
        with _as_file(key.certificate + key.private_key) as path:
            context.load_cert_chain(path)
    except ssl.SSLError:
        raise KeyFileError(_DAMAGED) from None
    return context


def client_context(key: Key, ca: str | None) -> ssl.SSLContext:
    """Trust ``ca`` (PEM text, or a file of it) for the dialled name, or else only the key."""
    trusted = key.certificate if ca is None else ca
    if ca is None and not trusted:
        raise WrongPeer(_NO_CERTIFICATE)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = ca is not None
    # Renegotiation would make reading wait for writing and the reverse.
    context.options |= ssl.OP_NO_RENEGOTIATION
    try:
        with _as_file(trusted) if "-----BEGIN" in trusted else nullcontext(trusted) as path:
            context.load_verify_locations(path)
    except (OSError, ValueError) as error:
        raise WrongPeer(_DAMAGED if ca is None else f"`ca` cannot be loaded: {error}") from None
    return context


@contextmanager
def _as_file(pem: str) -> Iterator[str]:
    """Give a path that leads to no disk: from memory, `ssl` takes no key and only pure ASCII."""
    with open(_linux.anonymous_file(0), "wb") as file:
        file.write(pem.encode())
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"


def explain(error: OSError, context: ssl.SSLContext) -> Broken:
    """Say why a TLS handshake failed."""
    if isinstance(error, ssl.SSLCertVerificationError):
        if context.check_hostname:
            return WrongPeer(f"its certificate does not pass `ca`: {error.verify_message}")
        return WrongPeer(
            "its certificate is not that of our key; give both ends the same key file, "
            "or pass `ca` if a proxy ends TLS"
        )
    if getattr(error, "reason", None) in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return Broken("it does not speak TLS; if that is intended, dial it with ws://")
    return Broken(f"the TLS handshake failed: {error}")
