"""TLS contexts made from a key, and what their failures mean."""

import os
import ssl

from .errors import Broken, WrongPeer
from .keys import Key

_NO_CERTIFICATE = "this key has no certificate, so it is good for ws:// only"


def server_context(key: Key) -> ssl.SSLContext:
    if not key.certificate:
        raise ValueError(_NO_CERTIFICATE)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0
    # The ssl module loads private keys only from paths. This one leads to no disk.
    with open(os.memfd_create("key"), "w") as file:
        file.write(key.certificate + key.private_key)
        file.flush()
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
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
        if "-----BEGIN" in trusted:
            context.load_verify_locations(cadata=trusted)
        else:
            context.load_verify_locations(cafile=trusted)
    except (OSError, ValueError, TypeError) as error:
        source = "the key's certificate" if ca is None else "the certificates in `ca`"
        raise WrongPeer(f"{source} cannot be loaded: {error}") from None
    return context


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
