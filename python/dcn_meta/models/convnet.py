"""The small convolutional networks: DCN4, DCN6, their LEO forms, and those of the baselines."""

from __future__ import annotations

import math
from collections.abc import Callable

from torch import Tensor, nn

from dcn_kernels import task_norm
from dcn_kernels.nn import BatchNorm, ConvBlock, DCNConv2d, Decoder, GeneratedConv2d
from dcn_kernels.ops.checks import Pool
from dcn_kernels.ops.one_task import for_one_task
from dcn_meta.learners.context import SampleMean
from dcn_meta.models.layers import CropToInk, FlattenPixels, InAllPoses, PixelMean, UnitLength, image_shape

WIDTH = 64
_CROP = 32
_LARGEST_MAP = 11  # routing and per-task convolutions cost by the pixel, so larger maps are pooled first


@for_one_task(1)
def _instance_norm_relu(x: Tensor) -> Tensor:
    """`task_norm` with each sample as a task."""
    samples = x.flatten(0, 1).unsqueeze(1)
    gain, shift = (x.new_full(x.shape[2:3], value).expand(len(samples), -1) for value in (1, 0))
    return task_norm(samples, gain, shift, activation="relu")[0].squeeze(1).unflatten(0, x.shape[:2])


class InstanceNormReLU(nn.Module):
    """Instance norm with no gain or shift, then ReLU."""

    def forward(self, x: Tensor) -> Tensor:
        return _instance_norm_relu(x)


def _conv(channels: int = WIDTH, padding: int = 1) -> nn.Conv2d:
    return nn.Conv2d(channels, WIDTH, 3, padding=padding, bias=False)


def block(channels: int, per_task: bool, pool: Pool, padding: int = 1) -> ConvBlock:
    """3x3 convolution, batch norm, ReLU and an optional pool."""
    return ConvBlock(_conv(channels, padding), BatchNorm(WIDTH, per_task=per_task, activation="relu", pool=pool))


def embedding(network: str, shape: tuple[int, ...]) -> nn.Module:
    """The part of `conv4` or `conv6` that DCN and LEO do not adapt."""
    channels, *sides = image_shape(shape, network, 8 if network == "conv4" else 12)
    if network == "conv4":
        layers: list[nn.Module] = [block(channels, False, "mean"), block(WIDTH, False, "mean")]
        sides = [side // 4 for side in sides]
    else:
        layers = [block(channels, False, None), block(WIDTH, False, "mean")]
        layers += [block(WIDTH, False, None), block(WIDTH, False, "mean", padding=0)]
        sides = [(side // 2 - 2) // 2 for side in sides]
    if max(sides) > _LARGEST_MAP:
        down, across = (math.ceil(side / _LARGEST_MAP) for side in sides)
        layers.append(nn.AvgPool2d((down, across), ceil_mode=True))
    return nn.Sequential(*layers)


def _classifier(shape: tuple[int, ...], ways: int, conv: Callable[[], nn.Module]) -> nn.Module:
    """The adapted part: two blocks around the convolutions that `conv` makes, a mean and a linear layer.

    At Omniglot's size the mean is over the top-left 5x5 of the map, as the DCN authors' pooling takes it.
    """
    blocks = [layer for _ in range(2) for layer in (conv(), BatchNorm(WIDTH, per_task=True, activation="relu"))]
    return nn.Sequential(*blocks, PixelMean(5 if tuple(shape[1:]) == (28, 28) else None), nn.Linear(WIDTH, ways))


def dcn_classifier(shape: tuple[int, ...], ways: int, choice: bool = True) -> nn.Module:
    decoder = Decoder(tile=WIDTH, states=4 if choice else 0, latent=(32, 32), hidden=(64, 16))
    return _classifier(
        shape, ways, lambda: DCNConv2d(WIDTH, WIDTH, 3, padding=1, bias=False, decoder=decoder, normed=True)
    )


def leo_classifier(shape: tuple[int, ...], ways: int) -> nn.Module:
    return _classifier(shape, ways, lambda: GeneratedConv2d(WIDTH, WIDTH, 3, padding=1, bias=False, filters="gaussian"))


def leo_encoder() -> nn.Module:
    return nn.Sequential(_conv(), InstanceNormReLU(), _conv(), InstanceNormReLU(), SampleMean(), _conv(), PixelMean())


def four_conv(shape: tuple[int, ...], per_task: bool) -> tuple[nn.Sequential, int]:
    """The baselines' network, four blocks with max pools, and the number of features that it gives."""
    channels, height, width = image_shape(shape, "conv4", 16)
    blocks = [block(inputs, per_task, "max") for inputs in (channels, WIDTH, WIDTH, WIDTH)]
    return nn.Sequential(*blocks, FlattenPixels()), WIDTH * (height // 16) * (width // 16)


def five_conv(shape: tuple[int, ...]) -> nn.Module:
    """For drawings that differ in small details: a wider network on a tight crop, which gives unit vectors."""
    channels, _, _ = image_shape(shape, "conv5", 8)
    layers: list[nn.Module] = []
    pools: tuple[Pool, ...] = "max", "max", None, None, "max"
    for outputs, pool in zip((64, 96, 128, 128, 128), pools, strict=True):
        conv = nn.Conv2d(channels, outputs, 3, padding=1, bias=False)
        layers.append(ConvBlock(conv, BatchNorm(outputs, per_task=False, activation="relu", pool=pool)))
        channels = outputs
    project = nn.Linear(channels * (_CROP // 8) ** 2, 256, bias=False)
    layers += [FlattenPixels(), project, BatchNorm(256, per_task=False, affine=False), UnitLength()]
    return nn.Sequential(CropToInk(_CROP), InAllPoses(nn.Sequential(*layers)))


def plain_classifier(shape: tuple[int, ...], ways: int) -> nn.Module:
    """MAML's network."""
    net, features = four_conv(shape, per_task=True)
    return net.append(nn.Linear(features, ways))
