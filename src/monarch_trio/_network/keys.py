"""The key that a cluster shares, and its file."""

import os
import re
from functools import partial
from typing import Self

import attrs

_FORMAT_VERSION = 1
_SECRET_SIZE = 32
LARGEST_FILE = 16 << 10
PATH_VARIABLE = "MONARCH_TRIO_KEY_FILE"
_FIRST_LINE = re.compile(r"monarch-trio key ([0-9]{1,9})\n")
_BODY = re.compile(
    r"secret (?P<secret>[0-9a-f]{64})\n"
    r"(?:(?P<certificate>-----BEGIN CERTIFICATE-----\n[\w+/=\n]+-----END CERTIFICATE-----\n)"
    r"(?P<private_key>-----BEGIN PRIVATE KEY-----\n[\w+/=\n]+-----END PRIVATE KEY-----\n))?",
    re.ASCII,
)


class KeyFileError(ValueError):
    """A key could not be read or written."""


@attrs.frozen(repr=False)
class Key:
    """The secret that both ends prove, and the TLS identity (in PEM) that diallers pin."""

    secret: bytes
    certificate: str = ""
    private_key: str = ""

    def __repr__(self) -> str:
        return "<Key>"

    @classmethod
    def generate(cls) -> Self:
        return cls(os.urandom(_SECRET_SIZE), *_make_certificate())

    @classmethod
    def ephemeral(cls) -> Self:
        """Make a key with no certificate, which is cheap and enough for ``ws://``."""
        return cls(os.urandom(_SECRET_SIZE))

    def to_bytes(self) -> bytes:
        return (
            f"monarch-trio key {_FORMAT_VERSION}\nsecret {self.secret.hex()}\n"
            f"{self.certificate}{self.private_key}"
        ).encode()

    @classmethod
    def from_bytes(cls, data: bytes, *, origin: str = "the data") -> Self:
        # Editors, terminals and secret stores add byte order marks and change white space.
        lines = (line.strip() for line in data.decode("utf-8-sig", "replace").splitlines())
        text = "".join(f"{line}\n" for line in lines if line)
        first_line = _FIRST_LINE.match(text)
        if first_line is None:
            raise KeyFileError(f"{origin} is not a key file; make one with `monarch-trio keygen`")
        if (version := int(first_line[1])) > _FORMAT_VERSION:
            raise KeyFileError(
                f"{origin} is a key file of format {version}, and this monarch-trio reads "
                f"up to format {_FORMAT_VERSION}; upgrade it"
            )
        body = _BODY.fullmatch(text, first_line.end())
        if body is None:
            raise KeyFileError(f"{origin} is a damaged key file; copy it again")
        secret = bytes.fromhex(body["secret"])
        return cls(secret, body["certificate"] or "", body["private_key"] or "")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            with open(os.path.expanduser(path), "rb") as file:
                mode = os.fstat(file.fileno()).st_mode
                data = file.read(LARGEST_FILE)
        except FileNotFoundError:
            raise KeyFileError(
                f"there is no key file at {path}; make one with `monarch-trio keygen {path}`"
            ) from None
        except OSError as error:
            raise KeyFileError(f"cannot read the key file {path}: {error.strerror}") from None
        key = cls.from_bytes(data, origin=os.fspath(path))
        if mode & 0o077:
            raise KeyFileError(f"the key file {path} is open to others; run `chmod 600 {path}`")
        return key

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a new file that only its owner can read."""
        try:
            with open(os.path.expanduser(path), "xb", opener=partial(os.open, mode=0o600)) as file:
                file.write(self.to_bytes())
        except FileExistsError:
            raise KeyFileError(f"{path} exists already, and a key overwrites nothing") from None
        except OSError as error:
            raise KeyFileError(f"cannot write the key file {path}: {error.strerror}") from None


def _make_certificate() -> tuple[str, str]:
    import datetime

    from cryptography import x509
    from cryptography.hazmat.primitives import hashes
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    private_key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "monarch-trio")])
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(private_key.public_key())
        .serial_number(x509.random_serial_number())
        # The certificate is pinned, so dates could only add ways for a wrong clock to do harm.
        .not_valid_before(datetime.datetime(1970, 1, 1))
        .not_valid_after(datetime.datetime(9999, 12, 31))
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .sign(private_key, hashes.SHA256())
    )
    return (
        certificate.public_bytes(Encoding.PEM).decode(),
        private_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
    )
