"""Learn to balance a pole. Generators stream episodes to a learner, and pull its latest weights."""

import math
from dataclasses import dataclass

import torch
import trio
from torch import Tensor, nn
from torch.distributions import Bernoulli
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from monarch_trio import Actor, HostMesh, Port, RemoteBuffer, current_rank, endpoint, open_port

GENERATORS, ROUNDS, REPORT_EVERY = 2, 30, 10
EPISODES, LONGEST = 32, 200
LEARNING_RATE, DISCOUNT, CLIP, PASSES = 0.005, 0.98, 0.2, 4

GRAVITY, PUSH, CART, POLE, HALF_LENGTH, TICK = 9.8, 10.0, 1.0, 0.1, 0.5, 0.02
EDGE, FALLEN = 2.4, math.radians(12)


def move(states: Tensor, rightwards: Tensor) -> Tensor:
    """Advance carts, each a row of position, angle and their speeds, by one tick."""
    _, angle, speed, spin = states.unbind(1)
    sin, cos, mass = angle.sin(), angle.cos(), CART + POLE
    thrust = (PUSH * (2 * rightwards - 1) + POLE * HALF_LENGTH * spin**2 * sin) / mass
    turning = (GRAVITY * sin - cos * thrust) / (HALF_LENGTH * (4 / 3 - POLE * cos**2 / mass))
    speeding = thrust - POLE * HALF_LENGTH * turning * cos / mass
    return states + TICK * torch.stack([speed, spin, speeding, turning], 1)


def new_policy() -> nn.Module:
    """From a state to the logit of pushing rightwards."""
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1), nn.Flatten(0))


@dataclass
class Rollout:
    """Some episodes, with a row for each tick of each."""

    version: int
    states: Tensor
    actions: Tensor
    log_chances: Tensor
    returns: Tensor


@torch.no_grad()
def play(policy: nn.Module, version: int) -> Rollout:
    states, up = (torch.rand(EPISODES, 4) - 0.5) / 10, torch.ones(EPISODES, dtype=torch.bool)
    ticks = []
    while up.any() and len(ticks) < LONGEST:
        actions = policy(states).sigmoid().bernoulli()
        ticks.append((states, actions, up))
        states = torch.where(up[:, None], move(states, actions), states)
        up = up & (states[:, 0].abs() < EDGE) & (states[:, 1].abs() < FALLEN)
    states, actions, played = map(torch.stack, zip(*ticks, strict=True))
    # Each tick earns 1, and a pole that is still up at the end is taken to stay up.
    remaining = (played.sum(0) - torch.arange(len(ticks))[:, None]).where(~up, math.inf)
    returns = (1 - DISCOUNT**remaining) / (1 - DISCOUNT)
    states, actions = states[played], actions[played]
    log_chances = Bernoulli(logits=policy(states)).log_prob(actions)
    return Rollout(version, states, actions, log_chances, returns[played])


class Learner(Actor):
    def __init__(self) -> None:
        torch.manual_seed(0)
        self.policy = new_policy()
        self.optimizer = torch.optim.Adam(self.policy.parameters(), LEARNING_RATE)
        self.port, self.rollouts = open_port(Rollout, senders=GENERATORS)
        self.version = 0
        self.updated = trio.Event()
        self.lent: dict[int, RemoteBuffer] = {}

    @endpoint
    async def inbox(self) -> Port[Rollout]:
        return self.port

    @endpoint(concurrent=True)
    async def lend_weights(self, generator: int, at_least: int) -> tuple[int, RemoteBuffer]:
        """Lend a copy that no update touches, so that it is never read half-updated."""
        while self.version < at_least:
            await self.updated.wait()
        if earlier := self.lent.get(generator):
            earlier.drop()
        self.lent[generator] = RemoteBuffer(parameters_to_vector(self.policy.parameters()).detach())
        return self.version, self.lent[generator]

    @endpoint(concurrent=True)
    async def learn(self) -> None:
        async for rollout in self.rollouts:
            if self.version % REPORT_EVERY == 0 or self.version == GENERATORS * ROUNDS - 1:
                ticks = len(rollout.states) / EPISODES
                print(f"weights {rollout.version} keep the pole up for {ticks:.0f} ticks")
            self.update(rollout)
            self.version += 1
            self.updated.set()
            self.updated = trio.Event()

    def update(self, rollout: Rollout) -> None:
        """The rollout came from older weights, so its actions are weighed by a clipped ratio."""
        advantages = (rollout.returns - rollout.returns.mean()) / (rollout.returns.std() + 1)
        for _ in range(PASSES):
            log_chances = Bernoulli(logits=self.policy(rollout.states)).log_prob(rollout.actions)
            ratios = (log_chances - rollout.log_chances).exp()
            gains = torch.minimum(
                ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages
            )
            self.optimizer.zero_grad()
            (-gains.mean()).backward()
            self.optimizer.step()


class Generator(Actor):
    @endpoint
    async def generate(self, learner: Learner, rollouts: Port[Rollout]) -> None:
        rank, policy = current_rank().rank, new_policy()
        torch.manual_seed(rank)
        weights = parameters_to_vector(policy.parameters()).detach()
        async with rollouts:
            for played in range(ROUNDS):
                # At most a round ahead of the learner, or the rollouts would be stale.
                at_least = (played - 1) * GENERATORS
                version, buffer = await learner.lend_weights.call_one(rank, at_least)
                await buffer.read_into(weights)
                vector_to_parameters(weights, policy.parameters())
                await rollouts.send(play(policy, version))


async def main() -> None:
    async with (
        HostMesh.local() as hosts,
        hosts.spawn_procs({"procs": 1 + GENERATORS}) as procs,
        procs.slice(procs=0).spawn("learner", Learner) as learner,
        procs.slice(procs=slice(1, None)).spawn("generators", Generator) as generators,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(learner.learn.call_one)
        await generators.generate.call(learner, await learner.inbox.call_one())


trio.run(main)
