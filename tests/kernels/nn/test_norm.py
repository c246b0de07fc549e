"""`BatchNorm` alone."""

import pytest
import torch
from torch import nn

import dcn_kernels as dk
from support.networks import assert_same_to_second_order

ACTIVATIONS = {None: nn.Identity(), "relu": nn.ReLU(), "elu": nn.ELU()}
POOLS = {
    None: nn.Identity(),
    "mean": nn.AvgPool2d(2),
    "max": nn.MaxPool2d(2),
    "max_ceil": nn.MaxPool2d(2, ceil_mode=True),
}


@pytest.mark.parametrize(("activation", "pool"), [(None, None), ("relu", "mean"), ("elu", "max"), ("relu", "max_ceil")])
def test_it_is_torchs_batch_norm(activation, pool):
    ours = dk.nn.BatchNorm(3, per_task=False, activation=activation, pool=pool, momentum=0.3).double()
    stock = nn.BatchNorm2d(3, momentum=0.3).double()
    stock.weight, stock.bias = ours.weight, ours.bias
    theirs = nn.Sequential(stock, ACTIVATIONS[activation], POOLS[pool])
    for training in (True, True, False):
        x = (2 * torch.randn(6, 3, 5, 5, dtype=torch.float64) + 1).requires_grad_()
        actual = ours.train(training)(x)
        assert_same_to_second_order(actual, theirs.train(training)(x), [x, *ours.parameters()])
        torch.testing.assert_close(ours.running, torch.stack((stock.running_mean, stock.running_var)))


@pytest.mark.parametrize("training", [True, False])
def test_per_task_it_always_uses_the_batch(training):
    x = torch.randn(5, 3, dtype=torch.float64, requires_grad=True)
    actual = dk.nn.BatchNorm(3, per_task=True).double().train(training)(x)
    assert_same_to_second_order(actual, nn.functional.batch_norm(x, None, None, training=True), [x])


@pytest.mark.parametrize(("pool", "shape"), [(None, (4, 2)), (None, (3,)), ("max", (4, 3, 6))])
def test_wrong_shapes(pool, shape):
    with pytest.raises(ValueError, match=r"\[batch, 3, "):
        dk.nn.BatchNorm(3, per_task=True, pool=pool)(torch.zeros(shape))
