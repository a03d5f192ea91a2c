"""Restarts of procs that share a ``torch.distributed`` group."""

import pytest
import trio
from group_actors import Summer

from monarch_trio import MeshFailure, Restart
from monarch_trio.spmd import open_process_group
from monarch_trio.testing import kill_procs


async def test_a_process_group_is_formed_again_only_if_all_ranks_restart(real_hosts):
    async with (
        real_hosts.spawn_procs({"gpus": 2}).supervised(Restart(2, all_ranks=True)) as procs,
        open_process_group(procs, device_type="cpu"),
        procs.spawn("summers", Summer) as summers,
    ):
        for victim in (1, 0):  # the first rank serves the rendezvous
            assert (await summers.again.call()).values() == [6, 6]
            await kill_procs(procs.slice(gpus=victim))
        assert (await summers.again.call()).values() == [6, 6]

    async with real_hosts.spawn_procs({"gpus": 2}).supervised(Restart(2)) as procs:
        with pytest.raises(MeshFailure, match="all_ranks=True"):  # noqa: PT012
            async with open_process_group(procs, device_type="cpu"):
                await kill_procs(procs.slice(gpus=1))
                await trio.sleep_forever()
