"""The C++ kernels against their references, in all three orders, under each instruction set."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import dcn_kernels as dk
from dcn_kernels.backends import cpu
from support.ops import AWKWARD, MAKERS, SMALL, Case, assert_agree, dropout_case, fixed_seeds, make_case, three_orders
from support.table import TABLE, table_case
from support.threads import threads

TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-4}


@pytest.fixture(autouse=True, params=cpu.native.instruction_sets())
def _instruction_set(request):
    previous = cpu.native.instruction_set()
    cpu.native.select_instruction_set(request.param)
    yield
    cpu.native.select_instruction_set(previous)


@pytest.fixture(autouse=True)
def _poisoned_outputs(monkeypatch):
    """An element that a kernel does not write stays NaN."""
    launch = cpu.launch

    def poisoned(call):
        for tensor in (call.output, *call.input_grads, None if call.order else call.saved):
            if tensor is not None:
                tensor.fill_(torch.nan)
        launch(call)

    monkeypatch.setattr(cpu, "launch", poisoned)


def check(case, dtype, **options):
    assert_agree(
        three_orders(case, "cpu", dtype, **options), three_orders(case, "reference", **options), TOLERANCE[dtype]
    )


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("name", MAKERS)
def test_random_shapes_and_strides(name, dtype):
    for seed in range(40):
        print(seed)
        case = make_case(name, seed, AWKWARD if seed % 5 else (1, 40, 64, 65, 83))
        if dtype == torch.float64 or seed % 5:  # among many values, some fall on the other side of a kink in float32
            check(case, dtype, seed=seed, strided=seed % 2 == 1, sparse=seed % 3 == 1)


@pytest.mark.parametrize("name", MAKERS)
def test_gradcheck(name):
    for seed in range(3):
        case = make_case(name, seed, SMALL)
        inputs = [x.requires_grad_() for x in case.inputs]
        with dk.use_backend("cpu"):
            assert gradcheck(case.function, inputs, fast_mode=True)
            assert gradgradcheck(case.function, inputs, fast_mode=True)


@pytest.mark.parametrize("name", TABLE)
def test_the_table_of_cases(name):
    check(table_case(name), torch.float64, strided=True)


def large_case(name, tasks):
    """Large enough to be threaded, and to take several blocks, chunks and panels."""

    def randn(*shape):
        return torch.randn(shape, dtype=torch.float64)

    images = randn(tasks, 3, 2, 37, 21)
    function, inputs = {
        "grouped_linear": lambda: (dk.grouped_linear, [randn(tasks, 7, 50, 33), randn(3, 20, 33)]),
        "decoder_mix": lambda: (
            dk.decoder_mix,
            [randn(tasks, 3, 40, 9), randn(21, 16, 9), randn(16), randn(tasks, 3, 16)],
        ),
        "shared_decoder_mix": lambda: (
            lambda hidden, *rest: dk.decoder_mix(hidden.expand(tasks, -1, -1, -1), *rest),
            [randn(1, 3, 40, 9), randn(21, 16, 9), randn(16), randn(tasks, 3, 16)],
        ),
        "capsule_route": lambda: (lambda x, w: dk.capsule_route(x, w, 3, 1, 1), [images, randn(2, 9, 4) / 30]),
        "pointwise_route": lambda: (
            lambda x, w: dk.capsule_route(x, w, 1),
            [randn(tasks, 600, 19, 1, 1), randn(19, 1, 2) / 90],
        ),
        "dropout_mask": lambda: (dropout_case().function, [randn(tasks, 301, 103)]),
        "firing_strengths": lambda: (dk.firing_strengths, [randn(tasks, 500, 4)]),
        "task_conv2d": lambda: (
            lambda *tensors: dk.task_conv2d(*tensors, padding=1),
            [randn(tasks, 2, 67, 19, 17), randn(tasks, 70, 67, 3, 3), randn(tasks, 70)],
        ),
        "winograd": lambda: (
            lambda *tensors: dk.task_conv2d(*tensors, padding=(0, 3)),
            [randn(tasks, 3, 64, 14, 9), randn(tasks, 64, 64, 3, 3), randn(tasks, 64)],
        ),
        "strided_conv": lambda: (lambda x, w: dk.task_conv2d(x, w, None, 2, 2), [images, randn(tasks, 9, 2, 5, 3)]),
        "task_linear": lambda: (dk.task_linear, [randn(tasks, 300, 70), randn(tasks, 130, 70), randn(tasks, 130)]),
        "task_norm": lambda: (
            lambda *tensors: dk.task_norm(*tensors, samples=5, activation="elu")[0],
            [randn(tasks, 9, 5, 37, 29), randn(tasks, 5), randn(tasks, 5)],
        ),
        "pooled_norm": lambda: (
            lambda *tensors: dk.task_norm(*tensors, samples=2, activation="relu", pool="max")[0],
            [randn(tasks, 3, 19, 37, 21), randn(tasks, 19), randn(tasks, 19)],
        ),
        "activation": lambda: (lambda x: dk.activation(x, "gelu"), [randn(tasks, 77, 201)]),
        "task_layer_norm": lambda: (dk.task_layer_norm, [randn(tasks, 301, 83), randn(tasks, 83), randn(tasks, 83)]),
        "attention": lambda: (
            lambda *tensors: dk.attention(*tensors, is_causal=tasks > 1, enable_gqa=True),
            [randn(tasks, 2, 301, 19), randn(tasks, 1, 277, 19), randn(tasks, 1, 277, 70)],
        ),
        "attention_dropout": lambda: (
            fixed_seeds()(lambda *tensors: dk.attention(*tensors, None, 0.3, tasks > 1, enable_gqa=True)),
            [randn(tasks, 2, 131, 19), randn(tasks, 1, 117, 19), randn(tasks, 1, 117, 10)],
        ),
        "wide_linear": lambda: (
            dk.task_linear,
            [randn(tasks, 4 * tasks, 608), randn(tasks, 530, 608), randn(tasks, 530)],
        ),
        # Two threads share its weight's gradient by rows of the input, and three by rows of the weight.
        "borderline_linear": lambda: (dk.task_linear, [randn(tasks, 230, 70), randn(tasks, 130, 70)]),
        "few_pixels": lambda: (
            lambda *tensors: dk.task_conv2d(*tensors, (1, tasks), (tasks, 1), (tasks, 1)),
            [randn(tasks, 3, 144, 3, 5), randn(tasks, 101, 144, 3, 3), randn(tasks, 101)],
        ),
        "whole_panels": lambda: (dk.task_conv2d, [randn(tasks, 2, 64, 6, 6), randn(tasks, 128, 64, 3, 3)]),
        "tile_norm": lambda: (
            lambda *tensors: dk.tile_norm(*tensors, (50, 101)),
            [randn(tasks, 5, 96, 90), randn(5), randn(5)],
        ),
        "conv_relu_pool": lambda: (
            lambda w, b: dk.conv_relu_pool(images, w, b, padding=1, pool="max_ceil"),
            [randn(tasks, 70, 2, 3, 3), randn(tasks, 70)],
        ),
    }[name]()
    return Case(function, inputs)


LARGE = [
    *MAKERS,
    "dropout_mask",
    "attention_dropout",
    "shared_decoder_mix",
    "pointwise_route",
    "winograd",
    "strided_conv",
    "pooled_norm",
]
LARGE += ["wide_linear", "borderline_linear", "few_pixels", "whole_panels"]


@pytest.mark.parametrize("name", LARGE)
def test_any_division_of_the_work_is_right_and_repeatable(name):
    for tasks, count in ((1, 2), (2, 5), (3, 2)):
        case = large_case(name, tasks)
        expected = three_orders(case, "reference")
        with threads(count):
            first, second = three_orders(case, "cpu"), three_orders(case, "cpu")
        assert_agree(first, expected, TOLERANCE[torch.float64])
        assert all(map(torch.equal, first, second))


@pytest.mark.parametrize(
    ("images", "outputs"),
    [
        # Every remainder by a tile's side, down and across.
        *(((4, 41, 12 + extra, 11 - extra), 35) for extra in range(4)),
        # Few tiles by several blocks of filters, and several chunks of tiles by several panels.
        ((4, 131, 7, 8), 75),
        ((11, 70, 7, 7), 67),
        ((9, 37, 14, 15), 150),
        ((40, 67, 3, 10), 69),
        # One block of filters, which the threads take whole for two tasks and divide for the third.
        ((7, 64, 8, 8), 32),
    ],
)
@pytest.mark.parametrize("shared", [False, True])
def test_winograd_on_ragged_tiles_and_blocks(images, outputs, shared):
    torch.manual_seed(0)
    filters = torch.randn(1 if shared else 3, outputs, images[1], 3, 3, dtype=torch.float64)
    case = Case(
        lambda x, w: dk.task_conv2d(x, w.expand(3, -1, -1, -1, -1), padding=1),
        [torch.randn(3, *images, dtype=torch.float64), filters],
    )
    expected = three_orders(case, "reference")
    with threads(2):
        assert_agree(three_orders(case, "cpu"), expected, TOLERANCE[torch.float64])
        assert_agree(three_orders(case, "cpu", torch.float32), expected, 1e-5)


def test_winograd_with_more_threads_than_tiles():
    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in ((1, 4, 130, 8, 8), (1, 16, 130, 3, 3))]
    case = Case(lambda x, w: dk.task_conv2d(x, w, padding=1), inputs)
    expected = three_orders(case, "reference")
    with threads(19):
        assert_agree(three_orders(case, "cpu"), expected, TOLERANCE[torch.float64])


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("window", [(3, 1, 1, 1), ((2, 3), (2, 1), (0, 2), (1, 2)), (1, 1, 0, 1)])
def test_patch_moments(window, dtype):
    x = torch.rand(2, 5, 3, 23, 19, dtype=torch.float64)
    with dk.use_backend("reference"):
        expected = dk.patch_moments(x, *window)
    with dk.use_backend("cpu"):
        actual = [each.double() for each in dk.patch_moments(x.to(dtype), *window)]
    assert_agree(actual, expected, 1e-12 if dtype == torch.float64 else 1e-6)


@pytest.mark.parametrize(
    ("x", "states", "window"),
    [
        ((2, 5, 40, 7, 7), 4, {"kernel_size": 3, "padding": 1}),
        ((1, 3, 16, 13, 30), 2, {"kernel_size": (5, 2), "stride": (2, 1), "padding": (2, 0), "dilation": (1, 3)}),
        ((3, 300, 19, 1, 1), 5, {"kernel_size": 1}),
        ((1, 2, 17, 9, 8), 3, {"kernel_size": 1, "stride": 2}),
    ],
)
@pytest.mark.parametrize("spread", [0.02, 0.5, 1.5, 2.5])
def test_routing_on_nodes_is_as_exact_as_on_the_values(x, states, window, spread):
    torch.manual_seed(0)
    x = torch.randn(x, dtype=torch.float64)
    x = x.relu() if states % 2 else x
    taps = torch.tensor(window["kernel_size"]).expand(2).prod()
    weight = torch.randn(x.shape[2], taps, states, dtype=torch.float64)
    weight *= spread / (weight.abs().max() * (x.max() - x.min()) / 2)
    case = Case(lambda x, weight: dk.capsule_route(x, weight, **window), [x, weight])
    expected = three_orders(case, "reference")
    for count in (1, 2):
        with threads(count):
            for got, want in zip(three_orders(case, "cpu", torch.float32), expected, strict=True):
                torch.testing.assert_close(got, want, rtol=0, atol=5e-5 * want.abs().max().item())


@pytest.mark.parametrize(
    ("images", "outputs", "kernel", "window"),
    [
        ((1, 64, 1, 1), 64, 3, {"padding": 1}),
        ((1, 32, 2, 2), 5, 3, {"padding": 1}),
        ((5, 48, 3, 3), 67, 3, {"padding": 1}),
        ((50, 32, 2, 3), 19, 3, {"padding": 1}),
        ((2, 32, 5, 4), 21, 3, {"padding": 2, "stride": 2, "dilation": 2}),
        ((2, 32, 2, 2), 50, 1, {"padding": 1}),
        ((5, 400, 1, 1), 333, 1, {}),
    ],
)
def test_small_maps_by_many_filters(images, outputs, kernel, window):
    torch.manual_seed(0)
    shapes = (3, *images), (3, outputs, images[1], kernel, kernel), (3, outputs)
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    for count, dtype in ((1, torch.float32), (7, torch.float64)):
        with threads(count):
            check(Case(lambda *tensors: dk.task_conv2d(*tensors, **window), inputs), dtype)


@pytest.mark.parametrize("thin", [1, 2, 3, 4])
@pytest.mark.parametrize("axis", ["rows", "inputs", "outputs"])
def test_linear_maps_with_one_small_size(axis, thin):
    sizes = [531, 141]
    sizes.insert(["rows", "inputs", "outputs"].index(axis), thin)
    rows, width, outputs = sizes
    for tasks, count, dtype in ((2, 1, torch.float32), (2, 5, torch.float64), (5, 2, torch.float32)):
        shapes = (tasks, rows, width), (tasks, outputs, width), (tasks, outputs)
        with threads(count):
            check(Case(dk.task_linear, [torch.randn(shape, dtype=torch.float64) for shape in shapes]), dtype)


def test_a_layer_norm_of_a_million_values_keeps_its_digits():
    x = 3 + 2 * torch.randn(1, 1, 1 << 20)
    expected = torch.nn.functional.layer_norm(x.double(), x.shape[2:])
    torch.testing.assert_close(dk.task_layer_norm(x).double(), expected, rtol=0, atol=5e-6)


def test_a_single_filter_that_is_channels_last():
    x, weight = torch.randn(1, 2, 5, 5, 3).movedim(-1, 2), torch.randn(1, 1, 3, 3, 3).movedim(-1, 2)
    check(Case(dk.task_conv2d, [x.double(), weight.double()]), torch.float64)


def test_tanh_is_odd_and_keeps_its_digits_from_tiny_to_huge():
    x = torch.logspace(-30, 30, 200_001)
    y = dk.activation(x, "tanh")
    assert y.max() == y[-1] == 1
    assert torch.equal(dk.activation(-x, "tanh"), -y)
    torch.testing.assert_close(y.double(), x.double().tanh(), rtol=3e-7, atol=0)


@pytest.mark.parametrize("quarters", [1, 2, 3, -5, 400])
def test_a_sine_and_its_slope_stay_within_one(quarters):
    x = (quarters * torch.pi / 2 + torch.linspace(-2e-3, 2e-3, 50_001)).requires_grad_()
    y = dk.activation(x, "sin")
    (slope,) = torch.autograd.grad(y.sum(), x)
    assert torch.maximum(y.abs(), slope.abs()).max() == 1
    torch.testing.assert_close((y, slope), (x.sin(), x.cos()), rtol=0, atol=2e-7)
