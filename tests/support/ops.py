"""Seeded random cases for every op, and their values in all three orders. Every backend's tests use them."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from unittest import mock

import torch

import dcn_kernels as dk
from dcn_kernels.ops.dropout_mask import dropout_mask

AWKWARD = (1, 2, 3, 5, 7, 8, 9, 16, 17, 33)  # 1, primes, vector widths and one past them
SMALL = (1, 2, 3, 5)


@dataclass
class Case:
    """`function(*inputs)` is one tensor. `inputs` are float64, and each can be differentiated."""

    function: Callable
    inputs: list


def _window(rng):
    """Keywords for a random window, its kernel, and an image size that it fits."""
    kernel, stride, padding, dilation = (
        (rng.choice(each), rng.choice(each)) for each in ((1, 2, 3, 3), (1, 1, 2, 3), (0, 1, 1, 2), (1, 1, 2))
    )
    if rng.random() < 0.4:
        side = rng.choice((1, 3))
        kernel, stride, padding, dilation = (side, side), (1, 1), (side // 2, side // 2), (1, 1)
    size = [
        max(1, d * (k - 1) + 1 - 2 * p) + rng.randrange(6) for k, p, d in zip(kernel, padding, dilation, strict=True)
    ]
    return {"stride": stride, "padding": padding, "dilation": dilation}, kernel, size


def grouped_linear(rng, sizes, randn):
    leading = [rng.choice(SMALL) for _ in range(rng.randrange(4))]
    groups, width, outputs = (rng.choice(sizes) for _ in range(3))
    return Case(dk.grouped_linear, [randn(*leading, groups, width), randn(rng.choice(SMALL), outputs, width)])


def decoder_mix(rng, sizes, randn):
    tasks, positions = rng.choice(SMALL), rng.choice(SMALL[:3])
    groups, width, matrices, heads = (rng.choice(sizes) for _ in range(4))
    inputs = [randn(tasks, positions, groups, width), randn(matrices, heads, width), randn(heads)]
    return Case(partial(dk.decoder_mix, lambd=rng.choice((0.01, 0.5, 3.0))), [*inputs, randn(tasks, positions, heads)])


def capsule_route(rng, sizes, randn):
    window, kernel, size = _window(rng)
    channels, states = rng.choice(sizes), rng.choice((1, 2, 3, 4, 4, 5, 7))
    x = randn(rng.choice(SMALL[:3]), rng.choice(SMALL[:3]), channels, *size)
    weight = randn(channels, kernel[0] * kernel[1], states) / channels**0.5
    return Case(
        partial(dk.capsule_route, kernel_size=kernel, iterations=rng.choice((1, 2, 3, 3, 4)), **window), [x, weight]
    )


def firing_strengths(rng, sizes, randn):
    return Case(dk.firing_strengths, [randn(*(rng.choice(sizes) for _ in range(rng.randrange(3))), rng.randint(1, 6))])


def task_conv2d(rng, sizes, randn):
    window, kernel, size = _window(rng)
    tasks, channels, outputs = rng.choice(SMALL[:3]), rng.choice(sizes), rng.choice(sizes)
    inputs = [randn(tasks, rng.choice(SMALL[:3]), channels, *size), randn(tasks, outputs, channels, *kernel)]
    return Case(partial(dk.task_conv2d, **window), inputs + [randn(tasks, outputs)] * rng.randrange(2))


def task_linear(rng, sizes, randn):
    tasks, (samples, width, outputs) = rng.choice(SMALL), (rng.choice(sizes) for _ in range(3))
    inputs = [randn(tasks, samples, width), randn(tasks, outputs, width)]
    return Case(dk.task_linear, inputs + [randn(tasks, outputs)] * rng.randrange(2))


def task_norm(rng, sizes, randn):
    tasks, samples, channels = rng.choice(SMALL[:3]), rng.choice(SMALL), rng.choice(sizes)
    options = {
        "samples": rng.choice((None, rng.randint(1, samples))),
        "activation": rng.choice((None, "relu", "leaky_relu", "elu", "silu")),
        "pool": rng.choice((None, None, "mean", "max", "max_ceil")),
    }
    x = randn(tasks, samples, channels, rng.randint(2, 5), rng.randint(2, 5)) + 2
    inputs = [x, randn(tasks, channels), randn(tasks, channels)]
    if rng.random() < 0.25:
        inputs.append(randn(tasks, 2, channels).abs() + 0.5)
    options["group"] = rng.choice([size for size in range(1, channels + 1) if channels % size == 0]) ** rng.randrange(2)
    return Case(lambda *tensors: dk.task_norm(*tensors, **options)[0], inputs)


def tile_norm(rng, sizes, randn):
    positions, size = rng.choice(SMALL[:3]), rng.choice((None, (rng.choice(sizes), rng.choice(sizes))))
    tiles = randn(rng.choice(SMALL[:3]), positions, rng.choice(sizes) + 1, rng.choice(sizes[1:])) + 1
    return Case(partial(dk.tile_norm, size=size), [tiles, randn(positions), randn(positions)])


def conv_relu_pool(rng, sizes, randn):
    window, kernel, size = _window(rng)
    size = [each + step for each, step in zip(size, window["stride"], strict=True)]
    tasks, channels, outputs = rng.choice(SMALL[:3]), rng.choice(SMALL[:3]), rng.choice(sizes)
    x, pool = randn(tasks, rng.choice(SMALL[:3]), channels, *size), rng.choice(("mean", "max", "max_ceil", None))

    def function(weight, bias):
        return dk.conv_relu_pool(x.to(weight.device, weight.dtype), weight, bias, pool=pool, **window)

    return Case(function, [randn(tasks, outputs, channels, *kernel), randn(tasks, outputs)])


FUNCTIONS = ("relu", "leaky_relu", "gelu", "gelu_tanh", "silu", "tanh", "sigmoid", "sin", "elu", "softplus", "mish")


def activation(rng, sizes, randn):
    options = {"function": rng.choice(FUNCTIONS), "scale": rng.choice((1.0, 1.0, -2.5)), "negative_slope": 0.2}
    x = 2 * randn(*(rng.choice(sizes) for _ in range(rng.randint(1, 3))))
    inputs = [x, randn(*x.shape)] if rng.random() < 0.5 else [x]
    return Case(lambda x, factor=None: dk.activation(x, factor=factor, **options), inputs)


def task_layer_norm(rng, sizes, randn):
    tasks, rows, width = rng.choice(SMALL[:3]), rng.choice(sizes), 2 + rng.choice(sizes)
    inputs = [randn(tasks, rows, width) + 1, randn(tasks, width), randn(tasks, width)]
    return Case(partial(dk.task_layer_norm, rms=rng.random() < 0.3), inputs[: rng.choice((1, 2, 3, 3))])


def fixed_seeds():
    """Dropout then draws the same masks on every device and in every dtype."""

    def draw(_, shape, **placement):
        return (torch.arange(shape[0] * shape[1]).view(shape) * 101 % 256).to(**placement)

    return mock.patch.object(torch, "randint", draw)


def dropout_case(*shape):
    def function(x):
        with fixed_seeds():
            return x.sin() * dropout_mask(x, 0.3)

    return Case(function, [torch.randn(shape, dtype=torch.float64)])


def attention(rng, sizes, randn):
    batch, groups, sharing = (rng.choice(SMALL[:2]) for _ in range(3))
    queries, keys, width, value_width = (rng.choice(sizes) for _ in range(4))
    shape = [rng.choice((1, size)) for size in (batch, groups * sharing, queries)]
    mask = rng.choice((None, None, randn(*shape, keys), randn(*shape, keys) > -0.5))
    options = {"is_causal": rng.random() < 0.4, "scale": rng.choice((None, 0.3)), "enable_gqa": True}

    def function(query, key, value):
        return dk.attention(query, key, value, None if mask is None else mask.to(query.device), **options)

    query = randn(batch, groups * sharing, queries, width)
    return Case(function, [query, randn(batch, groups, keys, width), randn(batch, groups, keys, value_width)])


MAKERS = {
    maker.__name__: maker
    for maker in (
        grouped_linear,
        decoder_mix,
        capsule_route,
        firing_strengths,
        task_conv2d,
        task_linear,
        task_norm,
        tile_norm,
        conv_relu_pool,
        activation,
        task_layer_norm,
        attention,
    )
}


def make_case(name, seed, sizes=AWKWARD):
    generator = torch.Generator().manual_seed(seed)
    return MAKERS[name](
        random.Random(seed), sizes, lambda *shape: torch.randn(shape, dtype=torch.float64, generator=generator)
    )


def restride(x, rng):
    """A tensor like `x` that is transposed, sliced, channels last or expanded. Only the last changes its values."""
    kind = rng.choice(("contiguous", "transposed", "sliced", "tasks sliced", "channels last", "expanded", "constant"))
    if kind == "transposed" or (kind == "channels last" and x.dim() == 5):
        order = rng.sample(range(x.dim()), x.dim()) if kind == "transposed" else [0, 1, 3, 4, 2]
        return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.dim())])
    if kind == "sliced":
        return torch.stack((x * torch.nan, x), -1)[..., 1]
    if kind == "tasks sliced":
        return torch.stack((x * torch.nan, x), 1)[:, 1]
    if kind == "expanded":
        return x[:1].expand_as(x)
    if kind == "constant" and x.dim() == 2:
        return x[:, :1].expand_as(x)
    return x


def three_orders(case, backend, dtype=torch.float64, device="cpu", seed=0, strided=False, sparse=False):
    """The output, the gradients and the second-order gradients, as float64 on the CPU.

    `strided` gives random layouts to the inputs and to the incoming gradients of both orders. `sparse` leaves random
    inputs without a gradient and random gradients without a tangent.
    """
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)

    def prepare(x):
        x = x.to(device, dtype)
        return (restride(x, rng) if strided else x).detach()

    def noise(like):
        return prepare(torch.randn(like.shape, dtype=torch.float64, generator=generator))

    def some(items):
        return sorted(rng.sample(range(len(items)), rng.randint(1, len(items)))) if sparse else range(len(items))

    inputs = [prepare(x) for x in case.inputs]
    leaves = [inputs[index].requires_grad_() for index in some(inputs)]
    with dk.use_backend(backend):
        output = case.function(*inputs)
    grad = noise(output).requires_grad_()
    first = torch.autograd.grad(output, leaves, grad, create_graph=True)
    used = [first[index] for index in some(first)]
    second = torch.autograd.grad(used, [*leaves, grad], [noise(each) for each in used], materialize_grads=True)
    return [each.detach().to("cpu", torch.float64) for each in (output, *first, *second)]


def assert_agree(actual, expected, tolerance):
    """Each tensor's largest error is within `tolerance` of its own scale, or of 1 if that is larger."""
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        scale = max(1.0, want.abs().max().item())
        torch.testing.assert_close(got, want, rtol=0, atol=tolerance * scale, msg=lambda m, i=index: f"tensor {i}: {m}")
