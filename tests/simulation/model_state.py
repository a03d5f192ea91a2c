"""What the model knows of the meshes, and what it therefore expects."""

import contextlib
import functools
from typing import NamedTuple

import attrs
import trio
from model_actors import Journal, OnLoop, OnThread

from monarch_trio import ActorError, MeshFailure, Restart

TELLS_OF_AN_END = MeshFailure, trio.ClosedResourceError, trio.BrokenResourceError


def pick(options, number):
    return options[number % len(options)]


def some_of(mesh, number):
    """A slice: the whole mesh for an even number."""
    if number % 2 == 0 or len(mesh) == 1:
        return mesh
    start = number // 2 % len(mesh)
    return mesh.flatten("all").slice(all=slice(start, None, 2) if number % 4 == 1 else start)


def ranks_in(whole, part):
    return [whole.region.ranks.index(rank) for rank in part.region.ranks]


async def accept(failure):
    return True


async def decline_slowly(failure):
    await trio.sleep(0.003)


ENDLESS, ALL_RANKS = Restart(1000), Restart(1000, all_ranks=True)
POLICIES = [ENDLESS, None, ALL_RANKS, accept, ENDLESS, Restart(1), decline_slowly]


@attrs.define(eq=False)
class Mesh:
    name: str
    policy: object
    base: "Mesh | None"
    handle: object = None
    leave: trio.Event = attrs.Factory(trio.Event)
    scope: trio.CancelScope = attrs.Factory(trio.CancelScope)
    ending: bool = False
    failed: bool = False
    fragile: bool = False
    """Its actors have been given work that may fail them."""
    doomed: bool = False
    """It has lost a proc, and nothing stands in the way of that failure."""

    @property
    def in_service(self):
        mine = self.handle is not None and not (self.ending or self.failed)
        return mine and (self.base is None or self.base.in_service)

    @property
    def is_immortal(self):
        """Whether no number of kills may fail it once it runs."""
        endless = self.policy in (ENDLESS, ALL_RANKS)
        if self.base is None:
            return endless
        return self.base.is_immortal and (endless or not self.fragile)


class Sent(NamedTuple):
    mesh: Mesh
    ranks: list[int]
    stamp: tuple[str, int]
    certain: bool


class State:
    def __init__(self, hosts, count):
        self.hosts, self.count = hosts, count
        self.journal = Journal()
        self.meshes, self.sent = [], []
        self.calm = True
        """Nothing has been called for that could end anything before its time."""
        self.hosts_at_risk = False

    @contextlib.contextmanager
    def allowing_loss(self, *meshes):
        """Errors that tell of an end are right only if something may have ended."""
        try:
            yield
        except (ActorError, *TELLS_OF_AN_END) as error:
            inner = error
            while isinstance(inner, ActorError):
                inner = inner.exception
            if not isinstance(inner, TELLS_OF_AN_END):
                raise
            if self.calm and not any(mesh.ending or mesh.base.ending for mesh in meshes):
                raise

    def reached(self, sent):
        return [sent.stamp in self.journal.started[sent.mesh.name, rank] for rank in sent.ranks]

    def check_journal(self):
        journal = self.journal
        assert not journal.overlaps
        for place, stamps in journal.started.items():
            latest = {}
            for sender, number in stamps:
                assert number > latest.get(sender, -1), f"{place} got {stamps}"
                latest[sender] = number
        assert all(life.cleanups <= 1 for life in journal.lives)
        if self.calm:
            assert all(life.cleanups == 1 for life in journal.lives if life.place[0] != "named")
            for sent in self.sent:
                reached = self.reached(sent)
                assert all(reached) or not (sent.certain or any(reached)), (sent.stamp, reached)

    def serving(self, *, actors):
        return [each for each in self.meshes if each.in_service and bool(each.base) == actors]

    async def _own(self, mesh, make_launch, task_status):
        with mesh.scope:
            try:
                launch = make_launch(mesh.name)
                async with launch.supervised(mesh.policy) if mesh.policy else launch as mesh.handle:
                    task_status.started()
                    await mesh.leave.wait()
            except (MeshFailure, trio.ClosedResourceError):
                spared = mesh.in_service and mesh.is_immortal and not self.hosts_at_risk
                assert not spared, "a mesh failed that should have been restarted"
                assert not self.calm, "a mesh failed for no reason"
                mesh.failed = True
            else:
                assert not mesh.doomed, "a death was never told"
        if mesh.handle is None:
            task_status.started()

    async def _start(self, policy, base, make_launch):
        mesh = Mesh(f"mesh {len(self.meshes)}", pick(POLICIES, policy), base)
        self.meshes.append(mesh)
        await self.nursery.start(self._own, mesh, make_launch)
        return mesh if mesh.in_service else None

    async def spawn_procs(self, policy, size, part):
        launch = functools.partial(some_of(self.hosts, part).spawn_procs, {"gpus": 1 + size % 2})
        return await self._start(policy, None, lambda name: launch(name=name))

    async def spawn(self, policy, kind, part):
        candidates = self.serving(actors=False)
        base = pick(candidates, part) if candidates else await self.spawn_procs(kind, part, 0)
        if base is None:
            return None
        procs, cls = some_of(base.handle, part // 3), OnThread if kind % 5 == 4 else OnLoop
        slowness = pick([0, 0, 0.002], kind)
        return await self._start(policy, base, lambda name: procs.spawn(name, cls, slowness))

    async def stop(self, which, patiently, _):
        if meshes := [each for each in self.meshes if each.in_service]:
            mesh = pick(meshes[::-1], which)
            mesh.ending = True
            if patiently % 2:
                await mesh.handle.stop()
            mesh.leave.set()
