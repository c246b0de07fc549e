"""What goes wrong with kernels besides their formulas. On the GPU, or else in the interpreter."""

import importlib
import itertools
from functools import partial
from unittest import mock

import pytest
import torch

import dcn_kernels as dk
from dcn_kernels.ops import op
from dcn_kernels.ops.task_norm import activate_and_pool
from support.devices import DEVICE, GPU
from support.ops import Case, assert_agree, three_orders
from support.triton_cases import (
    block_case,
    compare,
    conv_case,
    mix_case,
    norm_case,
    random_case,
    route_case,
    split_among,
)

pytestmark = pytest.mark.usefixtures("kernels")

THREE_TASKS = {
    "grouped_linear": lambda: random_case(dk.grouped_linear, (3, 1, 2, 3), (2, 2, 3)),
    "decoder_mix": lambda: mix_case(3, 1, 2, 3, 2, 2),
    "capsule_route": lambda: route_case((3, 2, 2, 2, 1), 2, 1),
    "firing_strengths": lambda: random_case(dk.firing_strengths, (3, 2)),
    "task_conv2d": lambda: conv_case((3, 1, 2, 3, 3), 2, 2),
    "task_norm": lambda: norm_case((3, 2, 2, 2, 2), pool="mean"),
    "tile_norm": lambda: random_case(dk.tile_norm, (3, 1, 2, 3), (1,), (1,), size=(3, 2)),
    "conv_relu_pool": lambda: block_case((3, 1, 1, 3, 3), 2, 3),
}


def on_device(case):
    return [x.to(DEVICE, torch.float32).requires_grad_() for x in case.inputs]


@pytest.mark.parametrize("name", THREE_TASKS)
def test_nothing_read_is_changed_and_a_repeat_is_identical(name):
    case = THREE_TASKS[name]()
    inputs = on_device(case)
    with dk.use_backend("triton"):
        output = case.function(*inputs)
    grad, tangents = torch.randn_like(output, requires_grad=True), [torch.randn_like(x) for x in inputs]
    read = [*inputs, output, grad, *tangents]
    copies, runs = [x.detach().clone() for x in read], []
    for _ in range(2):
        first = torch.autograd.grad(output, inputs, grad, create_graph=True)
        runs.append([*first, *torch.autograd.grad(first, [*inputs, grad], tangents, True, materialize_grads=True)])
    assert all(map(torch.equal, read, copies))
    assert all(map(torch.equal, *runs))


@pytest.mark.parametrize("zeroed", [0, 1])
def test_routing_at_a_zero_norm(zeroed):
    case = route_case((2, 2, 3, 2, 2), 3, 1)
    case.inputs[zeroed].zero_()
    compare(case)


def test_routing_does_not_overflow():
    torch.manual_seed(0)
    case = random_case(dk.capsule_route, (2, 2, 3, 2, 2), (3, 1, 4), kernel_size=1)
    case.inputs[0] *= 1e4
    compare(case)


@pytest.mark.parametrize("value", [0.0, 0.7])
def test_constant_channels_and_tiles(value):
    torch.manual_seed(0)
    for case in (norm_case((2, 3, 2, 3, 3), activation="elu"), random_case(dk.tile_norm, (2, 2, 3, 5), (2,), (2,))):
        case.inputs[0].fill_(value)
        compare(case)


@pytest.mark.parametrize("splits", [1, 3])
def test_a_large_mean_does_not_cancel_the_variance(splits):
    x = torch.randn(1, 64, 2, 4, 4, generator=torch.Generator().manual_seed(0)) + 1e4
    x[0, 0, :, 0, 0] = 1e4 - 30
    ones = torch.ones(1, 2, device=DEVICE)
    with dk.use_backend("triton"), split_among(splits):
        _, moments = dk.task_norm(x.to(DEVICE), ones, ones)
    variance, mean = torch.var_mean(x.double(), (1, 3, 4), correction=0)
    torch.testing.assert_close(moments.cpu().double(), torch.stack((mean, variance), 1), rtol=2e-6, atol=0)


@pytest.mark.parametrize("pool", ["max", "max_ceil"])
def test_a_tie_in_a_max_pool_goes_to_the_first(pool):
    torch.manual_seed(0)
    case = norm_case((2, 2, 3, 5, 5), pool=pool)
    case.inputs[0].sign_()
    compare(case)
    images = torch.rand(1, 2, 2, 5, 5).round()
    images[:, :, 1] = 1 - images[:, :, 0]  # equal filters then tie everywhere, with different patches
    function = lambda weight, bias: dk.conv_relu_pool(images.to(weight), weight, bias, pool=pool)  # noqa: E731
    compare(Case(function, [torch.ones(1, 3, 2, 1, 1), torch.ones(1, 3)]))


