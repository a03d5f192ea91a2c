"""An actor with a thread of its own, which offers a tensor and uses those of others."""

import os
import time

import torch

from monarch_trio import Actor, Port, RemoteBuffer, context, endpoint


class Holder(Actor):
    def __init__(self) -> None:
        self.tensor = torch.zeros(2)
        self.first = RemoteBuffer(self.tensor)

    @endpoint
    def share(self) -> RemoteBuffer:
        return self.first

    @endpoint
    def offer(self, tensor: torch.Tensor) -> RemoteBuffer:
        self.tensor = tensor
        return RemoteBuffer(tensor)

    @endpoint
    def add(self, amount: float) -> None:
        self.tensor += amount

    @endpoint
    def value(self) -> torch.Tensor:
        return self.tensor

    @endpoint
    def read(self, buffer: RemoteBuffer) -> torch.Tensor:
        context().run(buffer.read_into, result := torch.empty(buffer.shape))
        return result

    @endpoint
    def write(self, buffer: RemoteBuffer, values: torch.Tensor) -> None:
        context().run(buffer.write_from, values)

    @endpoint
    def drop(self, buffer: RemoteBuffer) -> None:
        buffer.drop()

    @endpoint
    def spin_until_overwritten(self, started: Port[None]) -> None:
        context().run(started.send, None)
        while not self.tensor.any():
            time.sleep(0.001)

    @endpoint
    def pid(self) -> int:
        return os.getpid()
