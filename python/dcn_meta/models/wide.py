"""A wide convolutional embedding for photographs. Each method's `mlp` network runs on its features."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import nn

from dcn_kernels.nn import BatchNorm, ConvBlock
from dcn_meta.learners import Learner
from dcn_meta.learners.on_features import OnFeatures
from dcn_meta.models.layers import PixelMean, image_shape
from dcn_meta.models.mlp import Directions

FEATURES = 512
_WIDTHS = 64, 128, 256, FEATURES
_STEM, _LARGEST_SIDE = 32, 48


def embedding(shape: tuple[int, ...]) -> nn.Module:
    """Four blocks, with max pools between them and a mean at the end. Narrow blocks first halve a large image."""
    channels, *sides = image_shape(shape, "wide", 16)
    stems = 0
    while max(sides) >> stems > _LARGEST_SIDE and min(sides) >> stems >= 32:
        stems += 1
    blocks = [
        ConvBlock(
            nn.Conv2d(before, after, 3, padding=1, bias=False),
            BatchNorm(after, activation="relu", pool=None if after == FEATURES else "max"),
        )
        for before, after in pairwise((channels, *[_STEM] * stems, *_WIDTHS))
    ]
    return nn.Sequential(*blocks, PixelMean()).to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def behind_embedding(learner: Learner, shape: tuple[int, ...], classes: int) -> OnFeatures:
    """A learner of images, from one on the `mlp` network for `FEATURES` values."""
    for directions in [module for module in learner.modules() if isinstance(module, Directions)]:
        directions.drop_correction()
    return OnFeatures(embedding(shape), learner, FEATURES, classes)
