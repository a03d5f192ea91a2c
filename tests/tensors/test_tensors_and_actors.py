"""Shards go to the actors of their procs, and results stay there."""

import os

import pytest
import torch
import trio
from tensor_stage import fail_where, lists, staged
from torch import Tensor, nn

from monarch_trio import Actor, ActorError, Port, current_rank, endpoint
from monarch_trio.tensors import fetch_shard, no_mesh, open_device_mesh, remote


class Threaded(Actor):
    def __init__(self):
        self.seen = []
        self.weight = torch.ones(2)

    @endpoint
    def note(self, values: list[Tensor]) -> None:
        self.seen += [value.tolist() for value in values]

    @endpoint
    def notes(self):
        return self.seen

    @endpoint
    def scale(self, x: Tensor, by: int = 1) -> dict[str, Tensor | str]:
        self.weight += 1
        return {"scaled": x.mul_(by), "weight": self.weight, "name": "scale"}

    @endpoint
    def apply(self, function, *args) -> Tensor | int | bool:
        return function(*args)


class Looped(Threaded):
    @endpoint(concurrent=True)
    async def meet(self, x: Tensor) -> Tensor:
        """Return the sum of two calls' arguments to both."""
        self.seen.append(x)
        while len(self.seen) < 2:  # noqa: ASYNC110
            await trio.sleep(0.001)
        return sum(self.seen)

    @endpoint(explicit_response_port=True)
    async def relay(self, port: Port[int]) -> None:
        await port.send(1)


both_kinds = pytest.mark.parametrize("cls", [Threaded, Looped])


@both_kinds
@staged
async def test_every_adverb_gives_each_actor_a_snapshot_of_its_shard(mesh, cls):
    async with mesh.procs.spawn("actors", cls) as actors:
        x = mesh.rank(["dp", "tp"])
        with no_mesh.activate():
            local = torch.tensor(-1)
        await actors.note.call([x, local])
        actors.note.broadcast([x.add_(10)])
        actors.note.broadcast([local])
        await actors.note.cast(values=[x.add_(10)])
        async with actors.note.stream([x.add_(10)]) as replies:
            assert [reply async for reply in replies] == [None] * 6
        notes = (await actors.notes.call()).values()
        assert notes == [[n, -1, n + 10, -1, n + 20, n + 30] for n in range(6)]
        assert (await actors.slice(dp=1, tp=0).scale.call_one(x, 2))["scaled"] == 66
        assert (await actors.slice(dp=1).scale.choose(x))["scaled"] in (33, 34, 35)
        assert await lists(x) == list(range(30, 36))


@both_kinds
@staged
async def test_rref_leaves_a_snapshot_of_the_result_on_the_ranks(mesh, cls):
    async with mesh.procs.spawn("actors", cls) as actors:
        x = mesh.rank("tp")
        result = await actors.scale.rref(x, by=3)
        await actors.scale.call(x)
        made = await actors.apply.rref(lambda: torch.tensor([current_rank().rank]))
        part = await actors.slice(dp=1).scale.rref(x)
    assert result["name"] == "scale"
    assert await lists(result["scaled"] + x) == [0, 4, 8] * 2
    assert await lists(result["weight"]) == [[2, 2]] * 6
    assert await lists(made.reduce("dp")) == [[3], [5], [7]] * 2
    assert part["scaled"].mesh == mesh.slice(dp=1)
    assert await lists(part["scaled"]) == [0, 1, 2]


@staged
async def test_a_concurrent_endpoint_stays_concurrent(mesh):
    x, results = mesh.rank("dp"), []

    async def meet(value):
        results.append(await actors.meet.rref(value))

    async with mesh.procs.spawn("actors", Looped) as actors, trio.open_nursery() as nursery:
        nursery.start_soon(meet, x)
        nursery.start_soon(meet, x + 10)
    assert [await lists(result) for result in results] == [[10] * 3 + [12] * 3] * 2


