"""The small convolutional networks: DCN4 and its relatives."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor, nn

from dcn_kernels.nn import BatchNorm, ConvBlock, DCNConv2d, Decoder, TaskConv2d, TaskLinear
from dcn_kernels.ops.checks import Pool

WIDTH = 64


class CornerMean(nn.Module):
    """The mean over the top-left 5x5 of each map, as the DCN authors' pooling takes it."""

    def forward(self, x: Tensor) -> Tensor:
        return x.movedim(1, 3)[:, :5, :5].mean((1, 2))


def block(channels: int, per_task: bool, pool: Pool, padding: int = 1) -> ConvBlock:
    """3x3 convolution, batch norm, ReLU and an optional pool."""
    conv = TaskConv2d(channels, WIDTH, 3, padding=padding, bias=False)
    return ConvBlock(conv, BatchNorm(WIDTH, per_task=per_task, activation="relu", pool=pool))


def embedding4(channels: int) -> nn.Module:
    return nn.Sequential(block(channels, False, "mean"), block(WIDTH, False, "mean"))


def classifier(ways: int, conv: Callable[[], nn.Module]) -> nn.Module:
    """The adapted part: two blocks around the convolutions that `conv` makes, a mean and a linear layer."""
    blocks = [layer for _ in range(2) for layer in (conv(), BatchNorm(WIDTH, per_task=True, activation="relu"))]
    return nn.Sequential(*blocks, CornerMean(), TaskLinear(WIDTH, ways))


def dcn_classifier(ways: int, choice: bool = True) -> nn.Module:
    decoder = Decoder(tile=WIDTH, states=4 if choice else 0, latent=(32, 32), hidden=(64, 16))
    return classifier(ways, lambda: DCNConv2d(WIDTH, WIDTH, 3, padding=1, bias=False, decoder=decoder, normed=True))
