"""`dk.tasks.run` on each kind of stock layer, against a loop over the tasks."""

import random
import threading
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as fn
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint

import dcn_kernels as dk
from support.networks import Custom, assert_runs_as_a_loop, assert_same_to_second_order, task_by_task, task_values

LAYERS = [
    (nn.Linear(5, 3), (5,)),
    (nn.Linear(5, 1, bias=False), (2, 3, 5)),
    (nn.Conv2d(3, 5, 3), (3, 6, 7)),
    (nn.Conv2d(3, 5, (2, 3), stride=(2, 1), padding=(0, 2), dilation=(1, 2), bias=False), (3, 6, 7)),
    (nn.Conv2d(4, 6, 3, padding=1, groups=2), (4, 5, 5)),
    (nn.Conv2d(4, 8, 3, stride=2, groups=4), (4, 5, 5)),
    (nn.Conv2d(2, 3, (2, 4), padding="same"), (2, 5, 5)),
    *[(nn.Conv2d(2, 3, 3, padding=(1, 2), padding_mode=m), (2, 5, 5)) for m in ("reflect", "replicate", "circular")],
    (nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2), (4, 9)),
    (nn.Conv1d(2, 3, 4, padding="same", padding_mode="circular", bias=False), (2, 9)),
    (nn.Conv3d(2, 3, 3, padding="same"), (2, 3, 4, 2)),
    (nn.Conv3d(3, 2, (2, 1, 3), (2, 1, 2), (2, 0, 1), (3, 1, 1), bias=False), (3, 5, 2, 4)),
    (nn.Sequential(nn.Conv3d(2, 2, 1, stride=2), nn.AdaptiveAvgPool3d(1)), (2, 4, 3, 3)),
    (nn.Conv3d(2, 4, 2, groups=2), (2, 3, 3, 3)),
    (nn.Sequential(nn.Conv3d(1, 3, 2), nn.BatchNorm3d(3), nn.ReLU(True), nn.MaxPool3d(2), nn.Flatten()), (1, 3, 5, 3)),
    (nn.BatchNorm1d(5), (5,)),
    (nn.BatchNorm1d(5, eps=0.1, momentum=None), (5, 3)),
    (nn.BatchNorm2d(3, affine=False), (3, 4, 5)),
    (nn.BatchNorm2d(3, track_running_stats=False), (3, 4, 5)),
    (nn.BatchNorm3d(3), (3, 2, 3, 2)),
    (nn.GroupNorm(2, 6), (6, 3, 4)),
    (nn.GroupNorm(2, 8), (8,)),
    (nn.GroupNorm(1, 3, eps=0.1, affine=False), (3, 5)),
    (nn.GroupNorm(3, 6), (6, 2, 3, 2)),
    (nn.GroupNorm(4, 4), (4, 3, 2)),
    (nn.LayerNorm(5), (3, 5)),
    (nn.LayerNorm((2, 3, 4), bias=False), (2, 3, 4)),
    (nn.LayerNorm((2, 3, 4, 2)), (2, 3, 4, 2)),
    (nn.RMSNorm(5), (3, 5)),
    (nn.InstanceNorm1d(3, affine=True), (3, 6)),
    (nn.InstanceNorm2d(3, affine=True), (3, 4, 4)),
    (nn.InstanceNorm3d(2), (2, 3, 2, 3)),
    (nn.ConvTranspose2d(3, 2, 2, 2), (3, 4, 5)),
    (nn.ConvTranspose2d(3, 2, 4, 2, 1, bias=False), (3, 1, 3)),
    (nn.ConvTranspose2d(2, 3, 3, 2, 1, 1), (2, 3, 4)),
    (nn.ConvTranspose2d(2, 3, 3), (2, 3, 4)),
    (nn.ConvTranspose2d(2, 3, (1, 5), (3, 2), (0, 3), (2, 1)), (2, 3, 4)),
    (nn.ConvTranspose2d(2, 4, 3, 2, groups=2), (2, 3, 4)),
    (nn.ConvTranspose2d(2, 3, 3, dilation=2, output_padding=1), (2, 3, 4)),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("layer", "shape"), LAYERS, ids=str)
def test_equals_the_stock_layer_in_each_task(layer, shape, together):
    assert_runs_as_a_loop(layer, x=torch.randn(3, 4, *shape, dtype=torch.float64, requires_grad=True))


