"""G6, from process to process. The codec's own tests cover each form and dtype by itself."""

import collections
import dataclasses
import enum
import os
import typing

import attrs
import numpy as np
import pytest
from core_actors import Probe
from core_support import procs_on, spawned, stalled
from shared_hosts import on_hosts

from monarch_trio import Actor, ActorError, Port, endpoint, open_port, this_proc

SMALL, LARGE = 4, 1 << 18


async def test_g6_values_arrive_with_their_types(hosts):
    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass
    class Base:
        doubled: int

        def __post_init__(self):
            self.doubled *= 2

    @dataclasses.dataclass
    class Derived(Base):
        extra: str

    @attrs.frozen
    class Frozen:
        items: tuple[int, ...]

    class Pair(typing.NamedTuple):
        left: int
        right: float

    class Typed(Actor):
        @endpoint
        def echo(self, base: Base, number: float, rest: list) -> tuple[Base, float, list]:
            return base, number, rest

    rest = [Colour.RED, Frozen((1,)), Pair(1, 2), {1}, (), 2**80, "\ud800", bytearray(b"x"), 1j]
    rest += [collections.OrderedDict(a=None), [Base(n) for n in range(100)]]
    async with spawned(hosts, Typed) as typed:
        base, number, back = await typed.echo.call_one(Derived(1, "kept"), 3, rest)
    assert (base, type(number)) == (Derived(1, "kept"), int)
    assert [(type(each), each) for each in back] == [(type(each), each) for each in rest]


async def test_g6_a_mismatch_is_a_type_error_at_the_sender_and_never_a_conversion(hosts):
    class Strict(Actor):
        def __init__(self):
            self.calls = 0

        @endpoint
        async def take(
            self,
            text: str = "",
            count: int = 0,
            flag: bool = False,
            names: list[str] | None = None,
            peer: Probe | None = None,
            port: Port[int] | None = None,
        ) -> int:
            self.calls += 1
            return self.calls

        @endpoint
        async def lie(self) -> list[int]:
            return [1, "2"]

    async with procs_on(hosts) as procs, procs.spawn("strict", Strict) as strict:
        wrong = {"text": None, "count": 3.9, "flag": "false", "names": "abc"}
        for name, value in {**wrong, "peer": strict, "port": 1}.items():
            for adverb in (strict.take.call, strict.take.cast):
                with pytest.raises(TypeError, match=rf"Strict\.take\(\) argument '{name}'"):
                    await adverb(**{name: value})
        with pytest.raises(TypeError, match=r"'names\[1\]': expected str, got int 2"):
            strict.take.broadcast(names=["a", 2])
        with pytest.raises(ActorError, match=r"TypeError: .*\[1\].*expected int, got str '2'"):
            await strict.lie.call()
        async with procs.spawn("probe", Probe) as probe:
            assert await strict.take.call_one(peer=probe, port=open_port(int)[0]) == 1


@pytest.mark.parametrize("where", ["a proc", "this process"])
async def test_g6_a_message_is_a_private_snapshot_taken_at_the_send(hosts, where):
    def change_and_keep(actor, values):
        actor.notes = values
        for each in values:
            each[0] += 1

    async with (
        procs_on(hosts) as procs,
        (procs if where == "a proc" else this_proc()).spawn("probe", Probe) as probe,
    ):
        values = [[0], np.zeros(SMALL), np.zeros(LARGE), bytearray(LARGE)]
        async with stalled(probe):
            await probe.act.cast(change_and_keep, values)
            for each in values:
                each[0] += 10
        first = await probe.recall.call_one()
        await probe.act.call(lambda actor: change_and_keep(actor, actor.notes))
        assert [each[0] for each in values] == [10] * 4
        assert [each[0] for each in first] == [1] * 4
        assert [each[0] for each in await probe.recall.call_one()] == [2] * 4


async def test_g6_receiving_an_instance_leaves_its_class_alone(hosts):
    class Config:
        rate = 1

    async with spawned(hosts) as probe:
        await probe.note.call(Config())
        Config.rate = 2
        [back] = await probe.recall.call_one()
    assert (type(back), Config.rate) == (Config, 2)


@on_hosts
async def test_g6_a_large_array_is_one_copy_in_shared_memory_for_a_whole_mesh(one_host):
    def backing_file(array):
        with open("/proc/self/maps") as maps:
            for span, _, _, _, inode, *name in map(str.split, maps):
                start, end = (int(each, 16) for each in span.split("-"))
                if start <= array.ctypes.data < end:
                    return inode, "memfd:monarch_trio" in "".join(name)

    async with spawned(one_host, count=3) as mesh:
        [(_, is_shared)] = set((await mesh.run.call(backing_file, np.ones(LARGE))).values())
        assert is_shared
        assert not (await mesh.run.choose(backing_file, np.ones(SMALL)))[1]


@on_hosts
async def test_g6_an_array_keeps_its_values_in_a_child_that_the_receiver_forked(one_host):
    def fork_and_forget(actor, array):
        read, actor.go = os.pipe()
        if (pid := os.fork()) == 0:
            os.read(read, 1)
            os._exit(int(array.max()))
        actor.pid = pid

    def ask_the_child(actor):
        os.write(actor.go, b".")
        return os.waitstatus_to_exitcode(os.waitpid(actor.pid, 0)[1])

    async with spawned(one_host) as probe:
        await probe.act.call(fork_and_forget, np.full(LARGE, 7))
        for _ in range(10):
            await probe.echo.call(np.full(LARGE, 9))
        assert await probe.act.call_one(ask_the_child) == 7
