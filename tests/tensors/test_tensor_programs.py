"""Generated programs give, on each rank, what plain torch gives for that rank."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensor_stage import SIZES, assert_same, every_shard, points

from monarch_trio.tensors import no_mesh

# Whole numbers that wrap around, so that the order of a reduction makes no difference.
OPS = {
    "add": lambda a, b, n: a + b,
    "scale": lambda a, b, n: a * (n - 3),
    "where": lambda a, b, n: torch.where(a > n, a, b),
    "matmul": lambda a, b, n: a @ b.transpose(0, -1),
    "cat": lambda a, b, n: torch.cat([a, b], n % 2),
    "sum": lambda a, b, n: a.sum(-1),
    "cumsum": lambda a, b, n: a.cumsum(0),
    "sort": lambda a, b, n: tuple(a.sort(stable=True)),
    "clone": lambda a, b, n: a.clone(),
    "number": lambda a, b, n: torch.tensor(n),
}
VIEWS = {
    "transpose": lambda a, b, n: a.transpose(0, -1),
    "index": lambda a, b, n: a[n % 3],
    "slice": lambda a, b, n: a[..., n % 2 :: 1 + n % 3],
    "flatten": lambda a, b, n: a.reshape(-1),
    "view": lambda a, b, n: a.view(2, -1),
    "expand": lambda a, b, n: a.expand(2, *a.shape),
    "chunk": lambda a, b, n: a.chunk(2),
    "detach": lambda a, b, n: a.detach(),
}
WRITES = {
    "add_": lambda a, b, n: a.add_(b.sum()),
    "mul_": lambda a, b, n: a.mul_(n + 2),
    "copy_": lambda a, b, n: a.copy_(b.clone()),
    "masked_fill_": lambda a, b, n: a.masked_fill_(a % 2 == 0, n),
    "transpose_": lambda a, b, n: a.transpose_(0, -1),
    "unsqueeze_": lambda a, b, n: a.unsqueeze_(0),
}
LOCAL = OPS | VIEWS | WRITES
COMBINE = {
    "sum": lambda stacked: stacked.sum(0),
    "product": lambda stacked: stacked.prod(0),
    "min": lambda stacked: stacked.amin(0),
    "max": lambda stacked: stacked.amax(0),
    "stack": lambda stacked: stacked,
}
LARGEST = 500

small = st.integers(0, 11)
dims = st.sampled_from([("dp",), ("tp",), ("dp", "tp"), ("tp", "dp")])
steps = st.one_of(
    *(
        st.tuples(st.just("compute"), st.sampled_from(list(kind)), small, small, small)
        for kind in (OPS, OPS, VIEWS, VIEWS, WRITES, WRITES)
    ),
    st.tuples(st.just("reduce"), small, dims, st.sampled_from(list(COMBINE)), st.booleans()),
    st.tuples(st.just("reduce_in_place"), small, dims, st.sampled_from(["sum", "max"])),
    st.tuples(st.just("broadcast"), small, st.sampled_from(list(SIZES)), st.integers(0, 1)),
    st.tuples(st.just("drop"), small),
)


def overlaps(tensor):
    return any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


class Twins:
    """Each variable is a distributed tensor, and a list of what its shards should be."""

    def __init__(self, mesh):
        self.mesh, self.points = mesh, points(mesh)
        rank = mesh.rank(list(SIZES))
        self.variables = []
        for shape in [(2, 3), (3, 3), (6,)]:
            with no_mesh.activate():
                shards = [self.start(shape, point.rank) for point in self.points]
            self.variables.append((self.start(shape, rank), shards))

    @staticmethod
    def start(shape, rank):
        return (torch.arange(torch.Size(shape).numel()).view(shape) * 5 + rank * 3) % 7

    def pick(self, index):
        return self.variables[-1 - index % len(self.variables)]

    def compute(self, name, first, second, number):
        (a, a_shards), (b, b_shards) = self.pick(first), self.pick(second)
        if a.numel() > LARGEST or b.numel() > LARGEST or (name in WRITES and overlaps(a)):
            return
        try:
            with no_mesh.activate():
                expected = [
                    LOCAL[name](*pair, number) for pair in zip(a_shards, b_shards, strict=True)
                ]
        except (RuntimeError, IndexError):
            return
        actual = LOCAL[name](a, b, number)
        if isinstance(actual, tuple):
            self.variables += zip(actual, map(list, zip(*expected, strict=True)), strict=True)
        else:
            self.variables.append((actual, expected))

    def combine(self, shards, dims, reduction, scatter):
        results = []
        for point in self.points:
            others = [label for label in SIZES if label not in dims]
            group = [p for p in self.points if all(p[label] == point[label] for label in others)]
            group.sort(key=lambda member: [member[label] for label in dims])
            parts = [shards[member.rank] for member in group]
            parts = [part[group.index(point)] for part in parts] if scatter else parts
            results.append(COMBINE[reduction](torch.stack(parts)).contiguous())
        return results

    def reduce(self, index, dims, reduction, scatter):
        tensor, shards = self.pick(index)
        scatter = scatter and tensor.shape[:1] == (self.mesh.size(dims),)
        if tensor.numel() <= LARGEST:
            expected = self.combine(shards, dims, reduction, scatter)
            self.variables.append((tensor.reduce(dims, reduction, scatter), expected))

    def reduce_in_place(self, index, dims, reduction):
        tensor, shards = self.pick(index)
        if not overlaps(tensor):
            tensor.reduce_(dims, reduction)
            for shard, total in zip(
                shards, self.combine(shards, dims, reduction, False), strict=True
            ):
                shard.copy_(total)

    def broadcast(self, index, label, sender):
        tensor, shards = self.pick(index)
        sources = [self.points.index({**point, label: sender}) for point in self.points]
        expected = [shards[rank].clone(memory_format=torch.contiguous_format) for rank in sources]
        self.variables.append((tensor.slice_mesh(**{label: sender}).to_mesh(self.mesh), expected))

    def drop(self, index):
        if len(self.variables) > 1:
            del self.variables[index % len(self.variables)]


async def check(mesh, program):
    twins = Twins(mesh)
    for verb, *arguments in program:
        getattr(twins, verb)(*arguments)
    tensors, expected = zip(*twins.variables, strict=True)
    assert [tensor.shape for tensor in tensors] == [shards[0].shape for shards in expected]
    assert_same(await every_shard(tensors, mesh), list(zip(*expected, strict=True)))


@settings(max_examples=150)
@given(program=st.lists(steps, min_size=5, max_size=25))
def test_each_rank_gets_what_a_local_run_gets(stage, program):
    stage.run(check, program)
