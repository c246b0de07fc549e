from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from dcn_kernels.backends.call import ELU, LEAKY_RELU, MAX_POOL, NO_ACTIVATION, RELU, SILU
from dcn_kernels.backends.reference import task_norm as reference
from dcn_kernels.ops.checks import Pool, check_shape, pool_code, pool_output
from dcn_kernels.ops.dispatch import run
from dcn_kernels.ops.op import Couples, Op, Shape

Activation = Literal["relu", "leaky_relu", "elu", "silu"] | None

_ACTIVATIONS = {None: NO_ACTIVATION, "relu": RELU, "leaky_relu": LEAKY_RELU, "elu": ELU, "silu": SILU}

MAX_GROUP = 64
"""A GPU keeps the channels of a group in one block."""


def _shape(
    x: Tensor, weight: Tensor, bias: Tensor, samples: int, eps: float, activation: int, pool: int, *_: float
) -> Shape:
    return x.shape[0], x.shape[1], *pool_output(x.shape[2], x.shape[3], pool), x.shape[4]


def _saved_shape(x: Tensor, *_: object) -> Shape:
    return x.shape[0], 2, x.shape[4]


def _couples(samples: int, eps: float, activation: int, *_: float) -> Couples:
    """With no statistics to take, it is piecewise bilinear in x and the weight, unless the activation is curved."""
    return () if samples or activation in (ELU, SILU) else ((1,), (0,), ())


OP = Op(
    reference.task_norm,
    (True, True, True),
    _shape,
    examples=[
        ([(2, 3, 6, 6, 36), (2, 36), (2, 36)], (3, 1e-5, code, MAX_POOL, 0.1, group))
        for code, group in ((RELU, 1), (LEAKY_RELU, 1), (SILU, 3))
    ],
    couples=_couples,
    saved_shape=_saved_shape,
)


def task_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    moments: Tensor | None = None,
    *,
    samples: int | None = None,
    eps: float = 1e-5,
    activation: Activation = None,
    pool: Pool = None,
    negative_slope: float = 0.01,
    group: int = 1,
) -> tuple[Tensor, Tensor]:
    """Batch norm within each task, activation and 2x2 pool: `[T, N, C, H, W], [T, C], [T, C] -> [T, N, C, H', W']`.

    Equal to `pool(activation((x - mean) * rsqrt(variance + eps) * weight + bias))`. The mean and the biased variance
    are `moments` `[T, 2, C]` if given. Otherwise they come from the first `samples` samples of each task, by default
    all, and gradients flow through them. Also returns the moments used, detached. `negative_slope` is that of
    `leaky_relu`. Each run of `group` channels, up to 64, shares its moments: with one sample a task, a group norm.
    """
    sizes = {"2": 2}
    check_shape("x", x, "T N C H W", sizes)
    check_shape("weight", weight, "T C", sizes)
    check_shape("bias", bias, "T C", sizes)
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be 'relu', 'leaky_relu', 'elu', 'silu' or None, not {activation!r}")
    if not eps > 0:
        raise ValueError(f"eps must be positive, got {eps}")
    if not isinstance(group, int) or not 1 <= group <= MAX_GROUP or sizes["C"] % group:
        raise ValueError(f"group must be an int up to {MAX_GROUP} that divides C = {sizes['C']}, got {group!r}")
    if samples is None:
        samples = sizes["N"]
    elif not isinstance(samples, int) or not 1 <= samples <= sizes["N"]:
        raise ValueError(f"samples must be an int from 1 to N = {sizes['N']}, got {samples!r}")
    if moments is not None:
        check_shape("moments", moments, "T 2 C", sizes)
        (weight, bias), samples = fold_moments(weight, bias, moments, eps), 0
    y, saved = _run(x, weight, bias, samples, eps, activation, pool, negative_slope, group)
    return y, saved if moments is None else moments.detach()


def activate_and_pool(
    x: Tensor,
    activation: Activation,
    pool: Pool,
    negative_slope: float,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`task_norm` without standardising."""
    return _run(x, *affine(weight, bias, x, len(x), x.shape[2]), 0, 1.0, activation, pool, negative_slope)[0]


def affine(weight: Tensor | None, bias: Tensor | None, like: Tensor, tasks: int, size: int) -> tuple[Tensor, Tensor]:
    """A norm's weight and bias `[tasks, size]`, with ones and zeros for those that it lacks."""
    return (
        like.new_ones(size).expand(tasks, -1) if weight is None else weight,
        like.new_zeros(size).expand(tasks, -1) if bias is None else bias,
    )


def _run(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    samples: int,
    eps: float,
    activation: Activation,
    pool: Pool,
    slope: float,
    group: int = 1,
) -> tuple[Tensor, Tensor]:
    options = samples, float(eps), _ACTIVATIONS[activation], pool_code(pool, x.shape[3], x.shape[4]), float(slope)
    y, saved = run(OP, (*options, group), x=x.permute(0, 1, 3, 4, 2), weight=weight, bias=bias)
    return y.permute(0, 1, 4, 2, 3), saved


def fold_moments(weight: Tensor, bias: Tensor, moments: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The scale and shift `[T, C]` that standardise by `moments` `[T, 2, C]` and then apply `weight` and `bias`."""
    mean, variance = moments.unbind(1)
    scale = weight * torch.rsqrt(variance + eps)
    return scale.to(weight.dtype), (bias - mean * scale).to(bias.dtype)
