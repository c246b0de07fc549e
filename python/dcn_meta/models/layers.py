"""Small layers without parameters, and the input check, that the networks share."""

from __future__ import annotations

import torch
from torch import Tensor, nn

MAX_SIDE = 1024


def image_shape(shape: tuple[int, ...], network: str, least: int) -> tuple[int, int, int]:
    """`shape` as channels, height and width. Raises unless the network can take such images."""
    if len(shape) != 3 or shape[0] < 1:
        raise ValueError(f"the {network} network takes images [channels, height, width], not {list(shape)}; try mlp")
    channels, height, width = shape
    if not least <= min(height, width) <= max(height, width) <= MAX_SIDE:
        raise ValueError(
            f"the {network} network takes images of {least} to {MAX_SIDE} pixels a side, not {height}x{width}"
        )
    return channels, height, width


class ChannelsLast(nn.Module):
    """Puts images in the layout that the ops read, which the layers after it then keep."""

    def forward(self, x: Tensor) -> Tensor:
        return x.contiguous(memory_format=torch.channels_last)


class PixelMean(nn.Module):
    """The mean over each map, or over its top-left `corner` x `corner` pixels."""

    def __init__(self, corner: int | None = None) -> None:
        super().__init__()
        self.corner = corner

    def forward(self, x: Tensor) -> Tensor:
        return x.movedim(1, 3)[:, : self.corner, : self.corner].mean((1, 2))


class FlattenPixels(nn.Module):
    """Flattens maps pixel by pixel, which copies nothing if they are channels last."""

    def forward(self, x: Tensor) -> Tensor:
        return x.movedim(1, 3).flatten(1)
