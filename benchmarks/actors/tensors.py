"""An actor that reads and returns tensors."""

import torch

from . import Actor, endpoint


class Payload:
    """Random zeros and ones as float32. Up to 64 MiB, their sum is exact in any order."""

    def __init__(self, nbytes: int) -> None:
        generator = torch.Generator().manual_seed(0)
        self._tensor = torch.randint(2, (nbytes // 4,), generator=generator, dtype=torch.float32)
        self._sum_of_rest = self._tensor[1:].sum().item()

    def marked(self, number: int) -> torch.Tensor:
        """Return the tensor, changed since the last number so that a stale copy is caught."""
        self._tensor[0] = number % 2
        return self._tensor

    def expected_sum(self, number: int) -> float:
        return self._sum_of_rest + number % 2


class Summer(Actor):
    @endpoint
    async def sum_of_ones(self, count: int) -> float:
        return torch.ones(count).sum().item()

    @endpoint
    async def sum(self, tensor: torch.Tensor) -> float:
        return tensor.sum().item()

    @endpoint
    async def prepare(self, nbytes: int) -> None:
        self.payload = Payload(nbytes)

    @endpoint
    async def fetch(self, number: int) -> torch.Tensor:
        return self.payload.marked(number)
