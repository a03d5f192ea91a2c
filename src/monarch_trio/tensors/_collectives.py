"""The collectives of one rank. Each is made ready first, and then cannot fail by itself."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from ._faults import Fault
from ._layout import CPU

Reduction: TypeAlias = Literal["sum", "avg", "product", "min", "max", "stack"]

Members: TypeAlias = tuple[int, ...]
"""The ranks of a group, in the order of their coordinates."""

Transfer: TypeAlias = Callable[[], Tensor]

_HALT = 1 << 32  # a vote that outranks every rank's number

_OPERATIONS = {
    "sum": dist.ReduceOp.SUM,
    "avg": dist.ReduceOp.SUM,
    "product": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
}


class BrokenCollective(RuntimeError):
    """The ranks of a group are out of step, so none can go on."""


class Halted(Exception):
    """A member of the group has been told to skip what is queued."""


@contextlib.contextmanager
def beyond_repair() -> Iterator[None]:
    try:
        yield
    except Halted:
        raise
    except Exception as error:
        raise BrokenCollective(f"a collective failed half way: {error}") from error


def _bytes(tensor: Tensor) -> Tensor:
    """A contiguous tensor as its bytes, which every backend can move whatever the dtype."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def plain(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg().contiguous()


class Group:
    """Some ranks, as one of them sees them."""

    def __init__(
        self, members: Members, group: dist.ProcessGroup, halted: set[dist.ProcessGroup]
    ) -> None:
        self._members = members
        self._group = group
        self._halted = halted
        # Torch numbers a group's members by rank, whereas a slice may run backwards.
        ascending = sorted(members)
        self._to_torch = [members.index(rank) for rank in ascending]
        self._from_torch = [ascending.index(rank) for rank in members]

    def first_fault(self, own: Fault | None, is_halted: bool) -> Fault | None:
        """Agree on whether every member is ready. All get the same answer, or all raise."""
        if self._group in self._halted:
            raise Halted
        vote = torch.tensor([_HALT if is_halted else -1 if own is None else dist.get_rank()])
        dist.all_reduce(vote, dist.ReduceOp.MAX, self._group)
        if (rank := int(vote)) < 0:
            return None
        if rank == _HALT:
            self._halted.add(self._group)
            raise Halted
        box = [own]
        dist.broadcast_object_list(box, rank, self._group, CPU)
        return box[0]

    def broadcast(self, tensor: Tensor, source: int) -> Transfer:
        """Fill a contiguous tensor from that of the rank `source`."""

        def transfer() -> Tensor:
            dist.broadcast(_bytes(tensor), source, self._group)
            return tensor

        return transfer

    def reduce(self, tensor: Tensor, reduction: Reduction, scatter: bool) -> Transfer:
        """The transfer's result is a new tensor."""
        if scatter:
            source = _reordered(plain(tensor), self._to_torch)
            if reduction == "stack":
                return self._stack(dist.all_to_all_single, source, source.shape)
            return self._reduce_scatter(source, reduction)
        if reduction == "stack":
            shape = (len(self._members), *tensor.shape)
            return self._stack(self._all_gather, plain(tensor), shape)
        copy = tensor.clone(memory_format=torch.contiguous_format)
        return functools.partial(self._all_reduce, copy, reduction)

    def reduce_in_place(self, tensor: Tensor, reduction: Reduction) -> Transfer:
        buffer = plain(tensor)
        return lambda: tensor.copy_(self._all_reduce(buffer, reduction))

    def _all_reduce(self, tensor: Tensor, reduction: Reduction) -> Tensor:
        dist.all_reduce(_numbers(tensor), _OPERATIONS[reduction], self._group)
        return self._finish(tensor, reduction)

    def _reduce_scatter(self, source: Tensor, reduction: Reduction) -> Transfer:
        result = source.new_empty(source.shape[1:])
        parts = [_numbers(part) for part in source]

        def transfer() -> Tensor:
            dist.reduce_scatter(_numbers(result), parts, _OPERATIONS[reduction], self._group)
            return self._finish(result, reduction)

        return transfer

    def _all_gather(self, result: Tensor, source: Tensor, group: dist.ProcessGroup) -> None:
        dist.all_gather(list(result.view(len(self._members), len(source))), source, group)

    def _stack(self, move: Callable[..., object], source: Tensor, shape: Sequence[int]) -> Transfer:
        result = source.new_empty(shape)

        def transfer() -> Tensor:
            move(_bytes(result), _bytes(source), group=self._group)
            return _reordered(result, self._from_torch)

        return transfer

    def _finish(self, total: Tensor, reduction: Reduction) -> Tensor:
        return total.div_(len(self._members)) if reduction == "avg" else total


def _numbers(tensor: Tensor) -> Tensor:
    """A flat view of a contiguous tensor, in a dtype that the backends can reduce."""
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(torch.uint8 if flat.dtype is torch.bool else flat.dtype.to_real())


def _reordered(rows: Tensor, order: list[int]) -> Tensor:
    return rows if order == sorted(order) else torch.stack([rows[row] for row in order])


class Groups:
    """The groups that one rank belongs to. None is the default group, which is left to the user."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._groups: dict[Members, dist.ProcessGroup] = {}
        self._halted: set[dist.ProcessGroup] = set()
        """The groups whose members have agreed to skip all further collectives."""

    def create(self, groups: Sequence[Members]) -> None:
        """Torch wants every rank to make every group, members or not, in the same order."""
        with beyond_repair():
            for members in groups:
                group = dist.new_group(list(members))
                if self._rank in members:
                    self._groups[members] = group

    def __getitem__(self, members: Members) -> Group:
        return Group(members, self._groups[tuple(sorted(members))], self._halted)

    def close(self) -> None:
        self._halted.clear()
        while self._groups:
            dist.destroy_process_group(self._groups.popitem()[1])
