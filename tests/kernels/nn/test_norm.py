"""`BatchNorm`, and `ConvBlock`'s folded path against its plain one."""

import copy

import pytest
import torch
from torch import nn

import dcn_kernels as dk
from support.networks import assert_same_to_second_order, task_values

ACTIVATIONS = {None: nn.Identity(), "relu": nn.ReLU(), "elu": nn.ELU()}
POOLS = {
    None: nn.Identity(),
    "mean": nn.AvgPool2d(2),
    "max": nn.MaxPool2d(2),
    "max_ceil": nn.MaxPool2d(2, ceil_mode=True),
}


@pytest.mark.parametrize(("activation", "pool"), [(None, None), ("relu", "mean"), ("elu", "max"), ("relu", "max_ceil")])
def test_across_tasks_it_is_torchs_batch_norm(activation, pool):
    ours = dk.nn.BatchNorm(3, per_task=False, activation=activation, pool=pool, momentum=0.3).double()
    stock = nn.BatchNorm2d(3, momentum=0.3).double()
    stock.weight, stock.bias = ours.weight, ours.bias
    theirs = nn.Sequential(stock, ACTIVATIONS[activation], POOLS[pool])
    for training in (True, True, False):
        x = (2 * torch.randn(6, 3, 5, 5, dtype=torch.float64) + 1).requires_grad_()
        with dk.nn.TaskScope(2, 3):
            actual = ours.train(training)(x)
        assert_same_to_second_order(actual, theirs.train(training)(x), [x, *ours.parameters()])
        torch.testing.assert_close(ours.running, torch.stack((stock.running_mean, stock.running_var)))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("rows", [1, 2])
def test_per_task_moments_come_from_the_support_samples(training, rows):
    norm = dk.nn.BatchNorm(3, per_task=True).double().train(training)
    x = torch.randn(2, 5 * rows, 3, dtype=torch.float64, requires_grad=True)
    with dk.nn.TaskScope(2, 5, support=3):
        actual = norm(x.flatten(0, 1))
    variance, mean = torch.var_mean(x[:, : 3 * rows], 1, correction=0, keepdim=True)
    assert_same_to_second_order(actual, ((x - mean) / (variance + 1e-5).sqrt()).flatten(0, 1), [x])


def test_moments_across_tasks_cannot_be_adapted():
    norm = dk.nn.BatchNorm(3, per_task=False)
    with dk.nn.TaskScope(2, 2, task_values(norm, 2)), pytest.raises(ValueError, match="per_task=True"):
        norm(torch.randn(4, 3))


@pytest.mark.parametrize(("pool", "shape"), [(None, (4, 2)), (None, (3,)), ("max", (4, 3, 6))])
def test_wrong_shapes(pool, shape):
    with pytest.raises(ValueError, match=r"\[batch, 3, "):
        dk.nn.BatchNorm(3, per_task=True, pool=pool)(torch.zeros(shape))


@pytest.mark.parametrize("pool", ["mean", "max", "max_ceil"])
@pytest.mark.parametrize(
    "geometry",
    [{"padding": 1, "bias": False}, {"stride": 2, "dilation": (1, 2)}, {"padding": 1, "padding_mode": "reflect"}],
)
@pytest.mark.parametrize(
    ("per_task", "training", "support"), [(True, True, None), (True, False, 2), (False, True, 2), (False, False, None)]
)
def test_folded_block_equals_the_plain_one(pool, geometry, per_task, training, support):
    conv = dk.nn.TaskConv2d(2, 5, 3, **geometry)
    block = dk.nn.ConvBlock(conv, dk.nn.BatchNorm(5, per_task=per_task, activation="relu", pool=pool))
    block.double().train(training)
    nn.init.normal_(block.norm.weight)
    nn.init.normal_(block.norm.bias)
    plain = dk.nn.ConvBlock(conv, copy.deepcopy(block.norm))
    plain.norm.weight, plain.norm.bias = block.norm.weight, block.norm.bias
    x, values = torch.randn(6, 2, 7, 9, dtype=torch.float64) + 1, task_values(block, 2) if per_task else {}
    with dk.nn.TaskScope(2, 3, values, support):
        actual, expected = block._folded(x), plain.norm(conv(x))
    assert_same_to_second_order(actual, expected, list(values.values() or block.parameters()))
    torch.testing.assert_close(block.norm.running, plain.norm.running)


def test_a_block_gives_its_input_a_gradient_when_asked():
    norm = dk.nn.BatchNorm(4, per_task=True, activation="relu", pool="max")
    block = dk.nn.ConvBlock(dk.nn.TaskConv2d(1, 4, 3), norm).double()
    x = torch.randn(3, 1, 6, 6, dtype=torch.float64, requires_grad=True)
    assert_same_to_second_order(block(x), norm(block.conv(x)), [x])
    torch.testing.assert_close(block(x.detach()), block(x))
