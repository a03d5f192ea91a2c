"""An actor that cannot answer before torch has done some work for it."""

import os

import torch

from . import Actor, endpoint


class TorchUser(Actor):
    def __init__(self) -> None:
        self.output = torch.nn.Linear(64, 64)(torch.ones(64))

    @endpoint
    async def pid(self) -> int:
        return os.getpid()
