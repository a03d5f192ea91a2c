"""A controller on a test host. Where it prints a line, it waits for the test to do that harm."""

import sys
from pathlib import Path

import trio
from toy_trainers import Config, Kill, follow, open_toy, outcome

from monarch_trio import HostMesh, Settings


async def ask_for(harm):
    print(harm, flush=True)
    await trio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True)


async def main(folder, urls):
    async with HostMesh.attach(urls, key=folder / "key", settings=Settings(liveness=3)) as hosts:
        expected = await outcome(hosts, Config(), ranks=2)
        async with open_toy(hosts, Config(folder, (Kill(3, "backward", 5),)), ranks=2) as run:
            early, _ = await follow(run, 6)
            assert run.restarts == 1
            await ask_for("reboot the second host")
            late, weights = await follow(run)
            assert run.restarts == 2
        assert (early + late, weights) == expected

        async with open_toy(hosts, Config(folder), ranks=2, host_patience=1) as run:
            ranks = [len((await anext(run.steps(15))).by_rank)]
            await ask_for("cut the first host off")
            ranks += [len(step.by_rank) async for step in run.steps(17)]
            assert ranks == [4, 2, 2]
            assert run.trainers.sizes == {"hosts": 1, "ranks": 2}


if __name__ == "__main__":
    trio.run(main, Path(sys.argv[1]), sys.argv[2:])
