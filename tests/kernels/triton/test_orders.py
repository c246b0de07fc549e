"""Every kernel against the reference in all three orders: on the GPU, or else in the interpreter."""

import random
from functools import partial
from unittest import mock

import pytest
import torch

import dcn_kernels as dk
from dcn_kernels.backends.triton.tiles import TILES
from support.devices import DEVICE, GPU
from support.ops import AWKWARD, FUNCTIONS, MAKERS, SMALL, Case, assert_agree, dropout_case, make_case
from support.table import TABLE, table_case
from support.triton_cases import (
    attention_case,
    block_case,
    compare,
    conv_case,
    mix_case,
    norm_case,
    poisoned,
    random_case,
    route_case,
    split_among,
)

pytestmark = pytest.mark.usefixtures("kernels")

# On a GPU, nearly every seed is a new compilation.
SEEDS = [0, 1] if GPU else [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (3, 4, 5))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", MAKERS)
def test_random_shapes_strides_and_missing_gradients(name, seed):
    case = make_case(name, seed, AWKWARD[: 7 if name == "decoder_mix" and seed else None])
    with split_among((None, 3, 1)[seed % 3]):
        compare(case, seed=seed, strided=seed % 4 != 0, sparse=seed % 2 == 1)


@pytest.mark.parametrize("name", TABLE)
def test_the_table_of_cases(name):
    compare(table_case(name))


LARGER_THAN_A_TILE = {
    "grouped_linear": lambda: random_case(dk.grouped_linear, (3, 2, 23, 35), (3, 13, 35)),
    "decoder_mix": lambda: mix_case(1, 2, 66, 34, 65, 2),
    "capsule_route": lambda: route_case((2, 2, 35, 5, 5), 2, 1),
    "task_conv2d": lambda: conv_case((1, 3, 9, 9, 6), 66, 2, padding=1),
    "task_norm": lambda: norm_case((1, 5, 17, 9, 9), samples=4, activation="elu", pool="max_ceil"),
    "group norm": lambda: norm_case((2, 1, 21, 13, 13), activation="silu", group=3),
    "wide groups": lambda: norm_case((1, 2, 72, 5, 5), pool="mean", group=24),
    "tile_norm": lambda: random_case(dk.tile_norm, (2, 2, 40, 55), (2,), (2,), size=(9, 130)),
    "conv_relu_pool": lambda: block_case((2, 3, 4, 7, 9), 65, 3, pool="max"),
    "activation": lambda: random_case(dk.activation, (3, 700), function="silu"),
    "dropout_mask": lambda: dropout_case(3, 37, 41),
    "task_layer_norm": lambda: random_case(dk.task_layer_norm, (2, 19, 131), (2, 131), (2, 131)),
    "attention": lambda: attention_case((1, 2, 37, 66), (1, 35), 65, masked=True, is_causal=True, dropout_p=0.3),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LARGER_THAN_A_TILE)
def test_several_blocks_on_every_axis(name):
    torch.manual_seed(0)
    with split_among(2):
        compare(LARGER_THAN_A_TILE[name]())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["decoder_mix", "capsule_route", "task_conv2d", "task_norm"])
def test_every_tile(name):
    torch.manual_seed(0)
    case = route_case((1, 3, 5, 3, 2), 2, 1) if name == "capsule_route" else make_case(name, 0, SMALL)
    for tile in TILES[name]:
        with mock.patch.dict(TILES, {name: (tile,)}):
            compare(case)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_every_activation(function):
    compare(Case(partial(dk.activation, function=function, scale=1.5), [torch.linspace(-12, 12, 400).double()]))


@pytest.mark.parametrize("states", [1, 12])
def test_the_fewest_and_the_most_states(states):
    torch.manual_seed(0)
    compare(route_case((2, 2, 3, 2, 2), states, 1))
    case = random_case(dk.firing_strengths, (17, states if GPU else min(states, 7)))
    case.inputs[0].sigmoid_().round_(decimals=1)  # with exact zeros and ones
    compare(case)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=[] if GPU else pytest.mark.slow)])
@pytest.mark.parametrize("name", MAKERS)
def test_half_precision_storage(name, dtype):
    generator = torch.Generator().manual_seed(0)

    def exact_in_both(*shape):
        return torch.randn(shape, generator=generator).bfloat16().half().double()

    case = MAKERS[name](random.Random(4), SMALL, exact_in_both)
    if name == "task_norm":
        del case.inputs[3:]  # given moments bypass the kernel's own
    compare(case, dtype, 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize(
    ("shape", "window"),
    [((2, 3, 1, 9, 8), (3, 1, 1)), ((1, 2, 5, 9, 12), ((3, 4), (2, 1), (0, 2), (1, 2))), ((3, 5, 2, 4, 4), (1,))],
)
def test_patch_moments(shape, window, splits):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)) + 100
    with dk.use_backend("triton"), split_among(splits), poisoned():
        actual = dk.patch_moments(x.to(DEVICE), *window)
    with dk.use_backend("reference"):
        assert_agree([each.cpu().double() for each in actual], dk.patch_moments(x.double(), *window), 1e-5)


def test_a_second_order_gradient_through_layers():
    """Whole networks differ at their kinks, so the gradients are compared by their joint norm."""
    torch.manual_seed(0)
    decoder = dk.nn.Decoder(8, states=2, latent=(4, 4), hidden=(8, 4))
    net = torch.nn.Sequential(
        dk.nn.ConvBlock(
            torch.nn.Conv2d(1, 4, 3, padding=1), dk.nn.BatchNorm(4, per_task=False, activation="relu", pool="mean")
        ),
        dk.nn.DCNConv2d(4, 6, (1, 2), decoder=decoder),
        dk.nn.BatchNorm(6, per_task=True, activation="elu"),
    )
    x, results = torch.randn(3, 1, 4, 6), []
    for backend, device, dtype in (("triton", DEVICE, torch.float32), ("reference", "cpu", torch.float64)):
        parameters = list(net.to(device, dtype).parameters())
        with dk.use_backend(backend), poisoned():
            output = net[1:](dk.tasks.run(net[0], {}, x.to(device, dtype)[None])[0])  # which fuses the first block
            first = torch.autograd.grad(output.sin().sum(), parameters, create_graph=True)
            second = torch.autograd.grad(sum(each.square().sum() for each in first), parameters)
        results.append(torch.cat([each.flatten().cpu().double() for each in second]))
    assert (results[0] - results[1]).norm() < 1e-4 * results[1].norm()
