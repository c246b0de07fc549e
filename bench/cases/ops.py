"""Every public op, at each order and size. A size is the number of tasks, then the other arguments of its maker."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import dcn_kernels as dk
from bench.case import Case, processor_sides
from bench.cases.orders import KINKED, ORDERS, Problem, both_backends, images, in_parts, leaf


def _of(op: Callable[..., Tensor], *leaves: Tensor) -> Problem:
    return Problem(partial(op, *leaves), leaves)


def _filters(tasks: int, outputs: int, channels: int, kernel: int) -> Tensor:
    weight = torch.randn(tasks, kernel, kernel, outputs, channels) / (kernel * channels**0.5)
    return weight.permute(0, 3, 4, 1, 2).requires_grad_()


def grouped_linear(tasks: int, positions: int, groups: int, width: int, matrices: int, outputs: int) -> Problem:
    return _of(dk.grouped_linear, leaf(tasks, positions, groups, width), leaf(matrices, outputs, width))


def decoder_mix(tasks: int, positions: int, groups: int, width: int, matrices: int, heads: int) -> Problem:
    hidden, weight = leaf(tasks, positions, groups, width), leaf(matrices, heads, width, scale=width**-0.5)
    return _of(dk.decoder_mix, hidden, weight, leaf(heads), leaf(tasks, positions, heads))


def capsule_route(tasks: int, samples: int, channels: int, side: int, kernel: int, states: int) -> Problem:
    weight = leaf(channels, kernel**2, states, scale=(samples * channels * side**2) ** -0.5)
    route = partial(dk.capsule_route, kernel_size=kernel, padding=kernel // 2)
    return _of(route, images(tasks, samples, channels, side, side), weight)


def firing_strengths(tasks: int, positions: int, states: int) -> Problem:
    return _of(dk.firing_strengths, torch.rand(tasks, positions, states, requires_grad=True))


def task_conv2d(tasks: int, samples: int, channels: int, side: int, kernel: int, outputs: int) -> Problem:
    x, weight = images(tasks, samples, channels, side, side), _filters(tasks, outputs, channels, kernel)
    return _of(partial(dk.task_conv2d, padding=kernel // 2), x, weight)


def task_linear(tasks: int, samples: int, width: int, outputs: int) -> Problem:
    return _of(dk.task_linear, leaf(tasks, samples, width), leaf(tasks, outputs, width))


def task_norm(tasks: int, samples: int, channels: int, side: int) -> Problem:
    x, weight, bias = images(tasks, samples, channels, side, side), leaf(tasks, channels), leaf(tasks, channels)
    return _of(lambda *inputs: dk.task_norm(*inputs, activation="relu")[0], x, weight, bias)


def tile_norm(tasks: int, positions: int, tile: int, rows: int, columns: int) -> Problem:
    tiles = leaf(tasks, positions, tile, tile)
    return _of(partial(dk.tile_norm, size=(rows, columns)), tiles, leaf(positions), leaf(positions))


def conv_relu_pool(tasks: int, samples: int, channels: int, side: int, kernel: int, outputs: int) -> Problem:
    block = partial(dk.conv_relu_pool, images(tasks, samples, channels, side, side).detach(), padding=kernel // 2)
    return _of(block, _filters(tasks, outputs, channels, kernel), leaf(tasks, outputs))


def patch_moments(tasks: int, samples: int, channels: int, side: int, kernel: int) -> Problem:
    x = images(tasks, samples, channels, side, side).detach()

    def moments() -> Tensor:
        mean, covariance = dk.patch_moments(x, kernel, padding=kernel // 2)
        return torch.cat((mean[:, None], covariance), 1)

    return Problem(moments, ())


def activation(tasks: int, rows: int, width: int) -> Problem:
    return _of(partial(dk.activation, function="gelu"), leaf(tasks, rows, width))


def task_layer_norm(tasks: int, rows: int, width: int) -> Problem:
    return _of(dk.task_layer_norm, leaf(tasks, rows, width), leaf(tasks, width), leaf(tasks, width))


def attention(batch: int, heads: int, length: int, width: int) -> Problem:
    return _of(partial(dk.attention, is_causal=True), *(leaf(batch, heads, length, width) for _ in range(3)))


def _conv_products(tasks: int, samples: int, channels: int, side: int, kernel: int, outputs: int) -> int:
    return tasks * samples * channels * side**2 * kernel**2 * outputs


def _all_products(*size: int) -> int:
    return math.prod(size)


class Op(NamedTuple):
    make: Callable[..., Problem]
    small: tuple[int, ...]
    sinusoid: tuple[int, ...] | None
    typical: tuple[int, ...]
    """As in DCN4, or else in the benchmark's transformers."""
    odd: tuple[int, ...]
    products: Callable[..., int] | None = None
    """The multiply-adds of the forward pass."""
    passes: tuple[int, ...] = (1, 3, 7)
    """For each order that the op has, how many contractions of that size autograd makes."""
    tolerance: float = 1e-3
    large: bool = True
    """Whether it has work enough at that size for threads and instruction sets to matter."""

    def sizes(self) -> dict[str, tuple[int, ...]]:
        sizes = {"small": self.small, "sinusoid": self.sinusoid, "typical": self.typical, "odd": self.odd}
        sizes["tenfold"] = (10 * self.typical[0], *self.typical[1:])
        return {name: size for name, size in sizes.items() if size}


