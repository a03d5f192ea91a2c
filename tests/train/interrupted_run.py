"""A controller for tests to interrupt. Its run never ends by itself."""

import sys
import time
from pathlib import Path

import trio
from toy_trainers import Config, Toy, open_toy

from monarch_trio import HostMesh, Settings
from monarch_trio.train import Checkpoints


class Stuck(Toy):
    def step(self, number):
        if number == 3:
            time.sleep(600)
        return super().step(number)


async def main(folder, trainer, deadline):
    checkpoints = Checkpoints(folder / "run", every=10**9, deadline=deadline)
    async with (
        HostMesh.local(settings=Settings(patience=600)) as hosts,  # silent if the start is slow
        open_toy(hosts, Config(folder), trainer=trainer, checkpoints=checkpoints) as run,
    ):
        async for _ in run.steps(10**9, every=10**9):
            pass


if __name__ == "__main__":
    try:
        trio.run(main, Path(sys.argv[1]), *((Stuck, 0.5) if sys.argv[2:] else (Toy, 25)))
    except KeyboardInterrupt:
        sys.exit(130)
