"""Never run: mypy reads this. Each `ignore` is a mistake that it must find, or it objects."""

from collections.abc import AsyncIterator
from typing import Any, assert_type

import trio

from monarch_trio import (
    Accumulator,
    Actor,
    Extent,
    HostMesh,
    Point,
    Port,
    PortReceiver,
    ProcMesh,
    Restart,
    ValueMesh,
    context,
    current_rank,
    endpoint,
    open_port,
    send,
    this_host,
    this_proc,
)


class Counter(Actor):
    def __init__(self, start: int, *, step: int = 1) -> None:
        self.value = start

    @endpoint
    async def add(self, amount: int) -> int:
        return amount

    @endpoint
    def name(self, *, upper: bool = False) -> str:
        return "counter"

    @endpoint(concurrent=True)
    async def history(self) -> list[float]:
        return []

    @endpoint(explicit_response_port=True)
    async def later(self, port: Port[bytes], size: int) -> None:
        await port.send(bytes(size))


class Auditor(Actor):
    @endpoint
    def audit(self, counters: Counter) -> int:
        return assert_type(context().run(counters.add.call_one, 0), int)


async def adverbs(counters: Counter) -> None:
    assert_type(await counters.add.call(1), ValueMesh[int])
    assert_type(await counters.add.call_one(amount=1), int)
    assert_type(await counters.name.choose(upper=True), str)
    assert_type(await counters.history.call(), ValueMesh[list[float]])
    assert_type(await counters.later.call_one(3), bytes)
    await counters.add.cast(1)
    counters.add.broadcast(1)
    async with counters.name.stream() as replies:
        assert_type(replies, AsyncIterator[str])
    total = Accumulator(counters.add, 0.0, lambda total, each: total + each)
    assert_type(await total.accumulate(1), float)

    await counters.add.call("x")  # type: ignore[arg-type]
    await counters.add.cast()  # type: ignore[call-arg]
    counters.name.broadcast(upper="yes")  # type: ignore[arg-type]
    await counters.later.call_one("3")  # type: ignore[arg-type]
    await total.accumulate("x")  # type: ignore[arg-type]
    await counters.subtract.call(1)  # type: ignore[attr-defined]
    await counters.add(1)  # type: ignore[operator]


async def slices(counters: Counter) -> None:
    view = counters.slice(gpus=0).flatten("n").split(n=("a", "b"), a=1).rename(a="c")
    assert_type(view, Counter)
    assert_type(view.extent, Extent)
    values = await view.add.call(1)
    assert_type(values.slice(b=0).item(), int)
    assert_type(values.values(), list[int])
    assert_type(next(iter(values)), tuple[Point, int])
    await view.add.call("x")  # type: ignore[arg-type]


async def spawning(nursery: trio.Nursery) -> None:
    async with HostMesh.local() as hosts, hosts.spawn_procs({"gpus": 2}) as procs:
        assert_type((hosts.slice(), this_host()), tuple[HostMesh, HostMesh])
        assert_type((procs.slice(gpus=0), this_proc()), tuple[ProcMesh, ProcMesh])
        async with procs.spawn("counters", Counter, 1, step=2) as counters:
            assert_type(counters, Counter)
            await counters.stop()
        launch = procs.spawn("auditors", Auditor).supervised(Restart(1, 1))
        auditors = assert_type(await launch.start(nursery), Auditor)
        await auditors.audit.call(counters)

        await auditors.audit.call(auditors)  # type: ignore[arg-type]
        procs.spawn("counters", Counter, "1")  # type: ignore[arg-type]
        procs.spawn("counters", Counter)  # type: ignore[call-arg]
        procs.spawn("strangers", object)  # type: ignore[type-var]


async def ports(counters: Counter) -> None:
    port, receiver = assert_type(open_port(int), tuple[Port[int], PortReceiver[int]])
    assert_type(open_port(), tuple[Port[Any], PortReceiver[Any]])
    assert_type(await receiver.receive(), int)
    assert_type(await anext(receiver.ranked()), tuple[Point, int])
    assert_type(current_rank()["gpus"], int)
    await send(counters.add, (1,), {}, port)

    await port.send("1")  # type: ignore[arg-type]
    await send(counters.name, (), {}, port)  # type: ignore[misc]
