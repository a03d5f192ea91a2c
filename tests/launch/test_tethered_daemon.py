"""The options of ``monarch-trio host`` on which launchers stand."""

import pytest
import trio
from launch_rig import PATIENT

from monarch_trio import HostMesh
from monarch_trio._network.keys import Key
from monarch_trio._network.sealing import Recipient, seal


def test_a_sealed_key_opens_only_for_the_one_who_asked():
    key, recipient = Key.generate(), Recipient()
    answer = seal(key, recipient.request)
    assert recipient.unseal(answer) == key
    for wrong in (seal(key, Recipient().request), answer[:-3], b"", b"\xff"):
        with pytest.raises(ValueError, match="no key that was sealed to this process"):
            recipient.unseal(wrong)


def test_it_exits_when_its_input_ends(serve):
    daemon, _ = serve("--tethered", "600")
    daemon.stdin.close()
    assert daemon.wait(60) == 0


def test_it_exits_when_no_controller_comes(serve):
    daemon, _ = serve("--tethered", "0.1")
    assert daemon.wait(60) == 0


async def test_it_exits_when_its_controller_leaves(serve):
    daemon, url = serve("--tethered", "600", "--advertise", "127.0.0.2:0")
    async with HostMesh.attach([url], key=serve.key, settings=PATIENT) as hosts:
        assert hosts._only_host().url == url.replace("127.0.0.1", "127.0.0.2")
    assert await trio.to_thread.run_sync(daemon.wait, 60) == 0