# fmt: off
OPS = (
    Op(decoder_mix, (2, 1, 8, 4, 8, 4), (25, 1, 40, 8, 40, 4), (32, 9, 64, 16, 64, 16), (13, 5, 37, 11, 29, 8),
       _all_products, (1, 3, 9), KINKED),
    Op(capsule_route, (2, 2, 8, 4, 3, 2), (25, 5, 40, 1, 1, 2), (32, 5, 64, 7, 3, 4), (7, 3, 37, 11, 3, 3)),
    Op(grouped_linear, (2, 1, 4, 4, 2, 4), (25, 2, 10, 10, 4, 8), (32, 18, 32, 32, 2, 16), (13, 7, 19, 23, 3, 11),
       _all_products),
    Op(firing_strengths, (2, 1, 2), (25, 1, 2), (32, 9, 4), (13, 25, 5), large=False),
    Op(tile_norm, (2, 1, 8, 8, 8), (25, 1, 40, 35, 40), (32, 9, 64, 64, 64), (13, 5, 48, 37, 53)),
    Op(task_conv2d, (2, 2, 8, 4, 3, 8), None, (32, 5, 64, 7, 3, 64), (7, 3, 37, 11, 5, 29), _conv_products),
    Op(task_linear, (2, 2, 8, 8), (25, 5, 40, 40), (32, 5, 64, 5), (13, 75, 301, 157), _all_products, large=False),
    Op(task_norm, (2, 2, 8, 4), (1, 2000, 8, 1), (32, 5, 64, 7), (7, 3, 37, 11), tolerance=KINKED),
    Op(conv_relu_pool, (2, 2, 1, 8, 3, 8), None, (32, 5, 1, 28, 3, 64), (7, 3, 3, 37, 3, 29),
       _conv_products, (1, 2, 3), KINKED),
    Op(patch_moments, (2, 2, 1, 8, 3), None, (32, 5, 1, 28, 3), (7, 3, 3, 37, 3), passes=(1,)),
    Op(activation, (2, 2, 8), None, (4, 512, 512), (7, 301, 157)),
    Op(task_layer_norm, (2, 2, 8), None, (4, 512, 128), (7, 301, 157)),
    Op(attention, (2, 2, 8, 8), None, (1, 4, 1024, 32), (3, 5, 301, 23)),
)
# fmt: on

_TOO_LARGE = decoder_mix, capsule_route  # for the reference's second derivative at ten times the tasks


def cases(device_type: str) -> Iterator[Case]:
    for op in OPS:
        for name, size in op.sizes().items():
            make = partial(op.make, *size)
            for order, passes in zip(ORDERS, op.passes, strict=False):
                sides, is_last = both_backends(make, order), passes == op.passes[-1]
                if device_type == "cpu" and op.large and is_last and name in ("typical", "tenfold"):
                    sides |= processor_sides(sides["fused"].build)
                flops = 2 * passes * op.products(*size) if op.products else None
                quick = is_last and name in ("sinusoid", "typical")
                expected = None
                if (name, order) == ("tenfold", "double") and op.make in _TOO_LARGE:
                    del sides["reference"]
                    expected = partial(in_parts, make, order, op.typical[0])
                yield Case("op", op.make.__name__, name, sides, order, op.tolerance, expected, flops, quick=quick)
