"""A stateful model of meshes: it carries out commands, and knows what each may lead to.

A command is a verb and three numbers, which choose among whatever exists at that moment. So any
list of commands is valid, and shrinks well.
"""

import contextlib
import functools
import itertools
import math
from typing import NamedTuple

import trio
from model_state import Sent, State, accept, pick, ranks_in, some_of

from monarch_trio import ActorError, HostMesh, MeshFailure, Restart, Settings, open_port, send
from monarch_trio._nurseries import open_hidden_nursery
from monarch_trio.testing import (
    CrashHost,
    DropConnection,
    Hold,
    KillController,
    KillProc,
    Partition,
    Simulation,
    Slow,
    current_simulation,
)

WEIGHTS = {
    "call": 4,
    "cast": 3,
    "choose": 1,
    "stream": 1,
    "cancel": 2,
    "overlap": 2,
    "fail": 1,
    "ask": 2,
    "gossip": 1,
    "produce": 1,
    "adopt": 1,
    "report": 1,
    "defer": 1,
    "reenter": 1,
    "visit": 1,
    "wait": 1,
    "interrupt": 2,
    "doom": 1,
    "pile_up": 2,
    "spawn": 2,
    "spawn_procs": 1,
    "stop": 1,
    "abandon": 1,
    "crash": 1,
    "kill": 4,
    "glitch": 2,
    "outage": 1,
    "settle": 1,
}
VERBS = [verb for verb, weight in WEIGHTS.items() for _ in range(weight)]
LARGEST_CHOICE = 239

SMALL_WINDOW = Settings(window=2048)
HARMLESS_SECONDS = 4  # of silence in all; the lease is 8


class Command(NamedTuple):
    verb: str
    a: int
    b: int
    c: int


class Scenario(NamedTuple):
    hosts: int | None
    small_window: bool
    commands: list[Command]

    def simulation(self, seed):
        settings = SMALL_WINDOW if self.small_window else None
        return Simulation(self.hosts, seed=seed, settings=settings, time_limit=600)


async def follow(hosts, scenario):
    """The program."""
    model = Model(hosts, scenario.hosts)
    async with open_hidden_nursery() as model.nursery:
        for command in scenario.commands:
            await getattr(model, command.verb)(*command[1:])
        for mesh in model.meshes:
            mesh.ending = True
        for mesh in model.meshes:
            mesh.leave.set()
    model.check_journal()


def run(scenario, seed):
    simulation = scenario.simulation(seed)
    try:
        simulation.run(follow, scenario)
    except MeshFailure as failure:
        if not (Model.current.hosts_at_risk and "host mesh" in failure.headline):
            raise
        Model.current.check_journal()
    return simulation


