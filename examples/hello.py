"""Four counters, each in a process of its own."""

import trio

from monarch_trio import Actor, HostMesh, current_rank, endpoint


class Counter(Actor):
    def __init__(self, start: int) -> None:
        self.value = start + current_rank().rank

    @endpoint
    async def add(self, amount: int) -> int:
        self.value += amount
        return self.value


async def main() -> None:
    async with (
        HostMesh.local() as hosts,
        hosts.spawn_procs({"gpus": 4}) as procs,
        procs.spawn("counters", Counter, 10) as counters,
    ):
        totals = await counters.add.call(1)  # ValueMesh[int]
        print(totals.values())  # [11, 12, 13, 14]
        print(await counters.slice(gpus=0).add.call_one(5))  # 16


trio.run(main)  # no __main__ guard is needed: procs never re-run the script
