"""Ordinary torch code gives the results that it gives in one process."""

import copy
import operator
import pickle
import warnings

import numpy as np
import pytest
import torch
import trio
from tensor_stage import assert_same, every_shard, lists, staged
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from monarch_trio import ActorError
from monarch_trio.tensors import DistributedTensor, _dispatch, fetch_shard, no_mesh, remote


async def compare(mesh, program):
    """Run a program on one rank and here, with one seed."""
    rank = mesh.slice(dp=1, tp=2)
    with rank.activate():
        rank.manual_seed(7)
        actual = await fetch_shard(program())
    with no_mesh.activate():
        torch.manual_seed(7)
        torch.testing.assert_close(actual, program())


def reshaping_in_place():
    x = torch.rand(2, 3)
    alias = x.detach()
    x.t_().unsqueeze_(0)
    grown = torch.add(alias, 1, out=torch.empty(0))
    return (
        x,
        x.shape,
        x.stride(),
        alias,
        alias.shape,
        grown,
        grown.shape,
        torch.empty(0).set_(alias),
    )


def writing_through_views():
    x = torch.zeros(3, 4)
    x[0] = 1.5
    x.T[1].add_(torch.arange(3))
    x[[0, 2], [3, 3]] = torch.tensor([7.0, 8.0])
    x[x > 7] = -1
    return x, x[1:].as_strided((2,), (1,), 0)


def conjugates():
    z = torch.randn(3, dtype=torch.complex64).conj()
    return z, z.imag + 0, torch.view_as_real(z.resolve_conj()), z * z


def inferring():
    layer, x = nn.Linear(3, 2), torch.rand(4, 3)
    with torch.inference_mode():
        return layer(x[1:]).reshape(-1).contiguous().to(torch.float64), x.detach()


def autocasting():
    with torch.autocast("cpu", torch.bfloat16):
        return nn.Linear(4, 4)(torch.rand(2, 4))


def with_other_defaults():
    usual = torch.arange(3) / 2
    torch.set_default_dtype(torch.float64)
    try:
        return usual, torch.arange(3) / 2, torch.rand(2)
    finally:
        torch.set_default_dtype(torch.float32)


def converting_a_module():
    model = nn.Linear(3, 2)
    twin = copy.deepcopy(model).double()
    model.weight.data = torch.ones(2, 3)
    return model(torch.rand(3)), twin(torch.rand(3).double()), isinstance(twin.bias, nn.Parameter)


def second_derivative():
    x = torch.rand(3, requires_grad=True)
    [slope] = torch.autograd.grad((x**3).sum(), x, create_graph=True)
    return torch.autograd.grad(slope.sum(), x)


def starting_on_meta():
    with torch.device("meta"):
        model = nn.Linear(3, 2)
    model.to_empty(device="cpu").reset_parameters()
    return model(torch.ones(3))


def gradient_of_zero():
    x = torch.rand(3, requires_grad=True)
    return torch.autograd.grad(x.sgn().sum(), x)


def shallow_copy():
    x = torch.ones(2)
    copy.copy(x).add_(1)
    return x


PROGRAMS = {
    "factories": lambda: (torch.eye(3), torch.arange(0.0, 1, 0.3), torch.arange(0.0, 1, 0.2)),
    "random": lambda: (torch.rand(2), torch.randn(2, 2), torch.randint(9, (5,)), torch.randperm(6)),
    "data": lambda: (torch.tensor([[1, 2]]), torch.tensor(2.5), torch.from_numpy(np.eye(2).T)),
    "several outputs": lambda: (*torch.rand(3, 4).topk(2), torch.rand(5).split(2)),
    "number types": lambda: [torch.ones(2, dtype=torch.bool) * each for each in (True, 1, 1.0)],
    "no elements": lambda: torch.zeros(0, 3).sum(0),
    "channels last": lambda: torch.rand(1, 2, 3, 3).to(memory_format=torch.channels_last).relu(),
    "linear algebra": lambda: torch.linalg.inv(torch.rand(3, 3) + torch.eye(3)).T.view(-1),
    **{
        program.__name__: program
        for program in (
            reshaping_in_place,
            writing_through_views,
            conjugates,
            inferring,
            autocasting,
            with_other_defaults,
            converting_a_module,
            second_derivative,
            starting_on_meta,
            gradient_of_zero,
            shallow_copy,
        )
    },
}