@pytest.mark.parametrize("name", ["weight", "bias"])
@pytest.mark.parametrize(("layer", "shape"), [(nn.Conv2d(2, 3, 3), (2, 4, 4)), (nn.Linear(4, 2), (4,))], ids=str)
def test_a_tensor_that_is_not_given_is_shared_by_the_tasks(layer, shape, name):
    x, values = torch.randn(2, 3, *shape, dtype=torch.float64), {name: task_values(layer.double(), 2)[name]}
    inputs = [*layer.parameters(), values[name]]
    assert_same_to_second_order(dk.tasks.run(layer, values, x), task_by_task(layer, values, x), inputs)


def test_an_inner_loop_of_ones_own():
    net, x, y = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)), torch.randn(4, 5, 2), torch.randn(4, 5, 1)
    weights = dk.tasks.expand(net, 4)
    losses = dk.tasks.run(net, weights, x, y, then=lambda output, _, y: (output - y).square().mean())
    grads = torch.autograd.grad(losses.sum(), list(weights.values()))
    for task in range(4):
        expected = torch.autograd.grad((net(x[task]) - y[task]).square().mean(), list(net.parameters()))
        torch.testing.assert_close([grad[task] for grad in grads], list(expected))


class Pair(NamedTuple):
    first: torch.Tensor
    second: object


@dataclass
class Record:
    value: torch.Tensor
    note: str


@pytest.mark.parametrize("hooked", [False, True])
def test_any_tree_comes_back_as_it_was(hooked):
    def run(m, x):
        y = m.layer(x)
        return {"pair": Pair(y, [y.sum(), None]), "record": Record(m.layer.bias, "a"), "top": y.max(0)}

    net, x = Custom(run, layer=nn.Linear(2, 3)), torch.randn(4, 5, 2)
    if hooked:
        net.register_forward_hook(lambda *_: None)
    output, y = dk.tasks.run(net, {}, x), net.layer(x)
    torch.testing.assert_close(output["pair"].first, y)
    torch.testing.assert_close(output["pair"].second, [y.sum((1, 2)), None])
    torch.testing.assert_close(output["record"].value, net.layer.bias.expand(4, 3))
    torch.testing.assert_close(output["top"].indices, y.argmax(1))
    assert output["record"].note == "a"


def test_outputs_that_differ_in_shape_come_as_a_list():
    x = torch.tensor([[1.0, -1, 2], [3, -1, -2]])
    assert [y.tolist() for y in dk.tasks.run(Custom(lambda m, x: x[x > 0]), {}, x)] == [[1, 2], [3]]


def test_tasks_draw_their_own_random_numbers():
    first, second = dk.tasks.run(nn.Dropout(), {}, torch.ones(2, 100))
    assert not torch.equal(first, second)
    first, second = dk.tasks.run(Custom(lambda m, x: x * random.random()), {}, torch.ones(2, 1))
    assert first != second


def test_the_module_is_as_it_was_after_an_error():
    net = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2), nn.Linear(5, 1))
    before = [(id(p), dict(vars(m))) for m in net.modules() for p in m.parameters()]
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        dk.tasks.run(net, dk.tasks.expand(net, 2), torch.randn(2, 4, 3), evaluate=True)
    assert [(id(p), dict(vars(m))) for m in net.modules() for p in m.parameters()] == before
    assert not net[1].running_mean.any()