@staged
async def test_a_module_arrives_ready_to_train(mesh):
    def learns(model):
        model(torch.ones(1)).backward()
        return type(model.weight) is nn.Parameter and model.weight.grad.item() == 1

    async with mesh.procs.spawn("actors", Threaded) as actors:
        assert (await actors.apply.call(learns, nn.Linear(1, 1))).values() == [True] * 6


@both_kinds
@staged
async def test_waiting_for_a_shard_holds_up_that_actor_alone(mesh, cls, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")
    rank = mesh.slice(dp=0, tp=0)
    async with rank.procs.spawn("a", cls) as waiting, rank.procs.spawn("b", Looped) as other:
        with rank.activate():
            remote(gate.read_bytes).broadcast()
            x = torch.ones(1)
        with trio.move_on_after(0.05):
            pytest.fail(f"the rank is busy, yet {await waiting.scale.call_one(x)} came")
        waiting.note.broadcast([x + 1])
        assert await other.notes.call_one() == []
        await trio.Path(gate).write_bytes(b"")
        assert await waiting.notes.call_one() == [[2]]


@both_kinds
@staged
async def test_a_poisoned_shard_fails_the_call_and_is_told_once(mesh, cls):
    async with mesh.procs.spawn("actors", cls) as actors:
        for adverb in (actors.scale.call, actors.scale.rref):
            with pytest.raises(ActorError, match=r"(?s)scale\(\).*index_select.*issued at"):
                await adverb(fail_where(mesh.rank(["dp", "tp"]) == 4))
        assert await lists((await actors.scale.rref(torch.ones(())))["scaled"]) == [1] * 6


def things_on_desks():
    from monarch_trio.tensors._desk import _desks

    return sum(len(desk._slots) for desk in _desks.values())


@staged
async def test_what_cannot_work_is_refused_and_leaves_nothing(mesh):
    x = torch.ones(1)
    with mesh.slice(dp=0).activate():
        half = torch.ones(1)
    async with mesh.procs.spawn("actors", Looped) as actors:
        refusals = {
            "not all on the procs": lambda: actors.scale.call(half),
            "different meshes": lambda: actors.note.call([x, half]),
            "'by': expected int": lambda: actors.scale.rref(x, "2"),
            "result: expected Tensor": lambda: actors.apply.rref(str),
            "only in the values": lambda: actors.apply.rref(
                lambda: torch.ones(current_rank().rank)
            ),
            "ZeroDivisionError": lambda: actors.apply.rref(
                lambda: torch.tensor(1 / current_rank().rank)
            ),
            "gradients": lambda: actors.scale.rref(torch.ones(1, requires_grad=True)),
            "with a port": actors.relay.rref,
        }
        for complaint, refused in refusals.items():
            with pytest.raises((TypeError, ValueError, RuntimeError, ActorError), match=complaint):
                await refused()
        with no_mesh.activate(), pytest.raises(RuntimeError, match="needs a mesh"):
            await actors.notes.rref()
        assert (await actors.apply.call(things_on_desks)).values() == [0] * 6


def test_a_cast_is_delivered_after_its_mesh_has_closed(stage, tmp_path):
    os.mkfifo(gate := tmp_path / "gate")

    async def program(_):
        async with stage.hosts.spawn_procs() as proc, proc.spawn("late", Threaded) as actor:
            actor.apply.broadcast(lambda: len(gate.read_bytes()))
            async with open_device_mesh(proc, device_type="cpu") as mesh:
                with mesh.activate():
                    actor.note.broadcast([x := torch.ones(1)])
                assert await fetch_shard(x) == 1
            await trio.Path(gate).write_bytes(b"")
            assert await actor.notes.call_one() == [[1]]
            assert await actor.apply.call_one(things_on_desks) == 0
            with pytest.raises(trio.ClosedResourceError):
                await actor.note.call_one([x])

    stage.run(program)
