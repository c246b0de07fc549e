"""The fused ops under torch.func equal the reference under it, and what they cannot do raises."""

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


def test_forward_mode_raises(name):
    case = make_case(name, 1, SMALL)
    inputs = tuple(x.to(DEVICE, DTYPE) for x in case.inputs)
    with pytest.raises(NotImplementedError, match="reverse mode"):
        torch.func.jvp(case.function, inputs, inputs)
    for mode in (torch.enable_grad, torch.no_grad):
        with mode(), forward_ad.dual_level(), pytest.raises(NotImplementedError, match="reverse mode"):
            case.function(*(forward_ad.make_dual(x, x) for x in inputs))


def test_a_third_derivative_raises(name):
    case = make_case(name, 1, SMALL)
    count, inputs = len(case.inputs), [x.to(DEVICE, DTYPE) for x in case.inputs]
    with pytest.raises(NotImplementedError, match="two derivatives"):
        gradient(lambda *tensors: second_gradient(case.function, count)(*tensors)[0], count)(*inputs)
