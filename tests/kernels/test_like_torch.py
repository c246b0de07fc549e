"""The ops that stand in for a function of torch's, against that function."""

from functools import partial

import pytest
import torch
import torch.nn.functional as fn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import dcn_kernels as dk
from support.networks import Custom
from support.ops import FUNCTIONS, Case, assert_agree, three_orders
from support.peak_bytes import PeakBytes


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


def assert_same(ours, theirs, *inputs):
    with sdpa_kernel(SDPBackend.MATH):
        assert_agree(three_orders(Case(ours, inputs), "auto"), three_orders(Case(theirs, inputs), "auto"), 1e-10)


@pytest.mark.parametrize(
    ("query", "key", "value", "options"),
    [
        ((5, 4), (7, 4), (7, 3), {}),
        ((2, 5, 4), (2, 3, 4), (2, 3, 4), {"is_causal": True}),
        ((2, 3, 2, 5, 4), (3, 1, 7, 4), (2, 1, 2, 7, 6), {"scale": 2.0}),
        ((2, 1, 5, 4), (2, 3, 7, 4), (2, 3, 7, 4), {}),
        ((2, 6, 5, 4), (2, 2, 7, 4), (2, 3, 7, 4), {"enable_gqa": True}),
        ((2, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, 4), {"attn_mask": torch.arange(35).view(5, 7) % 11 > 7}),
        ((2, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, 4), {"attn_mask": torch.arange(10).view(2, 1, 5, 1) > 2}),
        ((2, 3, 5, 4), (2, 3, 7, 4), (2, 3, 7, 4), {"attn_mask": torch.arange(21.0).view(3, 1, 7).sin()}),
        ((1, 1, 2, 4), (1, 1, 3, 4), (1, 1, 3, 4), {"attn_mask": torch.full((2, 3), -1e300, dtype=torch.float64)}),
    ],
)
def test_attention(query, key, value, options):
    ours, theirs = (lambda *x, f=f: f(*x, **options) for f in (dk.attention, fn.scaled_dot_product_attention))
    assert_same(ours, theirs, randn(*query), randn(*key), randn(*value))


def test_attention_with_a_mask_that_needs_a_gradient():
    assert_same(dk.attention, fn.scaled_dot_product_attention, *randn(3, 2, 2, 5, 4), randn(2, 5, 5))


@pytest.mark.parametrize(("queries", "keys"), [(0, 3), (3, 0)])
def test_attention_of_nothing(queries, keys):
    inputs = randn(2, 2, queries, 4), randn(2, 2, keys, 4), randn(2, 2, keys, 5)
    torch.testing.assert_close(dk.attention(*inputs), fn.scaled_dot_product_attention(*inputs))


@pytest.mark.parametrize("make", [causal_upper_left, causal_lower_right])
def test_attention_with_torchs_causal_bias(make):
    ours, theirs = (lambda *x, f=f: f(*x, make(3, 5)) for f in (dk.attention, fn.scaled_dot_product_attention))
    assert_same(ours, theirs, randn(2, 4, 3, 4), *randn(2, 2, 4, 5, 4))


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"attn_mask": torch.arange(35).view(5, 7) % 11 > 7}])
def test_attention_with_dropout_is_torchs_times_a_mask(options):
    def ours(*x):
        torch.manual_seed(1)
        return dk.attention(*x, dropout_p=0.4, **options)

    def theirs(query, key, value):
        return fn.scaled_dot_product_attention(query, key, identity, **options) * kept / 0.6 @ value

    inputs, identity = (randn(2, 3, 5, 4), *randn(2, 2, 3, 7, 4)), torch.eye(7).double().expand(2, 3, 7, 7)
    kept = ours(*inputs[:2], identity) != 0
    assert_same(ours, theirs, *inputs)


@pytest.mark.parametrize("dropout", [0.1, 0.5])
def test_attention_drops_weights_independently(dropout):
    zeros, identity = torch.zeros(4, 4, 256, 1), torch.eye(256).expand(4, 4, 256, 256)
    kept = torch.stack([dk.attention(zeros, zeros, identity, dropout_p=dropout) != 0 for _ in range(4)]).double()
    noise = (kept - (1 - dropout)) / (dropout * (1 - dropout)) ** 0.5
    pairs = [noise * noise.roll(1, axis) for axis in range(5)] + [noise * noise.roll((1, 1), (3, 4))]
    for x in (noise, *pairs):
        assert x.mean().abs() < 4 / x.numel() ** 0.5
    for axis in (3, 4):
        assert noise.sum(axis).var() == pytest.approx(256, rel=0.05)


