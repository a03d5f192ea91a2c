"""A block whose body has a nursery, from which cancellation comes as a group."""

import os
import signal

import pytest
import trio

from monarch_trio import Actor, HostMesh, MeshFailure, endpoint


class Mortal(Actor):
    @endpoint
    def die(self) -> None:
        os.kill(os.getpid(), signal.SIGKILL)


async def test_a_death_is_told_once_when_the_body_raises_a_group():
    with pytest.raises(MeshFailure, match="SIGKILL"):  # noqa: PT012
        async with (
            HostMesh.local() as hosts,
            hosts.spawn_procs(preload=[]) as procs,
            procs.spawn("mortals", Mortal) as mortals,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(trio.sleep_forever)
            nursery.start_soon(mortals.die.call)
            await trio.sleep_forever()