@pytest.mark.parametrize("name", PROGRAMS)
@staged
async def test_a_program_gives_what_it_gives_locally(mesh, name):
    await compare(mesh, PROGRAMS[name])


def mlp():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3))
    return model, lambda: model(torch.randn(5, 4))


def convolutional():
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2, momentum=None), nn.MaxPool2d(2), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(8, 3))
    return model, lambda: model(torch.randn(5, 1, 6, 6))


def transformer():
    model = nn.Sequential(
        nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)
    )
    return model, lambda: model(torch.randint(9, (5, 4))).mean(1)


def recurrent():
    model = nn.LSTM(4, 3)
    return model, lambda: model(torch.randn(2, 5, 4))[0][-1]


def training(build, optimizer_class, **options):
    def program():
        model, forward = build()
        optimizer = optimizer_class(model.parameters(), **options)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        for _ in range(3):
            optimizer.zero_grad()
            functional.cross_entropy(forward(), torch.randint(3, (5,))).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            schedule.step()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        return model.state_dict(), optimizer.state_dict()["state"]

    return program


@pytest.mark.parametrize("build", [mlp, convolutional, transformer, recurrent])
@staged
async def test_modules_train_as_they_do_locally(mesh, build):
    await compare(mesh, training(build, torch.optim.SGD, lr=0.1, momentum=0.9))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, {}) for name in ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "ASGD")],
        *[(name, {}) for name in ("Adagrad", "Adadelta", "RMSprop", "Rprop")],
        ("Adam", {"foreach": True, "amsgrad": True}),
        ("AdamW", {"fused": True}),
    ],
)
@staged
async def test_stock_optimizers_train_as_they_do_locally(mesh, name, options):
    await compare(mesh, training(mlp, getattr(torch.optim, name), **options))


@staged
async def test_a_new_step_size_does_not_miss_the_cache(mesh):
    weight = nn.Parameter(torch.ones(3))
    weight.grad = torch.ones(3)
    optimizer, sizes = torch.optim.Adam([weight]), []
    for _ in range(5):
        optimizer.step()
        sizes.append(len(_dispatch._plans))
    assert sizes[0] == sizes[-1] > 0


@staged
async def test_a_shape_error_raises_at_once_and_quietly(mesh, capfd):
    x = torch.rand(3, 4)
    with pytest.raises(RuntimeError, match=r"\[3, 4\] X \[3, 4\]"):
        x @ x
    with pytest.raises(IndexError):
        x[3]
    assert capfd.readouterr().err == ""
    assert (await fetch_shard(x @ x.T)).shape == (3, 3)


NEEDS_DATA = {
    "item": lambda x: x.sum().item(),
    "bool": lambda x: bool(x[0]),
    "float": lambda x: float(x[0]),
    "format": lambda x: f"{x[0]:.2f}",
    "tolist": lambda x: x.tolist(),
    "numpy": np.asarray,
    "pickle": pickle.dumps,
    "equal": lambda x: torch.equal(x, x),
    "nonzero": torch.nonzero,
    "mask": lambda x: x[x > 0],
    "rank": lambda x: int(x.mesh.rank("dp")),
    "random number": lambda x: torch.rand(()).item(),
}


@pytest.mark.parametrize("name", NEEDS_DATA)
@staged
async def test_what_needs_the_data_points_to_fetch_shard(mesh, name):
    with pytest.raises(RuntimeError, match="fetch_shard"):
        NEEDS_DATA[name](torch.rand(3))


OVERWRITES = {
    "op": lambda number, other: number.add_(other),
    "alias": lambda number, other: number.detach().add_(other),
    "view": lambda number, other: number.view(1).add_(other),
    "reduce": lambda number, other: number.reduce_("tp"),
    "remote": lambda number, other: remote(torch.Tensor.zero_).broadcast(number),
}


