"""Fine-tune a language model from Hugging Face on a text file. Needs `pip install transformers`."""

import argparse
import sys

import torch
import trio
from text_arguments import positive_int, standard_library_text, text_parser
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from monarch_trio import HostMesh, endpoint
from monarch_trio.spmd import current_device
from monarch_trio.train import Batches, CheckpointError, Checkpoints, Trainer, open_training

LEARNING_RATE = 1e-4
HELD_OUT_PARTS, HELD_OUT_WINDOWS = 10, 8
REPORT_EVERY, CHECKPOINT_EVERY = 25, 100


class FineTuner(Trainer):
    def __init__(self, name: str, training: Tensor, held_out: Tensor, batch_size: int) -> None:
        logging.disable_progress_bar()
        logging.set_verbosity_error()
        model = AutoModelForCausalLM.from_pretrained(name).to(current_device())
        self.model = DistributedDataParallel(model.train())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), LEARNING_RATE, fused=True)
        self.batches = Batches(training, batch_size)
        self.held_out = held_out.to(current_device())

    def step(self, number: int) -> dict[str, Tensor]:
        batch = next(self.batches).to(current_device())
        loss = self.model(input_ids=batch, labels=batch).loss
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss}

    @endpoint
    def held_out_loss(self) -> float:
        model = self.model.module.eval()  # the run puts the mode back before the next step
        with torch.no_grad():
            return model(input_ids=self.held_out, labels=self.held_out).loss.item()

    @endpoint
    def export(self, folder: str) -> None:
        self.model.module.save_pretrained(folder)


def split(tokens: list[int], context: int) -> tuple[Tensor, Tensor]:
    """Cut the tokens into windows, and hold the last of them out."""
    if len(tokens) < 2 * context:
        sys.exit(f"the text has only {len(tokens)} tokens; training needs {2 * context}")
    windows = torch.tensor(tokens).unfold(0, context, context)
    count = min(HELD_OUT_WINDOWS, max(1, len(windows) // HELD_OUT_PARTS))
    return windows[:-count], windows[-count:]


async def main(arguments: argparse.Namespace) -> None:
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    tokens = tokenizer(arguments.text or standard_library_text(), verbose=False)["input_ids"]
    training, held_out = split(tokens, arguments.context)
    folder = arguments.checkpoints
    async with (
        HostMesh.local() as hosts,
        open_training(
            hosts,
            FineTuner,
            arguments.model,
            training,
            held_out,
            arguments.batch_size,
            per_host={"ranks": arguments.ranks},
            checkpoints=Checkpoints(folder, every=CHECKPOINT_EVERY, keep=2) if folder else None,
            # Imported once, and not again by every rank at every restart.
            proc_options={"preload": ["transformers.modeling_utils"]},
        ) as run,
    ):
        first = run.trainers.slice(ranks=0)
        print(f"held-out loss at step {run.step}: {await first.held_out_loss.call_one():.4f}")
        async for step in run.steps(arguments.steps, every=REPORT_EVERY):
            print(
                f"held-out loss at step {step.number}: {await first.held_out_loss.call_one():.4f}"
            )
        await first.export.call_one(arguments.output)
    tokenizer.save_pretrained(arguments.output)
    print(f"the model is in {arguments.output}")


if __name__ == "__main__":
    parser = text_parser(__doc__, steps=100, shortest=1)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--output", default="runs/fine-tuned", help="a folder for the result")
    parser.add_argument("--context", type=positive_int, default=64, help="tokens in a window")
    parser.add_argument("--batch-size", type=positive_int, default=2, help="windows on each rank")
    try:
        trio.run(main, parser.parse_args())
    except CheckpointError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
