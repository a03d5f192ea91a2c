"""An actor that needs its process group from its constructor on."""

import torch
import torch.distributed as dist

from monarch_trio import Actor, endpoint


class Summer(Actor):
    def __init__(self) -> None:
        self.total = torch.tensor(dist.get_rank() + 1)
        dist.all_reduce(self.total)

    @endpoint
    def again(self) -> int:
        dist.all_reduce(self.total)
        return int(self.total)