@pytest.mark.parametrize("name", OVERWRITES)
@staged
async def test_a_number_is_known_only_until_the_ranks_write_to_it(mesh, name):
    number = torch.tensor(1.0)
    number += 2
    assert (number * 2).item() == 6
    OVERWRITES[name](number, torch.rand(()))
    with pytest.raises(RuntimeError, match="fetch_shard"):
        number.item()


@staged
async def test_mixing_is_a_type_error(mesh):
    x = torch.ones(2)
    with mesh.slice(dp=0).activate():
        elsewhere = torch.ones(2)
    with no_mesh.activate():
        local, number = torch.ones(2), torch.tensor(2.0)
    for mix in (torch.mul, operator.add, operator.isub, operator.matmul, operator.eq, operator.lt):
        with pytest.raises(TypeError, match="different meshes"):
            mix(x, elsewhere)
        for pair in ((x, local), (local, x)):
            with pytest.raises(TypeError, match="with a local one"):
                mix(*pair)
    with pytest.raises(TypeError, match="with a local one"):
        number.add_(x.sum())
    with pytest.raises(TypeError, match="manual_seed"):
        torch.rand(2, generator=torch.Generator())
    assert (local + local).tolist() == (await fetch_shard(x * number)).tolist() == [2, 2]


@staged
async def test_ops_follow_their_tensors_without_an_active_mesh(mesh):
    x = torch.ones(3, requires_grad=True)
    with no_mesh.activate():
        y = x * 2
        y[0] = 5.0
        y[1:].cumprod(0).sum().backward()
    assert (await fetch_shard(x.grad)).tolist() == [0, 6, 4]


@pytest.mark.parametrize("reentrant", [False, True])
@staged
async def test_checkpointed_code_draws_the_same_numbers_again(mesh, reentrant):
    def block(x):
        return functional.dropout(x * torch.rand(16)).square()

    def program():
        x = torch.ones(16, requires_grad=True)
        for _ in range(2):
            y = functional.dropout(checkpoint(block, x, use_reentrant=reentrant), 0.1)
            checkpoint(block, y + x, use_reentrant=reentrant).sum().backward()
        return x.grad, torch.rand(2)

    await compare(mesh, program)


@staged
async def test_a_draw_that_cannot_be_found_again_is_refused(mesh):
    def forward(**options):
        torch.manual_seed(0)
        x = torch.ones(4, requires_grad=True)
        return checkpoint(functional.dropout, x, use_reentrant=False, **options).sum()

    forward().backward()
    forward().backward()
    for loss in (lambda: forward(preserve_rng_state=False), lambda: forward() + forward()):
        with pytest.raises(RuntimeError, match="match no draw of the forward pass"):
            loss().backward()


@staged
async def test_training_resumes_from_a_saved_state(mesh, tmp_path):
    def start():
        model = nn.Linear(2, 2)
        return model, torch.optim.Adam(model.parameters())

    async def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.ones(2)).square().sum().backward()
        optimizer.step()
        return await fetch_shard([model.state_dict(), optimizer.state_dict()])

    first, second = start(), start()
    torch.save(await step(*first), tmp_path / "saved")
    with pytest.raises(TypeError, match=r"torch\.load inside"):
        torch.load(tmp_path / "saved")
    with no_mesh.activate():
        saved = torch.load(tmp_path / "saved")
    for part, state in zip(second, mesh.replicate(saved), strict=True):
        part.load_state_dict(state)
    assert_same((await step(*second))[0], (await step(*first))[0])


@staged
async def test_an_encoder_in_eval_mode_takes_a_padding_mask(mesh):
    def program():
        model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
        with torch.no_grad(), warnings.catch_warnings(action="ignore", category=UserWarning):
            padding = torch.arange(4) > torch.tensor([[2], [1]])
            return model.eval()(torch.rand(2, 4, 8), src_key_padding_mask=padding)[:, :2]

    await compare(mesh, program)