def test_attention_exports_for_any_batch():
    net, x = Custom(lambda m, x: dk.attention(x, x, x)), randn(5, 2, 3, 4)
    program = torch.export.export(net, (x[:2],), dynamic_shapes=({0: torch.export.Dim("batch")},))
    torch.testing.assert_close(program.module()(x), net(x))


def test_attention_that_drops_every_weight():
    assert not dk.attention(*randn(3, 2, 5, 4), dropout_p=1).any()


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_attention_stores_no_scores(dropout):
    length = 2048
    with PeakBytes() as meter:
        three_orders(
            Case(partial(dk.attention, dropout_p=dropout), list(randn(3, 1, 1, length, 8))), "auto", torch.float32
        )
    assert meter.peak < length * length * 4 / 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": randn(2, 2, 7, 4), "value": randn(2, 2, 7, 4)}, "enable_gqa"),
        ({"key": randn(2, 4, 7, 5)}, "key must have shape"),
        ({"attn_mask": randn(5, 6)}, "attn_mask must broadcast"),
        ({"attn_mask": torch.ones(7, dtype=torch.long)}, "boolean or floating"),
        ({"dropout_p": 2}, "dropout_p"),
    ],
)
def test_bad_attention(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dk.attention(**{"query": randn(2, 4, 5, 4), "key": randn(2, 4, 7, 4), "value": randn(2, 4, 7, 4)} | change)


@pytest.mark.parametrize("rms", [False, True])
def test_layer_norm(rms):
    def theirs(x, weight, bias):
        return (fn.rms_norm if rms else fn.layer_norm)(x, (21,), eps=1e-3) * weight[:, None] + bias[:, None]

    assert_same(lambda *x: dk.task_layer_norm(*x, 1e-3, rms=rms), theirs, randn(2, 3, 21) + 5, *randn(2, 2, 21))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_activations_round_like_float32(function):
    sizes = torch.cat((torch.logspace(-20, 6, 2000), torch.linspace(0, 12, 5000)))
    x = torch.cat((sizes, -sizes)).requires_grad_()

    def orders(x):
        found = [dk.activation(x, function)]
        for _ in range(2):
            found += torch.autograd.grad(found[-1].sum(), x, create_graph=True, materialize_grads=True)
        return [each.double() for each in found]

    with dk.use_backend("reference"):
        expected = orders(x.double())
    torch.testing.assert_close(orders(x), expected, rtol=2e-6, atol=1e-6)
    small = (x.abs() < 1e-3) & (x != 0)
    torch.testing.assert_close(orders(x)[0][small], expected[0][small], rtol=1e-6, atol=0)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_activations_of_values_that_are_not_finite(function):
    x = torch.tensor([torch.nan, 1, 0 if function in ("gelu", "gelu_tanh", "silu") else -torch.inf])
    with dk.use_backend("reference"):
        expected = dk.activation(x, function)
    torch.testing.assert_close(dk.activation(x, function), expected, equal_nan=True)


@pytest.mark.parametrize(("dtype", "lowest"), [(torch.float32, -85), (torch.float64, -700)])
@pytest.mark.parametrize("function", ["sigmoid", "softplus"])
def test_a_tiny_activation_has_a_logarithm(function, dtype, lowest):
    x = torch.linspace(lowest, -40, 100, dtype=dtype, requires_grad=True)
    y = dk.activation(x, function).log()
    torch.testing.assert_close((y, *torch.autograd.grad(y.sum(), x)), (x, torch.ones_like(x)))


def test_a_max_pool_passes_over_minus_infinity():
    x, ones = torch.randn(1, 1, 3, 4, 4), torch.ones(1, 3)
    x[..., 0, 1] = x[..., 2:, 2:] = -torch.inf
    actual, _ = dk.task_norm(x, ones, ones, torch.stack((0 * ones, ones), 1), eps=1e-20, pool="max")
    torch.testing.assert_close(actual[0], fn.max_pool2d(x[0] + 1, 2))