class Model(State):
    current = None

    def __init__(self, hosts, count):
        super().__init__(hosts, count)
        self.silence = 0
        self.kills_planned = 0
        Model.current = self

    async def abandon(self, which, how, _):
        if meshes := [each for each in self.meshes if each.handle is not None]:
            self.calm = False
            mesh = pick(meshes[::-1], which)
            mesh.ending = True
            mesh.handle.kill() if how % 3 == 2 and mesh.base is None else mesh.handle.cancel()

    async def interrupt(self, which, delay, whole):
        """Cancel a block a little later, when it may be starting, restarting or stopping."""

        async def cancel_later():
            await trio.sleep(0.0002 * (delay % 120))
            if whole % 8 == 0:
                for mesh in self.meshes:
                    mesh.ending = True
                self.nursery.cancel_scope.cancel()
            elif self.meshes:
                mesh = self.meshes[-1 - which % 2 % len(self.meshes)]
                mesh.ending = True
                mesh.scope.cancel()

        self.calm = False
        self.nursery.start_soon(cancel_later)

    # Messages

    @staticmethod
    def to_actors(method):
        @functools.wraps(method)
        async def command(self, which, part, number):
            candidates = self.serving(actors=True)
            mesh = pick(candidates, which) if candidates else await self.spawn(which, part, number)
            if mesh is not None:
                with self.allowing_loss(mesh):
                    await method(self, mesh, some_of(mesh.handle, part), number)

        return command

    def _note(self, mesh, actors, shape, *, certain=True, sender="controller"):
        """The arguments for one message. It is `certain` to run, unless something is lost."""
        stamp = sender, next(self.journal.numbers)
        self.sent.append(Sent(mesh, ranks_in(mesh.handle, actors), stamp, certain))
        seconds = pick([0, 0, 0, 0.001, 0, 0.02, 0, 0, 0.5, 0, 0.001, 0, 4], shape)
        return *stamp, seconds, bytes(pick([0, 0, 0, 1500, 0, 0, 70_000], shape))

    async def _call(self, mesh, actors, arguments):
        answers = (await actors.note.call(*arguments)).values()
        ranks = ranks_in(mesh.handle, actors)
        assert answers == [(rank, at, arguments[1]) for at, rank in enumerate(ranks)]

    @to_actors
    async def call(self, mesh, actors, shape):
        await self._call(mesh, actors, self._note(mesh, actors, shape))

    @to_actors
    async def cast(self, mesh, actors, shape):
        for more in range(1 + shape % 3):
            await actors.note.cast(*self._note(mesh, actors, shape + more))

    @to_actors
    async def choose(self, mesh, actors, _):
        number = next(self.journal.numbers)
        rank, _, echo = await actors.note.choose("controller", number)
        assert echo == number
        assert rank in ranks_in(mesh.handle, actors)

    @to_actors
    async def stream(self, mesh, actors, shape):
        async with actors.note.stream(*self._note(mesh, actors, shape)) as replies:
            await actors.note.cast(*self._note(mesh, actors, 0))
            ranks = [rank async for rank, _, _ in replies]
        assert sorted(ranks) == sorted(ranks_in(mesh.handle, actors))

    @to_actors
    async def cancel(self, mesh, actors, shape):
        with trio.move_on_after(pick([0.0001, 0.0005, 0.001, 0.003, 0.05], shape)) as scope:
            await self._call(mesh, actors, self._note(mesh, actors, shape, certain=False))
        assert trio.current_time() < scope.deadline + 0.1

    @to_actors
    async def overlap(self, mesh, actors, shape):
        async def call():
            with self.allowing_loss(mesh):
                await self._call(mesh, actors, arguments)

        arguments = self._note(mesh, actors, shape, certain=False, sender=f"task {len(self.sent)}")
        self.nursery.start_soon(call)

    @to_actors
    async def fail(self, mesh, actors, rank):
        try:
            await actors.fail.call(rank % len(actors))
        except ActorError as error:
            assert (error.point.rank, type(error.exception)) == (rank % len(actors), ValueError)  # noqa: PT017
        else:
            raise AssertionError("the error was lost")

    @to_actors
    async def ask(self, mesh, actors, which):
        # Only older meshes are asked, so that no two actors can wait for each other.
        older = [
            each for each in self.meshes[: self.meshes.index(mesh)] if each.base and each.handle
        ]
        other = pick(older, which) if older else await self.spawn(which, which // 7, 0)
        if other is not None:
            caller, callee = (mesh, other) if older else (other, mesh)
            with self.allowing_loss(caller, callee):
                asking = (actors if older else other.handle).ask
                assert all(
                    map(all, (await asking.call(some_of(callee.handle, which // 2))).values())
                )

    @to_actors
    async def report(self, mesh, actors, _):
        assert (await actors.report.call()).values() == [[True]] * len(actors)

    @to_actors
    async def reenter(self, mesh, actors, _):
        await actors.reenter.choose(actors)

    @to_actors
    async def defer(self, mesh, actors, value):
        port, receiver = open_port(int)
        await send(actors.defer, (value,), {}, port)
        assert [await receiver.receive() for _ in range(len(actors))] == [value] * len(actors)

    @to_actors
    async def gossip(self, mesh, actors, hops):
        mesh.fragile = True
        await actors.gossip.cast(some_of(mesh.handle, 1 + 2 * hops), hops % 4)

    @to_actors
    async def produce(self, mesh, actors, count):
        port, receiver = open_port(int, senders=len(actors))
        received = {rank: [] for rank in range(len(actors))}

        async def receive():
            with self.allowing_loss(mesh):
                async for point, number in receiver.ranked():
                    received[point.rank].append(number)
                assert not self.calm or {*map(len, received.values())} == {count % 12}

        async with receiver, open_hidden_nursery() as nursery:
            nursery.start_soon(receive)
            await actors.produce.call(port, count % 12)
        assert all(numbers == list(range(len(numbers))) for numbers in received.values())

    @to_actors
    async def adopt(self, mesh, actors, where):
        mesh.fragile = True
        hosts = some_of(self.hosts, where) if where % 2 else None
        assert all(await actors.adopt.choose(hosts, where % 3 == 0))

    async def visit(self, own_controller, delay, _):
        """Open more hosts beside the rest of the scenario, use them, and leave them."""

        async def visit():
            simulation, settings = (
                current_simulation(),
                Settings(grace=1) if own_controller % 2 else None,
            )
            opening = (
                simulation.attach(settings) if self.count else HostMesh.local(2, settings=settings)
            )
            try:
                with trio.move_on_after(0.0005 * delay if delay % 2 else math.inf):
                    async with opening as hosts, hosts.spawn_procs(name="visitors"):
                        pass
            except* (MeshFailure, ConnectionError):
                if self.calm and not self.silence:
                    raise

        self.nursery.start_soon(visit)

    async def wait(self, length, *_):
        await trio.sleep(pick([0.0005, 0.003, 0.02, 0.3, 2], length))

    # Faults

    @to_actors
    async def crash(self, mesh, actors, rank):
        self.calm, mesh.fragile = False, True
        await actors.fail.cast(rank % len(actors))

    async def kill(self, index, steps, kind):
        self.calm = False
        self.kills_planned += 1
        fault = (
            KillController(at=steps) if kind == LARGEST_CHOICE else KillProc(index, at=steps % 60)
        )
        current_simulation().inject(fault)

    async def doom(self, which, index, _):
        """Kill a proc at once. With no policy in the way, its mesh must fail."""
        if candidates := self.serving(actors=False):
            mesh = pick(candidates, which)
            policies = [each.policy for each in self.meshes if mesh in (each, each.base)]
            mesh.doomed |= self.calm and not any(
                p is accept or type(p) is Restart for p in policies
            )
            self.calm = False
            self.kills_planned += 1
            current_simulation().inject(KillProc(index, mesh=mesh.name))
            if mesh.doomed:
                await trio.sleep(8)

    async def pile_up(self, which, first, second):
        """Two failures close together, the news of which comes all at once, or drop by drop."""
        await self.choose(which, 0, 0)
        for host in range(self.count or 0) if first % 3 else ():
            trickle = Slow(host, "controller", bandwidth=30_000, seconds=0.2)
            current_simulation().inject(
                pick([Hold(host, "controller", seconds=0.01), trickle], first % 3)
            )
        await (self.crash(which, 0, first) if first % 2 else self.kill(first // 2, first % 7, 0))
        await self.kill(second // 16, second % 16, 0)
        await self.wait(second % 3)
        if which % 2:
            await self.settle()

    def _pair(self, number):
        return pick(list(itertools.permutations(["controller", *range(self.count)], 2)), number)

    async def glitch(self, pair, steps, kind):
        """Trouble on the network that is too brief to cost anything."""
        if self.count:
            make, silence = pick(
                [
                    (DropConnection, 0.1),
                    (functools.partial(DropConnection, silently=True), 3.5),
                    (functools.partial(Hold, seconds=0.02), 0.1),
                    (functools.partial(Hold, seconds=1.5), 1.5),
                    (functools.partial(Partition, seconds=0.5), 3.5),
                    (functools.partial(Slow, latency=0.03, bandwidth=1e6, seconds=2), 0.1),
                ],
                kind,
            )
            self.silence += silence
            if self.silence > HARMLESS_SECONDS:
                self.calm, self.hosts_at_risk = False, True
            current_simulation().inject(make(*self._pair(pair), at=steps % 60))

    async def outage(self, where, steps, kind):
        if self.count:
            self.calm, self.hosts_at_risk = False, True
            when = {"at": steps % 60, "seconds": pick([0.01, 3, 7, 12, math.inf], kind)}
            faults = [
                CrashHost(where % self.count, **when),
                CrashHost(where % self.count, silently=True, **when),
                Partition(*self._pair(where), **when),
                Hold(*self._pair(where), **when),
            ]
            current_simulation().inject(pick(faults, kind))

    async def settle(self, *_):
        """Once the dust has settled, whatever is supervised by restarts answers again."""
        if self.hosts_at_risk:
            with contextlib.suppress(ConnectionError):
                await self.hosts.reattach()
            return
        for mesh in self.serving(actors=True):
            for attempts_left in reversed(range(self.kills_planned + len(self.sent) + 3)):
                try:
                    await self._cast_between_calls(mesh)
                    break
                except (MeshFailure, trio.ClosedResourceError):
                    if not (mesh.in_service and mesh.is_immortal):
                        break
                    if not attempts_left:
                        raise
                    await trio.sleep(1)

    async def _cast_between_calls(self, mesh):
        await self._call(mesh, mesh.handle, self._note(mesh, mesh.handle, 0))
        lives = len(self.journal.lives)
        await mesh.handle.note.cast(*self._note(mesh, mesh.handle, 0))
        cast = self.sent[-1]
        await self._call(mesh, mesh.handle, self._note(mesh, mesh.handle, 0))
        assert all(self.reached(cast)) or len(self.journal.lives) > lives
