from __future__ import annotations

import torch
from torch import Tensor

from dcn_kernels.backends.reference.patch_moments import patches


def squash(s: Tensor) -> Tensor:
    """Shrink vectors along the last axis to below unit length. Its derivatives at zero are zero, not NaN."""
    square = s.square().sum(-1, keepdim=True)
    norm = torch.where(square == 0, 1, square).sqrt()
    return s * (square / (1 + square) / (norm + 1e-5))


def capsule_route(x: Tensor, weight: Tensor, iterations: int, *window: int) -> Tensor:
    """x [T, N, H, W, C], weight [C, P, F] -> state [T, P, F]. `window` is kernel, stride, padding, dilation (h, w).

    The fused backends save `sums[T, P, iterations, F, C]`: each iteration's `(coupling * u).sum(-1)`.
    """
    u = patches(x, *window).permute(0, 3, 2, 1, 4).flatten(3)[:, :, None]  # [T, P, 1, C, J]
    w = weight.permute(1, 2, 0)  # [P, F, C]
    v = squash((w * u.sum(-1)).sum(-1) / w.shape[1])
    for _ in range(iterations - 1):
        coupling = (u * (w * v[..., None])[..., None]).softmax(2)
        v = squash((w * (coupling * u).sum(-1)).sum(-1))
    return (v + 1) / 2
