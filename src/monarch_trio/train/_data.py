"""Batches whose position in the data is one number, whatever the number of ranks."""

from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from ._errors import whole_number
from ._random import derive_seed, seed_everything

_Request = tuple[int, list[int]]
"""Where a batch starts in the stream of samples, and the indices of its samples."""


@attrs.frozen
class _Stream:
    """Every epoch's order of the samples, end to end."""

    length: int
    seed: int
    shuffle: bool

    def _order(self, epoch: int) -> torch.Tensor:
        if not self.shuffle:
            return torch.arange(self.length, device="cpu")
        generator = torch.Generator().manual_seed(derive_seed(self.seed, epoch))
        return torch.randperm(self.length, generator=generator, device="cpu")

    def requests(self, start: int, size: int, stride: int) -> Iterator[_Request]:
        loaded, order = -1, torch.empty(0)
        while True:
            indices: list[int] = []
            while len(indices) < size:
                epoch, offset = divmod(start + len(indices), self.length)
                if epoch != loaded:
                    loaded, order = epoch, self._order(epoch)
                indices += order[offset : offset + size - len(indices)].tolist()
            yield start, indices
            start += stride


@attrs.frozen
class _Fetcher:
    """A data set whose items are whole batches."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    seed: int

    def __getitem__(self, request: _Request) -> Any:
        start, indices = request
        # A worker reads ahead, so its random state cannot be saved. It can be made not to matter.
        if get_worker_info() is not None:
            seed_everything(self.seed, start, len(indices))
        if fetch_many := getattr(self.dataset, "__getitems__", None):
            return self.collate(fetch_many(indices))
        return self.collate([self.dataset[index] for index in indices])


def _unchanged(batch: Any) -> Any:
    return batch


class Batches(Iterator[Any]):
    """This rank's share of a data set, as an endless iterator of batches that can be resumed.

    The samples of one epoch follow those of the last without a gap, so every batch is full and no
    sample is dropped or repeated within an epoch, also after resuming on another number of ranks.
    Random augmentation resumes exactly, in worker processes too.

    Args:
        dataset: Anything with ``len()`` and indexing, the same on every rank.
        batch_size: The number of samples in a batch, on each rank.
        seed: Decides the order of every epoch, and must be the same on every rank.
        group: The ranks that share the data out. The default is all of them.
        loader_options: For torch's ``DataLoader``, such as ``num_workers`` and ``pin_memory``.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        collate_fn: Callable[[list[Any]], Any] = default_collate,
        group: dist.ProcessGroup | None = None,
        **loader_options: Any,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise TypeError(
                f"Batches needs len() and indexing, which {type(dataset).__name__} lacks. "
                "Read a stream through an object that has state_dict() and load_state_dict()"
            )
        if not len(dataset):
            raise ValueError("the data set is empty")
        self._size = whole_number("batch_size", batch_size)
        self._stream = _Stream(len(dataset), whole_number("seed", seed, least=0), shuffle)
        self._fetcher = _Fetcher(dataset, collate_fn, self._stream.seed)
        self._options = loader_options
        alone = not dist.is_initialized()
        self._rank = 0 if alone else dist.get_rank(group)
        self._stride = self._size * (1 if alone else dist.get_world_size(group))
        self._position = 0
        self._batches: Iterator[Any] | None = None

    @property
    def epoch(self) -> int:
        """The number of whole epochs that the ranks have been given between them."""
        return self._position // self._stream.length

    def __next__(self) -> Any:
        if self._batches is None:
            self._batches = self._start()
        batch = next(self._batches)
        self._position += self._stride
        return batch

    def _start(self) -> Iterator[Any]:
        start = self._position + self._rank * self._size
        loader: DataLoader[Any] = DataLoader(
            self._fetcher,  # type: ignore[arg-type]
            batch_size=None,
            sampler=self._stream.requests(start, self._size, self._stride),
            collate_fn=_unchanged,
            # Without a generator of its own, starting a loader draws from the training's.
            generator=torch.Generator(),
            **self._options,
        )
        return iter(loader)

    def state_dict(self) -> dict[str, int]:
        return {"position": self._position}

    def load_state_dict(self, state: dict[str, int]) -> None:
        if self._position != state["position"]:  # or else the workers have read the right ones
            self._position, self._batches = state["position"], None