@pytest.mark.parametrize("name", [*THREE_TASKS, "relu and max pool"])
def test_nan_reaches_the_output(name):
    case = THREE_TASKS.get(name, lambda: norm_case((1, 2, 2, 2, 2), samples=1, activation="relu", pool="max"))()
    case.inputs[0].view(-1)[-1] = torch.nan
    with dk.use_backend("triton"):
        actual = case.function(*on_device(case))
    with dk.use_backend("reference"):
        expected = case.function(*case.inputs)
    assert expected.isnan().any()
    assert actual.isnan().cpu()[expected.isnan()].all()


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("pool", ["max", "mean"])
def test_a_pool_with_no_norm_takes_a_mask_of_minus_infinity(pool):
    def masked(x):
        return activate_and_pool(x.masked_fill(x < -0.5, -torch.inf), "relu", pool, 0)

    compare(random_case(masked, (2, 2, 3, 4, 4)))


@pytest.mark.parametrize("half", [0, 1], ids=["half activations", "half weights"])
@pytest.mark.parametrize("name", THREE_TASKS)
def test_autocast_with_mixed_dtypes(name, half):
    torch.manual_seed(0)
    case = THREE_TASKS[name]()
    case.inputs[:] = [x.bfloat16().double() for x in case.inputs]

    def mixed(*inputs):
        inputs = [x.bfloat16() if min(index, 1) == half else x for index, x in enumerate(inputs)]
        with torch.autocast(DEVICE, torch.bfloat16):
            return case.function(*inputs).float()

    actual = three_orders(Case(mixed, case.inputs), "triton", torch.float32, DEVICE)
    assert_agree(actual, three_orders(case, "reference"), 4 * torch.finfo(torch.bfloat16).eps)


def test_no_tasks():
    x, weight = torch.zeros(0, 2, 3, 4, 4, device=DEVICE), torch.zeros(3, 1, 2, device=DEVICE, requires_grad=True)
    with dk.use_backend("triton"):
        state = dk.capsule_route(x, weight, 1)
    assert state.shape == (0, 1, 2)
    assert not torch.autograd.grad(state.sum(), weight)[0].any()


def test_float64_is_refused():
    with dk.use_backend("triton"), pytest.raises(ValueError, match="float64"):
        dk.firing_strengths(torch.rand(2, 2, dtype=torch.float64, device=DEVICE))


def test_it_describes_itself():
    assert dk.backend_info()["triton"].startswith("available: Triton ")


@pytest.mark.parametrize("size", [(1, 1), (1, 7), (3, 1), (2, 40), (5, 4)])
def test_resizes_to_and_from_one_value(size):
    torch.manual_seed(0)
    for shape in ((1, 2, 5, 4), (2, 1, 1, 6)):
        compare(random_case(partial(dk.tile_norm, size=size), shape, shape[1:2], shape[1:2]))


@pytest.mark.slow
@pytest.mark.parametrize("name", THREE_TASKS)
def test_a_task_past_2_to_the_31_elements(name):
    """Tasks are read 2**30 elements apart, in a buffer that is otherwise untouched."""
    buffer, starts = torch.empty(2**31 + 2**16, dtype=torch.float16, device=DEVICE), itertools.count(0, 256)
    case, dense = THREE_TASKS[name](), op._dense

    def far_apart(tensor, per_task):
        tensor = dense(tensor, per_task)
        if tensor is None or not per_task:
            return tensor
        return buffer.as_strided(tensor.shape, (2**30, *tensor.stride()[1:]), next(starts)).copy_(tensor)

    expected = three_orders(case, "triton", torch.float16, DEVICE)
    with mock.patch.object(op, "_dense", far_apart):
        assert_agree(three_orders(case, "triton", torch.float16, DEVICE), expected, 2**-10)


def test_too_many_pixels_in_a_task_are_refused():
    x, weight = torch.zeros(1, 1, 1, 1, 1, device=DEVICE), torch.zeros(1, 1, 1, device=DEVICE)
    with dk.use_backend("triton"), pytest.raises(ValueError, match=r"2\*\*30 pixels"):
        dk.capsule_route(x, weight, 1, padding=2**15)


def test_every_launch_is_under_a_device_guard():
    joining, guard, active = importlib.import_module("dcn_kernels.backends.triton.joining"), mock.MagicMock(), []
    entered, kernel = guard.return_value, mock.MagicMock()
    kernel.__getitem__.return_value = lambda *_: active.append(
        entered.__enter__.call_count - entered.__exit__.call_count
    )
    state = torch.rand(2, 2, device=DEVICE)
    with (
        mock.patch("torch.cuda.device_of", guard),
        mock.patch.object(joining, "_joined", return_value=kernel),
        dk.use_backend("triton"),
    ):
        dk.firing_strengths(state)
    assert active == [1]
    assert guard.call_args.args[0].data_ptr() == state.data_ptr()


@pytest.mark.skipif(GPU, reason="only the interpreter is watched")
def test_the_watch_on_the_interpreter_sees_a_missing_barrier():
    no_barriers = mock.patch("triton.runtime.interpreter.InterpreterBuilder.create_barrier")
    with no_barriers, pytest.raises(AssertionError, match="no barrier"):
        compare(norm_case((1, 2, 2, 2, 2)))
