from __future__ import annotations

import torch
from torch import Tensor


def task_layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centred: int) -> Tensor:
    """x [T, N, D], weight and bias [T, D] -> [T, N, D]. torch's own has a wrong third derivative."""
    x = x - x.mean(2, keepdim=True) if centred else x
    y = x * torch.rsqrt(x.square().mean(2, keepdim=True) + eps)
    y = y if weight is None else y * weight[:, None]
    return y if bias is None else y + bias[:, None]
