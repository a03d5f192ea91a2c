"""Checkpoints: resuming, and everything that can be wrong with their folder."""

import json
import resource
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import trio
from shared_hosts import on_hosts
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from toy_trainers import BATCH, SAMPLES, Config, Toy, digest, follow, open_toy, outcome

from monarch_trio import endpoint
from monarch_trio.train import CheckpointError, Checkpoints, Trainer, open_training, recorded

FIXTURE = Path(__file__).with_name("checkpoints_format_1")


def names(folder):
    return sorted(path.name for path in (folder / "run").iterdir() if path.is_dir())


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def undisturbed(one_host):
    return one_host.run(lambda hosts: outcome(hosts, Config()))


@pytest.fixture(scope="module")
def nine_steps(one_host, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nine_steps")
    one_host.run(lambda hosts: outcome(hosts, Config(folder), until=9))
    return folder


@pytest.fixture
def folder(nine_steps, tmp_path):
    """A run of three ranks that has ended, with checkpoints of steps 8 and 9."""
    return shutil.copytree(nine_steps, tmp_path / "copy")


@on_hosts
async def test_a_rerun_resumes_exactly(one_host, folder, undisturbed):
    assert names(folder) == ["step-00000008", "step-00000009"]
    async with open_toy(one_host, Config(folder), seed=None) as run:
        assert run.resumed_from == run.step == 9
        assert await follow(run) == (undisturbed[0][3:], undisturbed[1])
    assert names(folder) == ["step-00000012", "step-00000014"]
    lines = (folder / "run/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(1, 15))


@on_hosts
async def test_a_rerun_without_a_step_saves_only_if_a_call_was_recorded(one_host, folder):
    before = contents(folder)
    assert (await outcome(one_host, Config(folder), until=9))[0] == []
    assert contents(folder) == before
    async with open_toy(one_host, Config(folder)) as run:
        await run.trainers.anneal.call(0.5)
    assert names(folder) == ["step-00000008", "step-00000009+1"]


@on_hosts
async def test_cancellation_saves_and_an_unfinished_body_gets_its_step_again(
    one_host, tmp_path, undisturbed
):
    with trio.CancelScope() as scope:
        async with open_toy(one_host, Config(tmp_path)) as run:
            await follow(run, 3)
            async for _ in run.steps(14, every=3):
                scope.cancel()
                await run.trainers.evaluate.call()
    assert names(tmp_path) == ["step-00000004", "step-00000006"]
    assert await outcome(one_host, Config(tmp_path)) == (undisturbed[0][1:], undisturbed[1])


@on_hosts
async def test_an_error_in_the_body_does_not_save_the_state_that_it_objects_to(one_host, tmp_path):
    with pytest.raises(FloatingPointError):  # noqa: PT012
        async with open_toy(one_host, Config(tmp_path), ranks=1) as run:
            await anext(run.steps(100, every=5))
            raise FloatingPointError
    assert names(tmp_path) == ["step-00000004"]


@pytest.mark.parametrize(("before", "after"), [((3, False), (2, True)), ((2, True), (4, True))])
@on_hosts
async def test_another_number_of_ranks_resumes(one_host, tmp_path, before, after):
    async def look(run):
        return [
            (await each.call()).values()[0] for each in (run.trainers.weights, run.trainers.moments)
        ]

    async with open_toy(one_host, Config(tmp_path, sharded=before[1]), ranks=before[0]) as run:
        await anext(run.steps(2, every=2))
        state = await look(run)
        early = [i for own in (await run.trainers.samples_seen.call()).values() for i in own]
    async with open_toy(one_host, Config(tmp_path, sharded=after[1]), ranks=after[0]) as run:
        assert await look(run) == state
        step = await anext(run.steps(4, every=2))
        late = [
            i for own in (await run.trainers.samples_seen.call()).values() for i in own[2 * BATCH :]
        ]
    assert (step.number, len(step.by_rank)) == (4, after[0])
    assert len(set(early + late)) == 2 * BATCH * (before[0] + after[0]) <= SAMPLES


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage", "words"),
    [
        ("__1_0.distcp", flip_a_bit, "__1_0.distcp does not match its checksum"),
        (".metadata", lambda path: path.write_bytes(b"x"), ".metadata has 1 bytes instead of"),
        ("rank-2.pickle", Path.unlink, "rank-2.pickle is missing"),
        ("manifest.json", lambda path: path.write_bytes(b""), "manifest.json cannot be read"),
    ],
)
@on_hosts
async def test_a_damaged_checkpoint_is_reported_passed_over_and_kept(
    one_host, folder, undisturbed, caplog, name, damage, words
):
    damaged = folder / "run/step-00000009"
    damage(damaged / name)
    files = {path.name: content for path, content in contents(damaged).items()}
    assert await outcome(one_host, Config(folder)) == (undisturbed[0][2:], undisturbed[1])
    [message] = caplog.messages
    assert words in message
    [kept] = folder.glob("run/damaged-step-00000009-*")
    assert {path.name: content for path, content in contents(kept).items()} == files


class RunningOutOfSpace(Toy):
    @endpoint
    def limit_files(self, size: int) -> None:
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@on_hosts
async def test_a_write_that_fails_is_an_error_and_harms_nothing(one_host, folder, caplog):
    before = contents(folder / "run/step-00000008") | contents(folder / "run/step-00000009")
    with pytest.raises(CheckpointError, match=r"step 12 was not saved.*File too large"):  # noqa: PT012
        async with open_toy(one_host, Config(folder), trainer=RunningOutOfSpace) as run:
            await run.trainers.slice(ranks=1).limit_files.call_one(3000)
            await follow(run, 30)
    assert names(folder) == ["step-00000008", "step-00000009"]
    assert before.items() <= contents(folder).items()
    assert caplog.messages == []


@on_hosts
async def test_two_runs_cannot_write_one_folder(one_host, tmp_path):
    async with open_toy(one_host, Config(tmp_path), ranks=1) as run:
        for metrics in (None, tmp_path / "elsewhere.jsonl"):
            with pytest.raises(CheckpointError, match="another run is using"):
                await outcome(one_host, Config(tmp_path), ranks=1, metrics=metrics)
        await follow(run, 3)
    assert names(tmp_path) == ["step-00000003"]


class WithSgd(Toy):
    def __init__(self, config):
        super().__init__(config)
        self.optimizer = torch.optim.SGD(self.model.parameters())
        self.schedule = torch.optim.lr_scheduler.ConstantLR(self.optimizer)


@pytest.mark.parametrize(
    ("trainer", "width", "words"),
    [
        (Toy, 8, r"model.0.weight is float32\[24, 6\] there and float32\[8, 6\] here.* more"),
        (WithSgd, 24, "optimizer is AdamW .* there and SGD .* here"),
    ],
)
@on_hosts
async def test_a_checkpoint_of_another_model_is_refused(one_host, folder, trainer, width, words):
    before = contents(folder)
    with pytest.raises(CheckpointError, match=f"another model: {words}"):
        await outcome(one_host, Config(folder, width=width), ranks=2, trainer=trainer)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("marker", "words"),
    [('{"version": 2}', "has format version 2"), ("{", "is damaged"), (None, "no format.json")],
)
@on_hosts
async def test_a_folder_of_another_format_is_left_alone(one_host, folder, marker, words):
    (folder / "run/format.json").unlink()
    if marker:
        (folder / "run/format.json").write_text(marker)
    before = contents(folder)
    with pytest.raises(CheckpointError, match=words):
        await outcome(one_host, Config(folder), ranks=1)
    assert contents(folder) == before


