"""A linear classifier on a pretrained model's features, in closed form."""

from __future__ import annotations

import torch
import torch.nn.functional as fn
from torch import Tensor, nn

_PENALTY = 0.05
"""Relative to the features' variance, so that it suits any backbone."""
_LOGIT_SCALE = 12.0


class Ridge(nn.Module):
    """From features `[Q, D]` to logits, by ridge regression of one-hot labels on features of unit length.

    Weighting the examples would still favour larger classes, which span more directions. So this is the mean of fits
    that each take as many examples of every class as the smallest has, and that between them take all.
    """

    weight: Tensor
    bias: Tensor

    def __init__(self, features: Tensor, labels: Tensor) -> None:
        super().__init__()
        x, counts = fn.normalize(features.cpu().double()), labels.cpu().bincount()
        order, starts, shots = labels.cpu().argsort(stable=True), counts.cumsum(0) - counts, int(counts.min())
        rounds = range(0, int(counts.max()), shots)
        weight, bias = x.new_zeros(x.shape[1], len(counts)), x.new_zeros(len(counts))
        for first in rounds:
            own_weight, own_bias = _fit(x[order[starts[:, None] + (first + torch.arange(shots)) % counts[:, None]]])
            weight, bias = weight + own_weight, bias + own_bias
        self.register_buffer("weight", (weight * (_LOGIT_SCALE / len(rounds))).to(features))
        self.register_buffer("bias", (bias * (_LOGIT_SCALE / len(rounds))).to(features))

    def forward(self, features: Tensor) -> Tensor:
        return fn.normalize(features) @ self.weight + self.bias


def _fit(x: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and bias for examples `[ways, shots, D]`."""
    ways, shots, size = x.shape
    mean = x.mean((0, 1))
    x = (x - mean).flatten(0, 1)
    y = torch.eye(ways, dtype=x.dtype).repeat_interleave(shots, 0) - 1 / ways
    penalty = (_PENALTY * x.square().sum() / ways).clamp_min(1e-9) * torch.eye(min(len(x), size), dtype=x.dtype)
    if len(x) < size:
        weight = x.T @ torch.linalg.solve(x @ x.T + penalty, y)
    else:
        weight = torch.linalg.solve(x.T @ x + penalty, x.T @ y)
    return weight, -mean @ weight
