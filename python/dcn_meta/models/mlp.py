"""Networks for vectors. They are this project's own, and LGM-Net's is a reconstruction.

A few values are taken as coordinates, and go through a small MLP. Many are taken as a pretrained model's features,
which already tell classes apart: every method starts as a classifier on their directions, and learns corrections.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as fn
from torch import Tensor, nn

from dcn_kernels.nn import BatchNorm, DCNLinear, Decoder, GeneratedLinear
from dcn_meta.learners.context import SampleMean

WIDTH = 64
_RANK = 128
_LENGTH = 12.0  # of the features under an adapted head: one step at a rate of 0.4 then gives logits of about 12 cosines

Layer = Callable[[], nn.Module]
"""Makes a WIDTH x WIDTH layer of the method's own kind."""


class Directions(nn.Module):
    """Standardises features, applies a low-rank correction that starts at zero, and scales them to unit length."""

    def __init__(self, features: int, norm: BatchNorm) -> None:
        super().__init__()
        self.norm, self.down, self.up = norm, nn.Linear(features, _RANK, False), nn.Linear(_RANK, features, False)
        self.corrects = True
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        return fn.normalize(x + self.up(self.down(x)) if self.corrects else x)

    def drop_correction(self) -> None:
        """On features that were trained on the same classes, it would only overfit them."""
        self.corrects = False
        del self.down, self.up


class Widen(nn.Module):
    """Gives unit vectors a learned length, and appends WIDTH learned features for `Branch`."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.log_length = nn.Parameter(torch.tensor(_LENGTH).log())
        self.extra = nn.Sequential(nn.Linear(features, WIDTH, False), *_activation())

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat((x * self.log_length.exp(), self.extra(x)), 1)


class Branch(nn.Sequential):
    """Runs its layers on the last WIDTH features, damped so that at first they count little. The others pass."""

    def forward(self, input: Tensor) -> Tensor:
        kept, extra = input.split((input.shape[1] - WIDTH, WIDTH), 1)
        return torch.cat((kept, super().forward(extra) * 0.25), 1)


class Extra(nn.Module):
    """The last WIDTH features."""

    def forward(self, x: Tensor) -> Tensor:
        return x[:, -WIDTH:]


def _activation() -> list[nn.Module]:
    """Layer norm suits any number of shots, and keeps inner steps stable."""
    return [nn.LayerNorm(WIDTH, elementwise_affine=False), nn.ReLU()]


def _directions(features: int, norm: Callable[..., BatchNorm] | None = None) -> nn.Module:
    return Directions(
        features, norm(features, affine=False) if norm else BatchNorm(features, per_task=False, affine=False)
    )


def vector_size(shape: tuple[int, ...]) -> int:
    if len(shape) != 1 or shape[0] < 1:
        raise ValueError(f"the mlp network takes vectors, not inputs of shape {list(shape)}; for images try conv4")
    return shape[0]


def is_pretrained(features: int) -> bool:
    return features >= WIDTH


def embedding(features: int) -> nn.Module:
    """The part that an inner loop does not adapt."""
    if is_pretrained(features):
        return nn.Sequential(_directions(features), Widen(features))
    return nn.Sequential(nn.Linear(features, WIDTH), BatchNorm(WIDTH, per_task=False, activation="relu"))


def classifier(features: int, outputs: int, layer: Layer) -> nn.Module:
    """The adapted part. Its head starts at zero, so that the first inner step makes it a classifier by class means."""
    layers = [each for _ in range(2) for each in (layer(), *_activation())]
    head = nn.Linear(WIDTH + features if is_pretrained(features) else WIDTH, outputs)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(Branch(*layers), head) if is_pretrained(features) else nn.Sequential(*layers, head)


def dcn_classifier(features: int, outputs: int, choice: bool = True) -> nn.Module:
    decoder = Decoder(tile=WIDTH, states=2 if choice else 0, latent=(16, 16), hidden=(64, 16))
    return classifier(features, outputs, lambda: DCNLinear(WIDTH, WIDTH, decoder=decoder, normed=True))


def plain_classifier(features: int, outputs: int) -> nn.Module:
    return classifier(features, outputs, lambda: nn.Linear(WIDTH, WIDTH))


def leo_classifier(features: int, outputs: int) -> nn.Module:
    return classifier(features, outputs, lambda: GeneratedLinear(WIDTH, WIDTH, filters="gaussian"))


def leo_encoder() -> nn.Module:
    layers = [each for _ in range(2) for each in (nn.Linear(WIDTH, WIDTH), *_activation())]
    return nn.Sequential(Extra(), *layers, SampleMean(), nn.Linear(WIDTH, WIDTH))


def metric(features: int) -> nn.Module:
    """The network of Prototypical and Matching Networks."""
    if is_pretrained(features):
        return _directions(features)
    return nn.Sequential(embedding(features), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))


def lgm_embedding(features: int, norm: Callable[..., BatchNorm]) -> nn.Module | None:
    return nn.Sequential(_directions(features, norm), Widen(features)) if is_pretrained(features) else None


def lgm_encoder(features: int, norm: Callable[..., BatchNorm]) -> nn.Module:
    first = [Extra(), nn.Linear(WIDTH, WIDTH)] if is_pretrained(features) else [nn.Linear(features, WIDTH)]
    middle = [nn.ReLU(), norm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.ReLU(), norm(WIDTH)]
    return nn.Sequential(*first, *middle, SampleMean(), nn.Linear(WIDTH, WIDTH))


def lgm_target(features: int) -> nn.Module:
    if is_pretrained(features):
        return Branch(GeneratedLinear(WIDTH, WIDTH), nn.ReLU(), GeneratedLinear(WIDTH, WIDTH))
    width = WIDTH // 2
    first, second, third = (GeneratedLinear(inputs, width) for inputs in (features, width, width))
    return nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third)
