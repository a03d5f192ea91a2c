"""An op that the ranks know only once they have imported this."""

import torch


@torch.library.custom_op("tensor_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)
