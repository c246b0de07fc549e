"""Passes of different ops in shared launches. On the GPU, or else in the interpreter, whose watch sees any race."""

import importlib
import warnings
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn

import dcn_kernels as dk
from dcn_kernels.ops.verdicts import KernelWarning
from dcn_meta import DCN, MAML
from dcn_meta.training.merged import Merged
from scripts.count_launches import Operators
from support.devices import DEVICE
from support.triton_cases import poisoned

pytestmark = pytest.mark.usefixtures("kernels")


def shared_launches():
    return dk.backends.fused("triton").shared_launches()


@contextmanager
def launches():
    """On the Triton backend. Gives a mock that counts them."""
    schedule = importlib.import_module("dcn_kernels.backends.triton.schedule")
    with dk.use_backend("triton"), poisoned(), mock.patch.object(schedule, "launch", wraps=schedule.launch) as launch:
        yield launch


def gradients_of(learner):
    return lambda *batch: list(torch.autograd.grad(learner.meta_loss(*batch), list(learner.parameters())))


def test_a_merged_meta_gradient_is_the_references():
    torch.manual_seed(0)
    decoder = dk.nn.Decoder(4, states=2, latent=(2, 2), hidden=(4, 3))
    first, second = dk.nn.DCNConv2d(3, 4, (1, 2), decoder=decoder), dk.nn.DCNLinear(4, 4, decoder=decoder)
    net = nn.Sequential(first, dk.nn.BatchNorm(4, per_task=True, activation="elu"), nn.Flatten(), second, nn.ReLU())
    learner = DCN(net, 1, 0.5, rates="log").to(DEVICE)
    batch = [torch.randn(2, 3, *shape, device=DEVICE) for shape in ((3, 1, 2), (4,)) * 2]
    with launches() as launch, shared_launches():
        actual = gradients_of(learner)(*batch)
    with dk.use_backend("reference"):
        expected = gradients_of(learner.double())(*(x.double() for x in batch))
    torch.testing.assert_close([x.double() for x in actual], expected, rtol=1e-3, atol=1e-5)
    chains = [chain for call in launch.call_args_list for chain in call.args[0]]
    assert len(chains) > launch.call_count
    assert any(len({each.kernel.module for each in chain}) == 4 for chain in chains)  # from routing to the tile's norm


def linear(x):
    return dk.task_linear(x, x)


def overwritten_input(x):
    y = linear(x)
    x.zero_()
    return [y]


def overwritten_operand(x):
    other = x.clone()
    y = linear(x) + other
    other.zero_()
    return [y]


def two_epilogues_of_one_result(x):
    y = linear(x)
    return [y, y.relu(), y + x]


def a_later_operand(x):
    y = linear(x)
    return [y + linear(y).relu()]


PROGRAMS = {
    "a row of epilogues": (lambda x: [torch.ops.aten.threshold_backward((x + linear(x)).relu() + x, x, 0)], 1, 0),
    "transposed alike": (lambda x: [linear(x).mT + x.mT], 1, 0),
    "another layout": (lambda x: [linear(x) + x.mT], 1, 1),
    "a broadcast": (lambda x: [linear(x) + x[0]], 1, 1),
    "a part": (lambda x: [linear(x)[1] + x[1]], 1, 1),
    "a factor": (lambda x: [torch.add(linear(x), x, alpha=2)], 1, 1),
    "a result and itself": (lambda x: [(y := linear(x)) + y], 1, 1),
    "side by side": (lambda x: [linear(x) + linear(x)], 1, 1),
    "a later operand": (a_later_operand, 2, 0),
    "two epilogues of one result": (two_epilogues_of_one_result, 1, 1),
    "an overwritten input": (overwritten_input, 1, 0),
    "an overwritten operand": (overwritten_operand, 1, 0),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_merged_operators_give_the_same_bits(name):
    program, expected_launches, additions = PROGRAMS[name]
    for dtype in (torch.float32, torch.float16):
        x = torch.randn(2, 3, 3, generator=torch.Generator().manual_seed(0)).to(DEVICE, dtype)
        x[0, 0, 0] = torch.nan
        with launches():
            expected = program(x.clone())
        copy = x.clone()
        with launches() as launch, Operators() as operators, shared_launches():
            actual = program(copy)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        assert (launch.call_count, operators.seen["aten.add.Tensor"]) == (expected_launches, additions)


class Foreign(nn.Identity):
    pass


@pytest.mark.parametrize("case", ["sound", "wrong", "raises", "foreign module", "foreign loss"])
def test_only_stock_code_is_merged_and_only_if_it_proves_itself(case):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Dropout(), Foreign() if case == "foreign module" else nn.Tanh())
    options = {"loss": lambda output, target: (output - target).square().mean()} if case == "foreign loss" else {}
    learner, batch = MAML(net, 1, 0.5, **options).to(DEVICE), torch.randn(4, 2, 5, 3, device=DEVICE)
    learner.replay = False
    merging, merged = (
        importlib.import_module("dcn_kernels.backends.triton.merging"),
        Merged(gradients_of(learner), learner),
    )
    epilogue = merging.Epilogue
    faults = {"wrong": lambda _, *tensors: epilogue(merging.RELU, *tensors), "raises": RuntimeError("ptxas failed")}
    with launches():
        expected = torch.manual_seed(1) and gradients_of(learner)(*batch)
        with (
            mock.patch.object(merging, "Epilogue", side_effect=faults.get(case, epilogue)) as used,
            warnings.catch_warnings(record=True) as warned,
        ):
            warnings.simplefilter("always")
            for _ in range(2):
                used.reset_mock()
                torch.testing.assert_close(torch.manual_seed(1) and merged(*batch), expected)
    assert used.called == (case == "sound")
    assert [each.category for each in warned] == [KernelWarning] * (case in faults)
