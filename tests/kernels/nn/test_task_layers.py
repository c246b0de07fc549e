"""Each stock layer's task form against the stock layer, one task at a time."""

import pytest
import torch
from torch import nn

import dcn_kernels as dk
from support.networks import assert_same_to_second_order, task_by_task, task_values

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
    (nn.BatchNorm1d(5), (5,)),
    (nn.BatchNorm1d(5, eps=0.1, momentum=None), (5, 3)),
    (nn.BatchNorm2d(3, affine=False), (3, 4, 5)),
    (nn.BatchNorm2d(3, track_running_stats=False), (3, 4, 5)),
    (nn.BatchNorm3d(3), (3, 2, 3, 2)),
    (nn.GroupNorm(2, 6), (6, 3, 4)),
    (nn.GroupNorm(2, 8), (8,)),
    (nn.LayerNorm(5), (3, 5)),
    (nn.LayerNorm((2, 3, 4), bias=False), (2, 3, 4)),
    (nn.LayerNorm((2, 3, 4, 2)), (2, 3, 4, 2)),
    (nn.RMSNorm(5), (3, 5)),
    (nn.InstanceNorm1d(3, affine=True), (3, 6)),
    (nn.InstanceNorm2d(3, affine=True, track_running_stats=True), (3, 4, 4)),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("layer", "shape"), LAYERS, ids=str)
def test_equals_the_stock_layer_in_each_task(layer, shape):
    layer = layer.double()
    x, values = torch.randn(3, 4, *shape, dtype=torch.float64, requires_grad=True), task_values(layer, 3)
    with dk.nn.TaskScope(3, 4, values):
        actual = dk.nn.task_batched(layer)(x.flatten(0, 1))
    assert_same_to_second_order(actual, task_by_task(layer, values, x), [x, *values.values()])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("layer", "shape"), LAYERS, ids=str)
def test_outside_a_scope_it_is_the_stock_layer(layer, shape):
    x = torch.randn(4, *shape, dtype=torch.float64)
    actual = dk.nn.task_batched(layer.double())(x)
    torch.testing.assert_close(actual, layer(x))
    assert actual.is_contiguous()


def test_a_weight_that_is_not_adapted_is_shared_by_the_tasks():
    layer, x = nn.Conv2d(2, 3, 3).double(), torch.randn(2, 3, 2, 4, 4, dtype=torch.float64)
    values = {layer.bias: task_values(layer, 2)[layer.bias]}
    with dk.nn.TaskScope(2, 3, values):
        actual = dk.nn.task_batched(layer)(x.flatten(0, 1))
    assert_same_to_second_order(actual, task_by_task(layer, values, x), [layer.weight, *values.values()])


@pytest.mark.parametrize(
    ("layer", "shape", "message"),
    [
        (dk.nn.TaskLinear(3, 2), (4, 5), "of 3 inputs"),
        (dk.nn.TaskLinear(3, 2), (5, 3), "keep the samples first"),
        (dk.nn.TaskConv2d(3, 2, 1), (4, 2, 5, 5), r"\[batch, 3, H, W\]"),
        (dk.nn.TaskConv2d(3, 2, 3), (4, 3, 2, 2), "too small"),
        (dk.nn.TaskConv1d(3, 2, 1), (4, 3), r"\[batch, 3, L\]"),
    ],
)
def test_wrong_shapes(layer, shape, message):
    with dk.nn.TaskScope(2, 2, task_values(layer, 2)), pytest.raises(ValueError, match=message):
        layer(torch.zeros(shape))


def test_a_scope_closes_after_an_error():
    with dk.nn.TaskScope(2, 2) as outer:
        with pytest.raises(KeyError), dk.nn.TaskScope(3, 1):
            raise KeyError
        assert dk.nn.current_scope() is outer
    assert dk.nn.current_scope().tasks == 1
