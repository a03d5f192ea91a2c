"""An actor that calls gloo directly, as the yardstick for a distributed tensor's `reduce`."""

import torch
import torch.distributed as dist

from . import Actor, endpoint


class Reducer(Actor):
    def __init__(self, count: int) -> None:
        self.ones, self.scratch = torch.ones(count), torch.empty(count)

    @endpoint
    def reduce(self, in_place: bool) -> float:
        total = self.scratch.fill_(1) if in_place else self.ones.clone()
        dist.all_reduce(total)
        return total[-1].item()
