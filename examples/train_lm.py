"""Train a small character-level transformer, data-parallel on a mesh of actors."""

import argparse
import os
import statistics
import sys
import sysconfig
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import trio
from torch import Tensor, nn
from torch.nn import functional
from tqdm import tqdm

from monarch_trio import Actor, HostMesh, current_rank, endpoint

CONTEXT = 48
WIDTH, HEADS, LAYERS = 96, 4, 2
BATCH_PER_RANK = 16
LEARNING_RATE = 6e-3
TEMPERATURE = 0.7
PROMPT_LENGTH, SAMPLE_LENGTH = 16, 400

# The last tenth of the text is held out, and must hold one window and the character after it.
HELD_OUT_PARTS = 10
HELD_OUT_WINDOWS = 256
SHORTEST_TEXT = HELD_OUT_PARTS * (CONTEXT + 1)
DEFAULT_MODULES = ("argparse", "configparser", "inspect", "mailbox", "tarfile", "pickle", "pdb")


class Transformer(nn.Module):
    def __init__(self, alphabet_size: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(alphabet_size, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                WIDTH, HEADS, 4 * WIDTH, dropout=0.0, batch_first=True, norm_first=True
            )
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, alphabet_size))

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        hidden = self.characters(tokens) + self.positions.weight[:length]
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)


def next_character_loss(model: nn.Module, windows: Tensor) -> Tensor:
    logits = model(windows[:, :-1])
    return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


class Trainer(Actor):
    """One replica. Its endpoints are all `def`, so it has a thread of its own to block."""

    def __init__(self, tokens: Tensor, alphabet_size: int, steps: int, rendezvous: Path) -> None:
        point = current_rank()
        # Gloo would otherwise listen on whatever address the machine's name resolves to.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        store = dist.FileStore(str(rendezvous), point.extent.nelements)
        dist.init_process_group(
            "gloo", store=store, rank=point.rank, world_size=point.extent.nelements
        )
        # Each rank draws its own batches. DDP gives them all the weights of rank 0.
        torch.manual_seed(point.rank)
        self.model = nn.parallel.DistributedDataParallel(Transformer(alphabet_size))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), LEARNING_RATE)
        self.schedule = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, steps)
        cut = len(tokens) - len(tokens) // HELD_OUT_PARTS
        self.training = tokens[:cut].unfold(0, CONTEXT + 1, 1)
        self.held_out = tokens[cut:].unfold(0, CONTEXT + 1, 1)

    @endpoint
    def step(self) -> float:
        batch = self.training[torch.randint(len(self.training), (BATCH_PER_RANK,))]
        loss = next_character_loss(self.model, batch)
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.schedule.step()
        return loss.item()

    @endpoint
    def held_out_loss(self) -> float:
        windows = self.held_out[:: max(1, len(self.held_out) // HELD_OUT_WINDOWS)]
        with torch.no_grad():
            return next_character_loss(self.model.module, windows).item()

    @endpoint
    def sample(self, prompt: list[int], length: int) -> list[int]:
        tokens = list(prompt)
        with torch.no_grad():
            for _ in range(length):
                logits = self.model.module(torch.tensor([tokens[-CONTEXT:]]))[0, -1]
                tokens.append(int(torch.multinomial((logits / TEMPERATURE).softmax(0), 1)))
        return tokens

    def __cleanup__(self, exc: BaseException | None) -> None:
        # Torch can deadlock if a DDP model outlives its process group.
        del self.model
        dist.destroy_process_group()


async def report_loss(trainers: Trainer, when: str) -> None:
    losses = await trainers.held_out_loss.call()
    print(f"held-out loss {when}, by rank:", *(f"{loss:.4f}" for loss in losses.values()))


async def train(trainers: Trainer, steps: int) -> None:
    with tqdm(range(steps), desc="training", unit="step") as progress:
        for _ in progress:
            losses = await trainers.step.call()
            progress.set_postfix(loss=f"{statistics.fmean(losses.values()):.3f}", refresh=False)


async def main(text: str, ranks: int, steps: int, rendezvous: Path) -> None:
    alphabet = sorted(set(text))
    token_of = {character: token for token, character in enumerate(alphabet)}
    tokens = torch.tensor([token_of[character] for character in text])
    print(f"{len(text):,} characters of {len(alphabet)} kinds; ranks: {ranks}")
    async with (
        HostMesh.local() as hosts,
        hosts.spawn_procs({"ranks": ranks}) as procs,
        procs.spawn("trainers", Trainer, tokens, len(alphabet), steps, rendezvous) as trainers,
    ):
        await report_loss(trainers, "before")
        await train(trainers, steps)
        await report_loss(trainers, "after")
        prompt = tokens[:PROMPT_LENGTH].tolist()
        sample = await trainers.slice(ranks=0).sample.call_one(prompt, SAMPLE_LENGTH)
    print("sample:", "".join(alphabet[token] for token in sample), sep="\n")


def standard_library_text() -> str:
    library = Path(sysconfig.get_path("stdlib"))
    return "".join((library / f"{name}.py").read_text("utf-8") for name in DEFAULT_MODULES)


def text_file(path: str) -> str:
    try:
        text = Path(path).read_text("utf-8")
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise argparse.ArgumentTypeError(f"{path} is not UTF-8 text: {error}") from None
    if len(text) < SHORTEST_TEXT:
        problem = f"has only {len(text)} characters" if text else "is empty"
        raise argparse.ArgumentTypeError(f"{path} {problem}; training needs {SHORTEST_TEXT}")
    return text


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text!r}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text", nargs="?", type=text_file, help="a UTF-8 file (default: Python's own sources)"
    )
    parser.add_argument("--ranks", type=positive_int, default=2, help="replicas (default: 2)")
    parser.add_argument("--steps", type=positive_int, default=800, help="updates (default: 800)")
    return parser.parse_args()


if __name__ == "__main__":
    arguments = parse_arguments()
    text = arguments.text or standard_library_text()
    try:
        with tempfile.TemporaryDirectory() as directory:
            trio.run(main, text, arguments.ranks, arguments.steps, Path(directory, "rendezvous"))
    except KeyboardInterrupt:
        sys.exit(130)
