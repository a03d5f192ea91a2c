import os
import subprocess
import sys
import textwrap
from pathlib import Path

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rig import DEFAULTS, KEY, Blob, open_rig

from monarch_trio._network.address import Address
from monarch_trio._network.errors import DialError
from monarch_trio._network.keys import Key, KeyFileError
from monarch_trio._network.station import Station
from monarch_trio._network.websockets import WebSocketNetwork

# Every release must open this file, so never regenerate it. It guards nothing.
FORMAT_1 = Path(__file__).with_name("key_format_1.txt").read_text()


@pytest.fixture
def write(tmp_path):
    def write(data, mode=0o600):
        path = tmp_path / "cluster.key"
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        path.chmod(mode)
        return path

    return write


async def listen_with(key, rig):
    station = Station(WebSocketNetwork(), key, DEFAULTS, rig.nursery, Blob)
    return await rig.nursery.start(station.listen, Address("127.0.0.1", 0), rig.admit)


async def test_a_key_file_of_format_1_still_works(write):
    key = Key.load(write(FORMAT_1))
    assert key.secret == bytes(range(32))
    async with open_rig("wss") as rig:
        await rig.check_service(await listen_with(key, rig), key=key)


@pytest.mark.parametrize("key", [KEY, Key.ephemeral()])
def test_a_saved_key_is_private_and_loads_again(tmp_path, key):
    umask = os.umask(0)
    try:
        key.save(tmp_path / "key")
    finally:
        os.umask(umask)
    assert (tmp_path / "key").stat().st_mode & 0o777 == 0o600
    assert Key.load(tmp_path / "key") == key


def test_a_tilde_means_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    KEY.save("~/key")
    assert Key.load("~/key") == Key.load(tmp_path / "key") == KEY


def test_saving_overwrites_nothing_and_follows_no_link(write, tmp_path):
    path = write("precious")
    (tmp_path / "link").symlink_to(tmp_path / "elsewhere")
    for target in (path, tmp_path / "link"):
        with pytest.raises(KeyFileError, match="exists already"):
            KEY.save(target)
    assert path.read_text() == "precious"
    assert not (tmp_path / "elsewhere").exists()


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + FORMAT_1,
        FORMAT_1.replace("\n", "\r\n"),
        FORMAT_1.replace("\n", "\r"),
        FORMAT_1.replace("\n", "   \n"),
        FORMAT_1.replace("\n", "\n\n"),
        FORMAT_1.rstrip(),
        "\n" + textwrap.indent(FORMAT_1, "    "),
    ],
    ids=["bom", "crlf", "cr", "padded", "blank lines", "no last newline", "indented"],
)
def test_a_key_survives_copying(write, text):
    assert Key.load(write(text, 0o400)).to_bytes().decode() == FORMAT_1


@pytest.mark.parametrize(
    ("data", "mode", "complaint"),
    [
        (FORMAT_1, 0o644, "chmod 600"),
        (FORMAT_1, 0o640, "chmod 600"),
        ("", 0o600, "not a key file"),
        (KEY.private_key, 0o600, "not a key file"),
        (FORMAT_1.encode("utf-16"), 0o600, "not a key file"),
        (FORMAT_1.replace("key 1", "key 2"), 0o600, "format 2.*upgrade"),
        (FORMAT_1[:-60], 0o600, "damaged"),
        (FORMAT_1.replace("secret 00", "secret 0"), 0o600, "damaged"),
        (FORMAT_1 * 2, 0o600, "damaged"),
    ],
    ids=range(9),
)
def test_a_bad_key_file_is_named_and_never_quoted(write, data, mode, complaint):
    path = write(data, mode)
    with pytest.raises(KeyFileError, match=complaint) as caught:
        Key.load(path)
    assert str(path) in str(caught.value)
    assert "0102030405" not in str(caught.value)


def test_a_path_that_leads_to_no_file(tmp_path):
    with pytest.raises(KeyFileError, match="monarch-trio keygen"):
        Key.load(tmp_path / "missing")
    with pytest.raises(KeyFileError, match="Is a directory"):
        Key.load(tmp_path)
    with pytest.raises(KeyFileError, match="No such file or directory"):
        KEY.save(tmp_path / "missing" / "key")


@pytest.mark.parametrize(
    ("key", "complaint"),
    [
        (Key.ephemeral(), "good for ws:// only"),
        (attrs.evolve(KEY, certificate=KEY.certificate.replace("\nMII", "\n")), "damaged"),
    ],
)
async def test_tls_needs_a_whole_certificate(key, complaint):
    async with open_rig("wss") as rig:
        with pytest.raises(KeyFileError, match=complaint):
            await listen_with(key, rig)
        with pytest.raises(DialError, match=complaint):
            await rig.connect(key=key)


@given(st.integers(0, len(FORMAT_1)), st.integers(0, 80), st.binary(max_size=4))
def test_any_damage_gives_a_key_or_a_key_file_error(start, removed, inserted):
    data = FORMAT_1.encode()
    try:
        key = Key.from_bytes(data[:start] + inserted + data[start + removed :])
    except KeyFileError:
        return
    assert len(key.secret) == 32


def test_a_key_does_not_show():
    assert repr(KEY) == str(KEY) == "<Key>"


def test_keys_and_addresses_import_nothing_heavy():
    heavy = {"cryptography", "numpy", "ssl", "trio_websocket", "wsproto"}
    program = (
        "import sys, monarch_trio._network; before = set(sys.modules)\n"
        "from monarch_trio._network import address, keys; keys.Key.ephemeral()\n"
        "print(*set(sys.modules) - before)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "monarch_trio._network.keys" in loaded
    assert not heavy.intersection(loaded)


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("node7", "wss://node7:7470"),
        ("node7:80", "wss://node7:80"),
        (" WS://Node7.example:1/ \r\n", "ws://node7.example:1"),
        ("127.0.0.1:0", "wss://127.0.0.1:0"),
        ("[0:0::1]", "wss://[::1]:7470"),
        ("ws://[fe80::1%eth0]:9", "ws://[fe80::1%eth0]:9"),
        ("wss://proxy:443/hosts/7", "wss://proxy:443/hosts/7"),
    ],
)
def test_addresses(text, meaning):
    assert str(Address.parse(text)) == meaning


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "host name"),
        (":7470", "host name"),
        ("a, b", "host name"),
        ("tcp://node7", "scheme"),
        ("::1", "brackets"),
        ("2001:db8::7", "brackets"),
        ("[node7]", "not an address"),
        ("node7:", "port"),
        ("node7:65536", "port"),
        ("node7/a\r\nOrigin: b", "not a path"),
    ],
)
def test_bad_addresses(text, complaint):
    with pytest.raises(ValueError, match=complaint):
        Address.parse(text)


@pytest.mark.parametrize("text", ["wss://me:hunter2@node7", "node7/?key=hunter2"])
def test_a_secret_in_an_address_is_refused_and_not_repeated(text):
    with pytest.raises(ValueError, match="no user name") as caught:
        Address.parse(text)
    assert "hunter2" not in str(caught.value)


@given(st.lists(st.sampled_from(["ws://", "[::1]", ":", "/", "7", "a.b", "%", "["]) | st.text()))
def test_any_text_is_refused_or_reads_back(parts):
    try:
        address = Address.parse("".join(parts))
    except ValueError:
        return
    assert Address.parse(str(address)) == address
