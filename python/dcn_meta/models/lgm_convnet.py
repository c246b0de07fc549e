"""LGM-Net's networks for images. Their pools round up, so they take any size."""

from __future__ import annotations

from collections.abc import Callable

from torch import nn

from dcn_kernels.nn import BatchNorm, ConvBlock, GeneratedConv2d
from dcn_meta.learners.context import SampleMean
from dcn_meta.models.convnet import WIDTH
from dcn_meta.models.layers import PixelMean, image_shape

Norm = Callable[..., BatchNorm]
"""`BatchNorm` with its scope, eps and momentum already chosen."""


def _conv(channels: int = WIDTH) -> nn.Conv2d:
    return nn.Conv2d(channels, WIDTH, 3, padding=1)


def embedding(shape: tuple[int, ...], norm: Norm) -> nn.Module:
    channels, _, _ = image_shape(shape, "conv4", 8)
    plan = zip((channels, WIDTH, WIDTH, WIDTH), ("max_ceil", "max_ceil", "max_ceil", None), strict=True)
    return nn.Sequential(
        *(ConvBlock(_conv(inputs), norm(WIDTH, activation="relu", pool=pool)) for inputs, pool in plan)
    )


def encoder(norm: Norm) -> nn.Module:
    blocks = [layer for _ in range(2) for layer in (_conv(), nn.ReLU(), norm(WIDTH, pool="max_ceil"))]
    return nn.Sequential(*blocks, SampleMean(), _conv(), PixelMean())


def target() -> nn.Module:
    """The pool comes before the ReLU, which gives the same on a quarter of the values."""
    first, second = (GeneratedConv2d(WIDTH, WIDTH, 3, padding=1) for _ in range(2))
    return nn.Sequential(first, nn.MaxPool2d(2, ceil_mode=True), nn.ReLU(), second)
