from __future__ import annotations

import torch
import torch.nn.functional as fn
from torch import Tensor

from dcn_kernels.backends.call import ELU, MAX_POOL_CEIL, MEAN_POOL, NO_POOL, RELU


def activate_and_pool(y: Tensor, activation: int, pool: int) -> Tensor:
    """y [T, N, H, W, C] through the activation, then a 2x2 pool."""
    y = y.relu() if activation == RELU else fn.elu(y) if activation == ELU else y
    if pool == NO_POOL:
        return y
    images = y.flatten(0, 1).permute(0, 3, 1, 2)
    images = (
        fn.avg_pool2d(images, 2) if pool == MEAN_POOL else fn.max_pool2d(images, 2, ceil_mode=pool == MAX_POOL_CEIL)
    )
    return images.permute(0, 2, 3, 1).unflatten(0, y.shape[:2])


def task_norm(
    x: Tensor, weight: Tensor, bias: Tensor, samples: int, eps: float, activation: int, pool: int
) -> tuple[Tensor, Tensor]:
    """x [T, N, H, W, C], weight and bias [T, C] -> [T, N, H', W', C], and the saved (mean, variance) [T, 2, C].

    The moments are those of each task's first `samples` samples. With none, x is not standardised and they are 0.
    """
    if samples == x.shape[1] and len(x) == 1 and x[0, ..., 0].numel() > 1:  # torch has a kernel for a single task
        moments, count = x.new_zeros(1, 2, x.shape[-1]), x[0, ..., 0].numel()
        mean, variance = moments[0, 0].clone(), moments[0, 1].clone()
        y = fn.batch_norm(x[0].permute(0, 3, 1, 2), mean, variance, weight[0], bias[0], True, 1.0, eps)
        moments = torch.stack((mean, variance * ((count - 1) / count)))[None]
        return activate_and_pool(y.permute(0, 2, 3, 1)[None], activation, pool), moments
    if samples:
        variance, mean = torch.var_mean(x[:, :samples], (1, 2, 3), correction=0, keepdim=True)
        moments = torch.cat((mean, variance), 1)[:, :, 0, 0].detach()
        x = (x - mean) * torch.rsqrt(variance + eps)
    else:
        moments = x.new_zeros(len(x), 2, x.shape[-1])
    return activate_and_pool(x * weight[:, None, None, None] + bias[:, None, None, None], activation, pool), moments
