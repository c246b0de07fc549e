"""Small layers without parameters, and the input check, that the networks share."""

from __future__ import annotations

import torch
import torch.nn.functional as fn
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


class CropToInk(nn.Module):
    """Resamples drawings on a background of 0 to `side` x `side`, by the mean and the spread of their ink.

    A drawing's aspect ratio falls to its root. In training the crop also moves and stretches a little, at random.
    """

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, x: Tensor) -> Tensor:
        (left, width), (top, height) = _ink_moments(x.sum((1, 2))), _ink_moments(x.sum((1, 3)))
        centre, spread = torch.stack((left, top), 1), torch.stack((width, height), 1)
        reach = 2.5 * (spread * spread.amax(1, keepdim=True)).sqrt()
        if self.training:
            centre = centre + reach * (torch.rand_like(centre) - 0.5) * 0.15
            reach = reach * (1 + (torch.rand_like(reach) - 0.5) * 0.25)
        places = centre[..., None] + reach[..., None] * _pixel_centres(self.side, x)
        across, down = (_resampling(places[:, axis], x.shape[3 - axis], reach[:, axis]) for axis in range(2))
        return down[:, None] @ x @ across[:, None].mT


def _pixel_centres(size: int, like: Tensor) -> Tensor:
    """On an axis from -1 to 1."""
    return (2 * torch.arange(size, dtype=like.dtype, device=like.device) + 1) / size - 1


def _ink_moments(profile: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation `[N]` of the place of the ink, from its amounts `[N, size]` along one axis."""
    shares, places = fn.normalize(profile.abs(), 1), _pixel_centres(profile.shape[1], profile)
    mean = (shares * places).sum(1)
    return mean, ((shares * (places - mean[:, None]).square()).sum(1) + len(places) ** -2).sqrt()


def _resampling(places: Tensor, size: int, reach: Tensor) -> Tensor:
    """The matrices `[N, side, size]` of a triangle filter, which is as wide as the larger of a new and an old pixel."""
    step = (2 * reach / places.shape[1]).clamp(min=2 / size)[:, None, None]
    return (1 - (places[..., None] - _pixel_centres(size, places)).abs() / step).relu() * (2 / size / step)


class InAllPoses(nn.Module):
    """In evaluation, joins the unit vectors that `net` gives for the four rotations of an image and of its mirror.

    The result is a unit vector too, so the cosine between two images is its mean over the eight poses.
    """

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return self.net(x)
        vectors = [self.net(side.rot90(turn, (2, 3))) for side in (x, x.flip(3)) for turn in range(4)]
        return torch.cat(vectors, 1) * len(vectors) ** -0.5


class UnitLength(nn.Module):
    """Scales vectors to a length of 1."""

    def forward(self, x: Tensor) -> Tensor:
        return fn.normalize(x)


class FlattenPixels(nn.Module):
    """Flattens maps pixel by pixel, which copies nothing if they are channels last."""

    def forward(self, x: Tensor) -> Tensor:
        return x.movedim(1, 3).flatten(1)
