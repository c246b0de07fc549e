import pytest
import torch
from torch import nn
from torch.func import functional_call

from dcn_kernels.nn import GeneratedConv2d, GeneratedLinear

CASES = [
    (GeneratedLinear, nn.Linear, (5, 3), (5,)),
    (GeneratedLinear, nn.Linear, (5, 3, False), (4, 5)),
    (GeneratedConv2d, nn.Conv2d, (3, 5, 3, 1, 1), (3, 6, 5)),
    (GeneratedConv2d, nn.Conv2d, (4, 6, (2, 3), 2, 1, (2, 1), 2, False, "reflect"), (4, 7, 6)),
    (GeneratedConv2d, nn.Conv2d, (2, 3, 2, 1, "same", 1, 1, True, "circular"), (2, 4, 4)),
]


@pytest.mark.parametrize(("ours", "stock", "arguments", "shape"), CASES)
def test_each_task_is_the_stock_layer_with_unit_filters(ours, stock, arguments, shape):
    layer, template = ours(*arguments, code_size=4).double(), stock(*arguments)
    x, codes = torch.randn(3, 2, *shape).double(), torch.randn(3, 4).double()
    output = layer(x.flatten(0, 1), codes).unflatten(0, (3, 2))
    for task, code in enumerate(codes):
        rows = layer.to_weight(code).view(-1, *template.weight.shape[:2]).permute(1, 2, 0).flatten(1)
        weights = {"weight": (rows / rows.norm(dim=1, keepdim=True)).view(template.weight.shape)}
        if template.bias is not None:
            weights["bias"] = layer.to_bias(code)
        torch.testing.assert_close(output[task], functional_call(template, weights, x[task]))


@pytest.mark.parametrize("filters", ["unit", "plain", "gaussian"])
def test_twice_differentiable(filters):
    layer = GeneratedConv2d(2, 2, 2, code_size=3, filters=filters, dtype=torch.float64)

    def run(x, code):
        torch.manual_seed(1)
        return layer(x, code)

    inputs = torch.randn(2, 2, 2, 3).double().requires_grad_(), torch.randn(2, 3).double().requires_grad_()
    assert torch.autograd.gradcheck(run, inputs)
    assert torch.autograd.gradgradcheck(run, inputs)


def test_a_zero_filter_has_finite_derivatives():
    code = torch.zeros(1, 32, requires_grad=True)
    (first,) = torch.autograd.grad(GeneratedLinear(3, 2)(torch.ones(1, 3), code).sum(), code, create_graph=True)
    assert first.isfinite().all()
    assert torch.autograd.grad(first.sum(), code)[0].isfinite().all()


def test_gaussian_weights_are_sampled_only_in_training():
    layer, code = GeneratedLinear(4, 4, filters="gaussian"), torch.randn(2, 32)
    assert not torch.equal(layer.generate(code).weight, layer.generate(code).weight)
    torch.testing.assert_close(layer.eval().generate(code).weight.flatten(1), layer.to_weight(code))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GeneratedLinear(3, 2)(torch.ones(2, 3)), "needs a code"),
        (lambda: GeneratedLinear(3, 2)(torch.ones(2, 3), torch.ones(2, 4)), r"code must have shape \[tasks, 32\]"),
        (lambda: GeneratedLinear(3, 2)(torch.ones(3, 3), torch.ones(2, 32)), "batch of 2 tasks"),
        (lambda: GeneratedLinear(3, 2, filters="normal"), "filters must be"),
        (lambda: GeneratedConv2d(3, 2, 1, code_size=0), "code_size"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