@staged
async def test_a_rank_imports_the_module_of_a_custom_op(mesh):
    from custom_tensor_op import doubled

    assert await lists(doubled(mesh.rank("dp"))) == [0, 0, 0, 2, 2, 2]
    library = torch.library.Library("only_here", "DEF")
    library.define("same(Tensor x) -> Tensor")
    library.impl("same", torch.empty_like, "Meta")
    with pytest.raises(ActorError, match="not registered on this rank"):
        await fetch_shard(torch.ops.only_here.same(torch.ones(1)))


@staged
async def test_a_thread_can_issue_ops(mesh):
    def work():
        with mesh.activate():
            x = torch.ones(2, requires_grad=True)
        x.square().sum().backward()
        return x.grad, torch.ones(1)

    gradient, local = await trio.to_thread.run_sync(work)
    assert (await lists(gradient), type(local)) == ([[2, 2]] * 6, torch.Tensor)


@staged
async def test_the_active_mesh_belongs_to_its_task(mesh):
    async def keep_to(own):
        assert type(torch.ones(1)) is torch.Tensor
        with own.activate():
            for _ in range(5):
                await trio.lowlevel.checkpoint()
                assert getattr(torch.ones(1), "mesh", no_mesh) == own
        assert type(torch.ones(1)) is torch.Tensor

    async with trio.open_nursery() as nursery:
        for own in (mesh.slice(dp=0), mesh.slice(dp=1), no_mesh):
            nursery.start_soon(keep_to, own)
    assert torch.ones(1).mesh == mesh


@staged
async def test_another_dispatch_mode_can_span_an_await(mesh):
    with FlopCounterMode(display=False) as counter:
        await trio.lowlevel.checkpoint()
        product = torch.ones(2, 3) @ torch.ones(3, 4)
    assert counter.get_total_flops() == 48
    assert isinstance(product, DistributedTensor)


@staged
async def test_ranks_are_tensors_on_any_view_of_the_mesh(mesh):
    assert await lists(mesh.rank("tp")) == [0, 1, 2, 0, 1, 2]
    assert await lists(mesh.rank(["tp", "dp"])) == [0, 2, 4, 1, 3, 5]
    view = mesh.flatten("all").slice(all=slice(1, 5)).split(all=("a", "b"), a=2).rename(b="c")
    assert await lists(view.rank("c")) == [0, 1, 0, 1]
    assert view.procs.sizes == view.sizes == {"a": 2, "c": 2}
    assert mesh.slice(dp=1).procs == mesh.procs.slice(dp=1)
    with pytest.raises(ValueError, match="no dimension 'gpus'"):
        mesh.rank("gpus")


@pytest.mark.parametrize(
    ("differ_by", "offsets"),
    [((), [0] * 6), ("dp", [0, 0, 0, 1, 1, 1]), (("dp", "tp"), range(6))],
)
@staged
async def test_seeds_are_the_same_or_differ_by_rank(mesh, differ_by, offsets):
    mesh.manual_seed(10, differ_by=differ_by)
    drawn = await every_shard(torch.rand(4))
    with no_mesh.activate():
        assert_same(drawn, [torch.rand(4, generator=torch.manual_seed(10 + n)) for n in offsets])


@staged
async def test_a_module_goes_to_the_mesh_and_comes_back(mesh):
    with no_mesh.activate():
        local = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        local[1].weight = local[0].weight
    model = mesh.replicate(local)
    model(torch.ones(2)).sum().backward()
    back = await fetch_shard(model, dp=1, tp=1)
    assert model[0].weight.grad.mesh == mesh
    assert back[0].weight is back[1].weight
    assert type(back[0].weight) is nn.Parameter
    assert_same(back.state_dict(), local.state_dict())


@staged
async def test_a_tensor_shows_its_layout_and_mesh(mesh):
    assert f"{torch.ones(3, 4)}" == (
        "DistributedTensor(shape=(3, 4), dtype=torch.float32, device='cpu', mesh={dp: 2, tp: 3})"
    )