def test_threads_that_share_a_module_do_not_see_each_others_weights():
    net, wrong = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(20))), []

    def work(sign):
        weights = {name: torch.full((1, 1, 1), sign) for name, _ in net.named_parameters()}
        wrong.extend(y for _ in range(30) if (y := dk.tasks.run(net, weights, torch.ones(1, 1, 1))) != sign**20)

    threads = [threading.Thread(target=work, args=(sign,)) for sign in (1.0, 2.0)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


@pytest.mark.parametrize(
    ("weights", "x", "message"),
    [
        ({"wieght": torch.ones(2, 1, 3)}, torch.ones(2, 4, 3), "no parameter, buffer or attribute 'wieght'"),
        ({"weight": torch.ones(3, 1, 3)}, torch.ones(2, 4, 3), "same tasks"),
        ({}, {"input": torch.ones(2, 3), "other": torch.ones(3)}, "must start with the task axis"),
        ({}, [], "at least one"),
    ],
)
def test_bad_arguments(weights, x, message):
    with pytest.raises(ValueError, match=message):
        dk.tasks.run(nn.Linear(3, 1), weights, x)


@pytest.mark.parametrize("permutation", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_a_large_dropout(permutation, together):
    def run(m, x):
        x = x.permute(permutation) * 1
        y = fn.dropout(x, 0.25)
        x += 1
        return y

    x = (1 + torch.rand(3, 8, 9, 10, 11, dtype=torch.float64)).requires_grad_()
    y = dk.tasks.run(Custom(run), {}, x)
    kept, inputs = y != 0, x.permute(0, *(axis + 1 for axis in permutation))
    assert_same_to_second_order(y, inputs * kept / 0.75, [x])
    assert kept.double().mean() == pytest.approx(0.75, abs=0.01)
    assert (kept[0] & kept[1]).double().mean() == pytest.approx(0.75**2, abs=0.02)


def fills_by_index(m, x):
    output = torch.zeros(len(x), 5, dtype=x.dtype)
    column = output[:, 0]
    output[:, 1:4] = m.layer(x)
    output[:, 0] += m.layer(x)[:, 1].sin()
    return output * column[:, None]


def accumulates(m, x):
    total = torch.ones(3, dtype=x.dtype)
    for row in x:
        total += m.layer(row).tanh()
    return total


def scatters_a_column(m, x):
    y = m.layer(x)
    return torch.select_scatter(y, 2 * y[:, 0].sin(), -1, -1)


class Halved(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is fn.linear:
            return fn.linear(args[0], args[1].as_subclass(torch.Tensor)) / 2
        return super().__torch_function__(func, types, args, kwargs)


def has_a_subclass(m, x):
    weight = torch.eye(3, dtype=x.dtype).as_subclass(Halved)
    return fn.linear(m.layer(x), weight.relu()) * weight.shape[0]


def has_a_causal_bias(m, x):
    y = m.layer(x)[None, None]
    with sdpa_kernel(SDPBackend.MATH):
        return fn.scaled_dot_product_attention(y[:, :, 1:], y, y, causal_lower_right(3, 4))


def asks_for_its_graph(m, x):
    y = m.layer(x)
    return y if y.grad_fn is None or y.is_leaf else y.sin()


@pytest.mark.parametrize(
    "run", [fills_by_index, accumulates, scatters_a_column, has_a_subclass, has_a_causal_bias, asks_for_its_graph]
)
def test_what_vmap_alone_gets_wrong_or_refuses(run, together):
    assert_runs_as_a_loop(Custom(run, layer=nn.Linear(2, 3)), 2)


@pytest.mark.skipif(not hasattr(fn, "linear_cross_entropy"), reason="this torch lacks it")
def test_a_chunked_linear_cross_entropy():
    def run(m, x):
        return fn.linear_cross_entropy(x, m.layer.weight, torch.arange(4) % 3, options=m.options)

    net, x = Custom(run, layer=nn.Linear(2, 3, False), options=None).double(), torch.randn(3, 4, 2).double()
    values = task_values(net, 3)
    expected, net.options = task_by_task(net, values, x), nn.LinearCrossEntropyOptions(batch_chunk_size=2)
    assert_same_to_second_order(dk.tasks.run(net, values, x), expected, list(values.values()))


def test_a_mask_that_is_written_through_numpy(together):
    def run(m, x):
        y, mask = m.layer(x), torch.zeros(16, 16, dtype=x.dtype)
        scores = y @ y.mT + mask
        mask.numpy()[:, ::2] = -9
        return scores.softmax(-1) @ y

    assert_runs_as_a_loop(Custom(run, layer=nn.Linear(2, 3)), 16, 2)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


def test_an_autograd_function_inside_a_checkpoint():
    def inner(m, x):
        return Square.apply(m.layer(x).sin())

    layer, x = nn.Linear(2, 2).double(), torch.randn(3, 4, 2, dtype=torch.float64)
    plain = Custom(inner, layer=layer)
    net, values = Custom(lambda m, x: checkpoint(inner, m, x, use_reentrant=False), layer=layer), task_values(plain, 3)
    assert_same_to_second_order(dk.tasks.run(net, values, x), task_by_task(plain, values, x), list(values.values()))


@pytest.mark.parametrize(
    "drop", [fn.dropout, lambda x: fn.scaled_dot_product_attention(*[torch.zeros_like(x)] * 2, x, dropout_p=0.5)]
)
def test_a_reentrant_checkpoint_draws_the_same_dropout_again(drop):
    x = torch.rand(2, 1, 128, 64, dtype=torch.float64, requires_grad=True)
    y = dk.tasks.run(Custom(lambda m, x: checkpoint(drop, x, use_reentrant=True)), {}, x)
    (total := y.square().sum()).backward()
    torch.testing.assert_close((x * x.grad).sum(), 2 * total)  # as y is linear in x