@on_hosts
async def test_a_file_in_place_of_the_folder_is_refused(one_host, tmp_path):
    (tmp_path / "run").write_text("mine")
    for metrics in (None, tmp_path / "elsewhere.jsonl"):
        with pytest.raises(CheckpointError, match="File exists"):
            await outcome(one_host, Config(tmp_path), ranks=1, metrics=metrics)


class Forgetful(Toy):
    def __init__(self, config):
        super().__init__(config)
        self.batches = iter(torch.utils.data.DataLoader(range(10)))


@on_hosts
async def test_an_iterator_that_would_start_again_is_refused(one_host, tmp_path):
    with pytest.raises(CheckpointError, match=r"self\.batches is an iterator whose position"):
        await outcome(one_host, Config(tmp_path), ranks=1, trainer=Forgetful)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_the_tools_of_torch_read_a_checkpoint(one_host, folder):
    async def weights(hosts):
        async with open_toy(hosts, Config(folder), ranks=1) as run:
            return await run.trainers.weights.call_one()

    dcp_to_torch_save(folder / "run/step-00000009", folder / "whole.pt")
    whole = torch.load(folder / "whole.pt")
    keys = ["0.weight", "0.bias", "1.weight", "1.bias", "4.weight", "4.bias", "5.weight"]
    assert digest(whole[f"model.{key}"] for key in keys) == one_host.run(weights)


class Exact(Trainer):
    """Whole numbers only, so that it gives the same on every machine. It wrote the fixture."""

    def __init__(self):
        self.model = torch.nn.Linear(1, 1, bias=False)  # not replicated: each rank has its own
        self.model.weight.detach().fill_(dist.get_rank())
        self.offset = torch.zeros(1, requires_grad=True)
        self.optimizer = torch.optim.SGD([self.model.weight, self.offset], lr=1, momentum=1)
        self.draws = []
        self.scale = 1

    def step(self, number):
        self.optimizer.zero_grad()
        (-self.scale * (self.model.weight + self.offset)).sum().backward()
        self.optimizer.step()
        self.draws.append(int(torch.randint(1000, ())))
        return {"weight": self.model.weight}

    @recorded
    def rescale(self, scale):
        self.scale = scale

    @endpoint
    def state(self):
        return self.model.weight.item(), self.offset.item(), self.draws


async def run_exact(hosts, folder, until):
    checkpoints = Checkpoints(folder, every=100)
    options = {"per_host": {"ranks": 2}, "seed": 1, "progress": False}
    async with open_training(hosts, Exact, checkpoints=checkpoints, **options) as run:
        async for step in run.steps(until):
            if step.number == 1:
                await run.trainers.rescale.call(10)
        return run.resumed_from, (await run.trainers.state.call()).values()


@on_hosts
async def test_a_checkpoint_of_format_1_still_resumes(one_host, tmp_path):
    resumed_from, states = await run_exact(one_host, shutil.copytree(FIXTURE, tmp_path / "old"), 3)
    assert resumed_from == 2
    assert [state[:2] for state in states] == [(33, 33), (34, 33)]
    assert (0, states) == await run_exact(one_host, tmp_path / "new", 3)
