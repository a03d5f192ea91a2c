"""An actor that lends its tensor as a remote buffer."""

from ..sides.daemons import current_daemons
from . import Actor, endpoint
from .tensors import Payload


class Lender(Actor):
    @endpoint
    async def lend(self, nbytes: int):
        self.buffer = current_daemons().offer(Payload(nbytes).marked(0))
        return self.buffer
