"""Cases for the Triton kernels. `MODELS` and `IMAGES` have real sizes, and launch every kernel with every tile."""

import importlib
import pkgutil
from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch

import dcn_kernels as dk
from dcn_kernels.ops import verdicts
from support.devices import DEVICE
from support.ops import Case, assert_agree, dropout_case, fixed_seeds, three_orders

TRUSTED = verdicts.trusted


def trust_every_kernel():
    """Or the reference would stand in for a faulty kernel, and hide it from the tests."""
    verdicts.trusted = lambda *_: True


def backend_modules():
    package = dk.backends.fused("triton")
    return [
        importlib.import_module(f"{package.__name__}.{each.name}") for each in pkgutil.iter_modules(package.__path__)
    ]


def random_case(function, /, *shapes, **options):
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    return Case(partial(function, **options), inputs)


def route_case(x, states, kernel):
    case = random_case(dk.capsule_route, x, (x[2], kernel**2, states), kernel_size=kernel, padding=kernel // 2)
    case.inputs[1] /= x[2] * x[1] * x[3] * x[4]  # or the squash saturates
    return case


def norm_case(x, **options):
    return random_case(lambda *tensors: dk.task_norm(*tensors, **options)[0], x, (x[0], x[2]), (x[0], x[2]))


def conv_case(x, outputs, kernel, **options):
    return random_case(dk.task_conv2d, x, (x[0], outputs, x[2], kernel, kernel), (x[0], outputs), **options)


def block_case(x, outputs, kernel, **options):
    images = torch.rand(x).bfloat16().half()  # exact in every dtype

    def function(weight, bias):
        return dk.conv_relu_pool(images.to(weight), weight, bias, padding=1, **options)

    return random_case(function, (x[0], outputs, x[2], kernel, kernel), (x[0], outputs))


def mix_case(tasks, positions, groups, width, matrices, heads):
    shapes = (tasks, positions, groups, width), (matrices, heads, width), (heads,), (tasks, positions, heads)
    return random_case(dk.decoder_mix, *shapes)


def attention_case(query, keys, value_width, masked=False, **options):
    mask = torch.rand(query[0], 1, 1, keys[1]) > 0.2 if masked else None

    def function(*tensors):
        with fixed_seeds():
            return dk.attention(*tensors, mask.to(tensors[0].device) if masked else None, enable_gqa=True, **options)

    return random_case(function, query, (query[0], *keys, query[3]), (query[0], *keys, value_width))


MODELS = {
    "activation gelu": lambda: random_case(dk.activation, (8, 128, 512), function="gelu"),
    "activation gated": lambda: random_case(lambda x, up: dk.activation(x, "silu", factor=up), *[(8, 128, 500)] * 2),
    "activation sine": lambda: random_case(dk.activation, (8, 128, 128), function="sin", scale=30),
    "activation elu": lambda: random_case(dk.activation, (8, 128, 128), function="elu"),
    "activation softplus": lambda: random_case(dk.activation, (8, 128, 128), function="softplus"),
    "task_layer_norm transformer": lambda: random_case(dk.task_layer_norm, (4, 512, 128), (4, 128), (4, 128)),
    "attention causal": lambda: attention_case((4, 4, 128, 32), (4, 128), 32, is_causal=True),
    "attention masked": lambda: attention_case((2, 4, 77, 128), (2, 90), 128, masked=True, dropout_p=0.1),
    "dropout_mask": lambda: dropout_case(4, 512, 128),
    "grouped_linear dcn4": lambda: random_case(dk.grouped_linear, (32, 18, 32, 32), (2, 16, 32)),
    "decoder_mix dcn4": lambda: mix_case(32, 9, 64, 16, 64, 16),
    "decoder_mix miniimagenet": lambda: mix_case(8, 9, 96, 64, 96, 16),
    "decoder_mix one block wide": lambda: mix_case(8, 9, 64, 32, 64, 4),
    "decoder_mix narrow": lambda: mix_case(25, 1, 20, 8, 10, 4),
    "capsule_route dcn4": lambda: route_case((32, 5, 64, 7, 7), 4, 3),
    "capsule_route sinusoid": lambda: route_case((25, 5, 40, 1, 1), 2, 1),
    "capsule_route one task": lambda: route_case((1, 16, 3, 32, 32), 3, 3),
    "capsule_route 7 states": lambda: route_case((2, 5, 16, 4, 4), 7, 1),
    "capsule_route 12 states": lambda: route_case((2, 5, 16, 4, 4), 12, 1),
    "firing_strengths dcn4": lambda: random_case(dk.firing_strengths, (32, 9, 4)),
    "task_conv2d dcn4": lambda: conv_case((32, 5, 64, 7, 7), 64, 3, padding=1),
    "task_conv2d strided": lambda: conv_case((1, 16, 16, 15, 15), 16, 3, stride=2),
    "task_linear dcn4": lambda: random_case(dk.task_linear, (32, 5, 64), (32, 5, 64), (32, 5)),
    "task_norm dcn4": lambda: norm_case((32, 5, 64, 7, 7), activation="relu"),
    "task_norm leaky": lambda: norm_case((4, 5, 32, 8, 8), activation="leaky_relu", negative_slope=0.1, pool="max"),
    "task_norm wide groups": lambda: norm_case((8, 1, 96, 8, 8), activation="silu", group=24),
    "task_norm hidden": lambda: norm_case((1, 4096, 16, 1, 1), activation="elu"),
    "task_norm max pool": lambda: norm_case((8, 5, 64, 7, 7), samples=2, activation="relu", pool="max_ceil"),
    "task_norm mean pool": lambda: norm_case((8, 5, 64, 7, 7), activation="relu", pool="mean"),
    "tile_norm resized": lambda: random_case(dk.tile_norm, (8, 9, 64, 64), (9,), (9,), size=(35, 80)),
    "conv_relu_pool dcn4": lambda: block_case((1, 160, 1, 28, 28), 64, 3, pool="mean"),
    "conv_relu_pool no pool": lambda: block_case((1, 160, 1, 28, 28), 64, 3, pool=None),
    "conv_relu_pool colour": lambda: block_case((2, 5, 3, 21, 21), 32, 5, pool="max"),
}

IMAGES = {"patch_moments dcn4": ((1, 160, 1, 28, 28), 3), "patch_moments colour": ((2, 5, 3, 21, 21), 5)}


@contextmanager
def poisoned():
    """In its deterministic mode torch fills every new tensor with NaN, so an element that no kernel wrote shows."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@contextmanager
def split_among(count):
    """Force how many programs share each sum, unless `count` is None. Any number gives the same result."""
    with ExitStack() as stack:
        for module in backend_modules():
            if count is not None and hasattr(module, "count_splits"):
                stack.enter_context(mock.patch.object(module, "count_splits", return_value=count))
        yield


def compare(case, dtype=torch.float32, tolerance=2e-5, **options):
    """The kernels agree with the reference, run in float64 on the same rounded inputs, in all three orders."""
    case = Case(case.function, [x.to(dtype).double() for x in case.inputs])
    with poisoned():
        actual = three_orders(case, "triton", dtype, DEVICE, **options)
    assert_agree(actual, three_orders(case, "reference", **options), tolerance)
