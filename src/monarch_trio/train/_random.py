"""The random generators that training code draws from without naming them."""

import random
from typing import Any

import numpy as np
import torch


def derive_seed(*numbers: int) -> int:
    """Mix numbers into one seed. Neighbouring inputs give unrelated streams."""
    return random.Random(repr(numbers)).getrandbits(63)


def seed_everything(*numbers: int) -> None:
    seed = derive_seed(*numbers)
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    torch.manual_seed(seed)


def random_state() -> dict[str, Any]:
    state = {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_random_state(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.set_rng_state(state["cuda"])
