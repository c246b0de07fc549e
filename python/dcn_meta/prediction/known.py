"""Whether a picture is of any of the classes."""

from __future__ import annotations

import torch
import torch.nn.functional as fn
from torch import Tensor, nn

_MARGIN = 1.8
"""How many times further from its class's mean than is usual a member may be."""
_LEAST_SHARE = 0.5
"""Of the distance between classes. Without it, examples that are nearly the same would leave no room for others."""
_ROUNDING = 1e-5


def class_sums(features: Tensor, labels: Tensor) -> Tensor:
    """`[N, D] -> [ways, D]`"""
    return features.new_zeros(int(labels.max()) + 1, features.shape[1]).index_add_(0, labels, features)


class Known(nn.Module):
    """True for features `[Q, D]` within a radius of some class's mean, by cosine distance.

    The radius comes from each example's distance to the mean of the others in its class. If no class has two, it is
    the mean distance between classes.
    """

    means: Tensor
    radii: Tensor

    def __init__(self, features: Tensor, labels: Tensor) -> None:
        super().__init__()
        features, counts = fn.normalize(features), labels.bincount()
        sums = class_sums(features, labels)
        means, others = fn.normalize(sums), counts[labels] - 1
        between = (1 - means @ means.T)[~torch.eye(len(means), dtype=torch.bool, device=means.device)].mean()
        if others.any():
            distances = 1 - (features * fn.normalize(sums[labels] - features)).sum(1)
            # A member's distance to the mean of n others is, on average, (1 + 1 / n) times the class's spread.
            spread = (distances / (1 + 1 / others))[others > 0].mean()
            radii = (_MARGIN * spread * (1 + 1 / counts)).clamp_min(_LEAST_SHARE * between)
        else:
            radii = between.repeat(len(means))
        self.register_buffer("means", means)
        self.register_buffer("radii", radii + _ROUNDING)

    def forward(self, features: Tensor) -> Tensor:
        return (1 - fn.normalize(features) @ self.means.T - self.radii).amin(1) <= 0
