from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as fn
from torch import Tensor

from dcn_kernels import internals
from dcn_kernels.backends.call import ELU, LEAKY_RELU, MAX_POOL_CEIL, MEAN_POOL, NO_POOL, RELU, SILU


def activate_and_pool(y: Tensor, activation: int, pool: int, negative_slope: float = 0.0) -> Tensor:
    """y [T, N, H, W, C] through the activation, then a 2x2 pool."""
    if activation == RELU:
        y = y.relu()
    elif activation == LEAKY_RELU:
        y = fn.leaky_relu(y, negative_slope)
    elif activation == ELU:
        y = fn.elu(y)
    elif activation == SILU:
        y = fn.silu(y)
    if pool == NO_POOL:
        return y
    images = y.flatten(0, 1).permute(0, 3, 1, 2)
    images = (
        fn.avg_pool2d(images, 2) if pool == MEAN_POOL else fn.max_pool2d(images, 2, ceil_mode=pool == MAX_POOL_CEIL)
    )
    return images.permute(0, 2, 3, 1).unflatten(0, y.shape[:2])


class _BatchNorm(torch.autograd.Function):
    """torch's kernels for a single task, with a backward pass that can be differentiated more than once."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        mean, variance, count = x.new_zeros(x.shape[1]), x.new_zeros(x.shape[1]), x[:, 0].numel()
        y, *saved = torch.native_batch_norm(x, weight.contiguous(), bias.contiguous(), mean, variance, True, 1.0, eps)
        moments, ctx.eps = torch.stack((mean, variance * ((count - 1) / count))), eps
        ctx.save_for_backward(x, weight, *saved)
        ctx.mark_non_differentiable(moments)
        return y, moments

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *saved = ctx.saved_tensors
        if not torch.is_grad_enabled() and _is_eager():
            backward, wanted = torch.ops.aten.native_batch_norm_backward, ctx.needs_input_grad[:3]
            return *backward(grad, x, weight.contiguous(), None, None, *saved, True, ctx.eps, wanted), None
        variance, mean = torch.var_mean(x, (0, 2, 3), correction=0, keepdim=True)
        inverse = torch.rsqrt(variance + ctx.eps)
        standard = (x - mean) * inverse
        scale, shift = ((grad * standard).sum((0, 2, 3)), grad.sum((0, 2, 3)))
        spread = torch.addcmul(shift[:, None, None], standard, scale[:, None, None]) / x[:, 0].numel()
        return (grad - spread) * (inverse * weight[:, None, None]), scale, shift, None


def _is_eager() -> bool:
    return not (torch.compiler.is_compiling() or internals.transformed() or internals.traced())


def task_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    samples: int,
    eps: float,
    activation: int,
    pool: int,
    negative_slope: float,
    group: int,
) -> tuple[Tensor, Tensor]:
    """x [T, N, H, W, C], weight and bias [T, C] -> [T, N, H', W', C], and the saved (mean, variance) [T, 2, C].

    The moments are those of each task's first `samples` samples. With none, x is not standardised and they are 0.
    Each run of `group` channels shares them.
    """
    if samples == x.shape[1] and len(x) == group == 1 and x[0, ..., 0].numel() > 1 and _is_eager():
        y, moments = _BatchNorm.apply(x[0].permute(0, 3, 1, 2), weight[0], bias[0], eps)
        return activate_and_pool(y.permute(0, 2, 3, 1)[None], activation, pool, negative_slope), moments[None]
    if samples:
        runs = x[:, :samples].unflatten(4, (-1, group))
        found = torch.var_mean(runs, (1, 2, 3, 5), correction=0, keepdim=True)
        variance, mean = (each.expand(*each.shape[:5], group).flatten(4) for each in found)
        moments = torch.cat((mean, variance), 1)[:, :, 0, 0].detach()
        x = (x - mean) * torch.rsqrt(variance + eps)
    else:
        moments = x.new_zeros(len(x), 2, x.shape[-1])
    y = x * weight[:, None, None, None] + bias[:, None, None, None]
    return activate_and_pool(y, activation, pool, negative_slope), moments
