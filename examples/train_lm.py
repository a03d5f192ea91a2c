"""Train a small character-level transformer, data-parallel, through the loss of a rank."""

import argparse
import math
import os
import signal
import sys
import tempfile

import torch
import trio
from text_arguments import standard_library_text, text_parser
from torch import Tensor, nn
from torch.nn import functional

from monarch_trio import HostMesh, endpoint
from monarch_trio.spmd import current_device
from monarch_trio.train import Batches, CheckpointError, Checkpoints, Run, Trainer, open_training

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
REPORTS = 4
CHECKPOINT_EVERY = 20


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
        mask = nn.Transformer.generate_square_subsequent_mask(length, tokens.device)
        hidden = self.characters(tokens) + self.positions.weight[:length]
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)


def next_character_loss(model: nn.Module, windows: Tensor) -> Tensor:
    windows = windows.to(current_device())
    logits = model(windows[:, :-1])
    return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


class LanguageModelTrainer(Trainer):
    """One replica. What it keeps in attributes is saved, and restored after a failure."""

    def __init__(self, tokens: Tensor, alphabet_size: int, steps: int) -> None:
        model = Transformer(alphabet_size).to(current_device())
        self.model = nn.parallel.DistributedDataParallel(model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), LEARNING_RATE)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: (1 + math.cos(math.pi * step / steps)) / 2
        )
        cut = len(tokens) - len(tokens) // HELD_OUT_PARTS
        self.batches = Batches(tokens[:cut].unfold(0, CONTEXT + 1, 1), BATCH_PER_RANK)
        self.held_out = tokens[cut:].unfold(0, CONTEXT + 1, 1)

    def step(self, number: int) -> dict[str, Tensor]:
        loss = next_character_loss(self.model, next(self.batches))
        self.optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.schedule.step()
        return {"loss": loss}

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
                window = torch.tensor([tokens[-CONTEXT:]], device=current_device())
                logits = self.model.module(window)[0, -1]
                tokens.append(int(torch.multinomial((logits / TEMPERATURE).softmax(0), 1)))
        return tokens

    @endpoint
    def pid(self) -> int:
        return os.getpid()


async def report_loss(run: Run[LanguageModelTrainer]) -> None:
    losses = (await run.trainers.held_out_loss.call()).values()
    run.log(held_out_loss=losses[0])
    print(f"held-out loss at step {run.step}, by rank:", *(f"{loss:.4f}" for loss in losses))


async def main(text: str, folder: str, arguments: argparse.Namespace) -> None:
    alphabet = sorted(set(text))
    token_of = {character: token for token, character in enumerate(alphabet)}
    tokens = torch.tensor([token_of[character] for character in text])
    print(f"{len(text):,} characters of {len(alphabet)} kinds; ranks: {arguments.ranks}")
    async with (
        HostMesh.local() as hosts,
        open_training(
            hosts,
            LanguageModelTrainer,
            tokens,
            len(alphabet),
            arguments.steps,
            per_host={"ranks": arguments.ranks},
            checkpoints=Checkpoints(folder, every=CHECKPOINT_EVERY),
            seed=0,
        ) as run,
    ):
        await report_loss(run)
        async for step in run.steps(arguments.steps, every=math.ceil(arguments.steps / REPORTS)):
            await report_loss(run)
            if arguments.kill_a_rank and not run.restarts and step.number >= arguments.steps / 2:
                print("killing the last rank")
                os.kill(await run.trainers.slice(ranks=-1).pid.call_one(), signal.SIGKILL)
        prompt = tokens[:PROMPT_LENGTH].tolist()
        sample = await run.trainers.slice(ranks=0).sample.call_one(prompt, SAMPLE_LENGTH)
    print("sample:", "".join(alphabet[token] for token in sample), sep="\n")


if __name__ == "__main__":
    parser = text_parser(__doc__, steps=500, shortest=SHORTEST_TEXT)
    parser.add_argument("--kill-a-rank", action="store_true", help="half-way, to see a recovery")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(errors="replace")  # the sample may hold what the locale cannot show
    try:
        with tempfile.TemporaryDirectory() as scratch:
            text = arguments.text or standard_library_text()
            trio.run(main, text, arguments.checkpoints or scratch, arguments)
    except CheckpointError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
