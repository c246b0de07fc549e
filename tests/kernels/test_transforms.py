"""The fused ops under torch.func and in forward mode equal the reference, to any order."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jacrev, vmap

import dcn_kernels as dk
from support.devices import DEVICE, DTYPE, TOLERANCE, full_precision, needs_fused  # noqa: F401
from support.ops import MAKERS, SMALL, assert_agree, make_case

pytestmark = [needs_fused, pytest.mark.parametrize("name", MAKERS)]


def scalar(function):
    return lambda *inputs: function(*inputs).sin().sum()


def gradient(function, count):
    return grad(scalar(function), tuple(range(count)))


def second_gradient(function, count):
    return gradient(lambda *inputs: torch.cat([g.flatten() for g in gradient(function, count)(*inputs)]) / 100, count)


def batch(x, dim=0, size=3):
    return torch.stack([x * (1 + index / 7) for index in range(size)], dim)


def looped(function, inputs, dims):
    """What vmap means, without vmap."""
    members = [[x if d is None else x.select(d, i) for x, d in zip(inputs, dims, strict=True)] for i in range(3)]
    return [torch.stack(column) for column in zip(*(function(*member) for member in members), strict=True)]


ORDERS = {
    "value": lambda function, _: lambda *inputs: (function(*inputs),),
    "gradient": gradient,
    "second gradient": second_gradient,
}


@pytest.mark.parametrize("order", ["gradient", "second gradient"])
def test_grad(name, order):
    case = make_case(name, 1, SMALL)
    inputs = [x.to(DEVICE, DTYPE).requires_grad_() for x in case.inputs]
    with dk.use_backend("reference"):
        expected = torch.autograd.grad(scalar(case.function)(*inputs), inputs, create_graph=True)
        if order == "second gradient":
            total = sum((each / 100).sin().sum() for each in expected)
            expected = torch.autograd.grad(total, inputs, materialize_grads=True)
    assert_agree(ORDERS[order](case.function, len(inputs))(*inputs), expected, TOLERANCE)


@pytest.mark.parametrize("order", ORDERS)
def test_vmap_over_each_input_and_over_all(name, order):
    case = make_case(name, 1, SMALL)
    count = len(case.inputs)
    function = ORDERS[order](case.function, count)
    for dims in [(0,) * count, *(tuple(-1 if i == only else None for i in range(count)) for only in range(count))]:
        inputs = [(x if d is None else batch(x, d)).to(DEVICE, DTYPE) for x, d in zip(case.inputs, dims, strict=True)]
        assert_agree(vmap(function, dims)(*inputs), looped(function, inputs, dims), TOLERANCE)


def test_gradient_of_a_vmapped_gradient(name):
    """The shape of MAML: an inner step under vmap, with both autograd and torch.func outside."""
    case = make_case(name, 2, SMALL)
    first, *rest = (x.to(DEVICE, DTYPE) for x in case.inputs)

    def adapted(x, *shared):
        return (case.function(x - 0.01 * grad(scalar(case.function))(x, *shared), *shared),)

    def outer(mapper):
        return lambda *inputs: mapper(inputs)[0]

    dims, inputs = (0, *[None] * len(rest)), [x.requires_grad_() for x in (batch(first), *rest)]
    mapped = outer(lambda tensors: vmap(adapted, dims)(*tensors))
    expected = torch.autograd.grad(scalar(outer(lambda tensors: looped(adapted, tensors, dims)))(*inputs), inputs)
    assert_agree(torch.autograd.grad(scalar(mapped)(*inputs), inputs), expected, TOLERANCE)
    assert_agree(gradient(mapped, len(inputs))(*inputs), expected, TOLERANCE)


def test_nested_vmap(name):
    case = make_case(name, 2, SMALL)
    first, *rest = (x.to(DEVICE, DTYPE) for x in case.inputs)
    function, stacked = (lambda x: case.function(x, *rest)), batch(batch(first), size=2)
    expected = torch.stack([torch.stack([function(x) for x in row]) for row in stacked])
    assert_agree([vmap(vmap(function))(stacked)], [expected], TOLERANCE)


def test_jacobian_and_hessian_by_reverse_mode(name):
    case = make_case(name, 2, SMALL)
    inputs = [x.to(DEVICE, DTYPE) for x in case.inputs]

    def function(scales):
        return case.function(*(x * s for x, s in zip(inputs, scales, strict=True))).flatten()[:2].sin()

    ones = inputs[0].new_ones(len(inputs))
    jacobian = torch.autograd.functional.jacobian
    with dk.use_backend("reference"):
        expected = jacobian(function, ones), jacobian(lambda s: jacobian(function, s, create_graph=True), ones)
    assert_agree([jacrev(function)(ones), jacrev(jacrev(function))(ones)], expected, TOLERANCE)


def assert_as_the_reference(compute):
    with dk.use_backend("reference"):
        expected = compute()
    assert_agree(compute(), expected, 10 * TOLERANCE)


def prepared(name, seed=1):
    case = make_case(name, seed, SMALL)
    return case.function, tuple(x.to(DEVICE, DTYPE).requires_grad_() for x in case.inputs)


def test_forward_mode(name):
    function, inputs = prepared(name)
    tangents = [torch.randn_like(x) for x in inputs]
    expected = torch.autograd.functional.jvp(function, inputs, tuple(tangents))[1]
    assert_agree([torch.func.jvp(function, inputs, tuple(tangents))[1]], [expected], TOLERANCE)
    for mode in (torch.enable_grad, torch.no_grad):
        with mode(), forward_ad.dual_level():
            output = function(*map(forward_ad.make_dual, inputs, tangents))
            assert_agree([forward_ad.unpack_dual(output).tangent], [expected], TOLERANCE)


def test_hessian_by_forward_mode(name):
    function, inputs = prepared(name, 2)

    def scaled(scales):
        return scalar(function)(*(x * s for x, s in zip(inputs, scales, strict=True)))

    ones = inputs[0].new_ones(len(inputs))
    assert_agree([torch.func.hessian(scaled)(ones)], [jacrev(jacrev(scaled))(ones)], 10 * TOLERANCE)


def test_tangents_that_enter_in_the_backward_pass(name):
    function, inputs = prepared(name)
    output = function(*inputs)
    primal, tangent = torch.randn(2, *output.shape).to(output)
    expected = torch.autograd.grad(output, inputs, tangent, retain_graph=True)
    with forward_ad.dual_level():
        grads = torch.autograd.grad(output, inputs, forward_ad.make_dual(primal, tangent))
        assert_agree([forward_ad.unpack_dual(each).tangent for each in grads], expected, TOLERANCE)


def test_batched_gradients(name):
    function, inputs = prepared(name)
    output = function(*inputs)
    grads = torch.randn(2, *output.shape).to(output)
    rows = [torch.autograd.grad(output, inputs, each, retain_graph=True) for each in grads]
    actual = torch.autograd.grad(output, inputs, grads, is_grads_batched=True)
    assert_agree(actual, [torch.stack(column) for column in zip(*rows, strict=True)], TOLERANCE)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_third_and_fourth_derivatives(name, seed):
    function, inputs = prepared(name, seed)

    def derivatives():
        total, found = scalar(function)(*inputs), []
        for _ in range(4):
            grads = torch.autograd.grad(total, inputs, create_graph=True, materialize_grads=True)
            total, found = sum((each / (1 + each.detach().norm())).sin().sum() for each in grads), [*found, *grads]
        return found

    assert_as_the_reference(derivatives)


def test_a_third_derivative_under_torch_func(name):
    function, inputs = prepared(name)
    third = gradient(lambda *tensors: second_gradient(function, len(inputs))(*tensors)[0], len(inputs))
    assert_as_the_reference(lambda: third(*inputs))
