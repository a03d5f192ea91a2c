"""Our side as a plain script has it: every block and call goes through a `Portal`."""

from contextlib import asynccontextmanager

from monarch_trio import HostMesh
from monarch_trio.blocking import Portal

from . import ours


class ThroughPortal:
    """Its methods block. They are `async` only so that the same steps can drive them."""

    @asynccontextmanager
    async def local_hosts(self):
        with Portal() as self._portal, self._portal.block(HostMesh.local()) as hosts:
            yield hosts

    @asynccontextmanager
    async def actors(self, hosts, cls, count):
        with self._portal.block(ours.actors(hosts, cls, count)) as mesh:
            yield mesh

    async def reply(self, call):
        return self._portal.run(ours.reply, call)
