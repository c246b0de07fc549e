"""Layers whose weights are decoded from latent codes."""

from __future__ import annotations

from abc import ABC
from typing import Any

import torch
from torch import Tensor, nn

from dcn_kernels.nn.decoder import Decoder, uniform
from dcn_kernels.nn.functional import Convolution, as_rows, linear
from dcn_kernels.nn.scope import TaskScope, current_scope
from dcn_kernels.ops.capsule_route import capsule_route
from dcn_kernels.ops.firing_strengths import firing_strengths
from dcn_kernels.ops.tile_norm import tile_norm

_MOMENTUM = 0.1


class DCNLayer(nn.Module, ABC):
    """A layer with one latent code per kernel position, and a choice among the decoder's heads made from its input.

    In a DCN learner the choice is each task's own. Alone, the layer is like batch norm: in training the batch makes the
    choice, and evaluation uses the running mean of those choices, so that a sample's output is its own.
    """

    running_choice: Tensor

    def __init__(
        self, template: nn.Linear | nn.Conv2d, channels: int, decoder: Decoder, normed: bool, device: Any, dtype: Any
    ) -> None:
        super().__init__()
        if not isinstance(decoder, Decoder):
            raise TypeError(f"decoder must be a dcn_kernels.nn.Decoder, not {type(decoder).__name__}")
        outputs, inputs = template.weight.shape[:2]
        positions, heads = template.weight[0, 0].numel(), 2**decoder.states
        fan_in, (groups, width) = inputs * positions, decoder.latent
        self.channels, self.size = channels, (outputs, inputs)
        self.latent = uniform(1 + groups * width / (2 * positions), positions, groups, width)
        self.gain = nn.Parameter(torch.full((positions,), 1.0 if normed else (3 * fan_in) ** -0.5))
        self.shift = nn.Parameter(torch.zeros(positions))
        self.bias = None if template.bias is None else uniform(fan_in, outputs)
        self.register_buffer("running_choice", torch.full((positions, heads), 1 / heads))
        self.to(decoder.glt.device if device is None else device, dtype or decoder.glt.dtype)
        self.decoder, self.capsule = decoder, decoder.add_capsule(channels, positions)

    def _decode(self, scope: TaskScope, images: Tensor, *window: Any) -> Tensor:
        """The weights `[T, P, out, in]` for an input `[T, N, C, H, W]`."""
        if images.shape[2] != self.channels:
            raise ValueError(f"{type(self).__name__} expects {self.channels} input channels, got {images.shape[2]}")
        if self in scope.hidden:
            if self not in scope.choices:
                scope.choices[self] = self._choose(images, window)
            hidden, choice = scope.hidden[self], scope.choices[self]
        else:
            (hidden,), _ = self.decoder.hidden([self.latent[None]])
            choice = self._choose_alone(images.flatten(0, 1)[None], window)
        weights = tile_norm(self.decoder.tiles(hidden, choice), self.gain, self.shift, self.size)
        return weights if len(weights) == scope.tasks else weights.expand(scope.tasks, -1, -1, -1)

    def _choose(self, images: Tensor, window: tuple[Any, ...]) -> Tensor:
        if not self.decoder.states:
            return self.gain.new_ones(len(images), len(self.gain), 1)
        return firing_strengths(capsule_route(images, self.decoder.capsules[self.capsule], *window))

    def _choose_alone(self, images: Tensor, window: tuple[Any, ...]) -> Tensor:
        if not self.training:
            return self.running_choice[None]
        choice = self._choose(images, window)
        with torch.no_grad():
            self.running_choice.lerp_(choice[0].to(self.running_choice.dtype), _MOMENTUM)
        return choice


class DCNLinear(DCNLayer):
    """`nn.Linear` with decoded weights. Set `normed` if a norm layer follows, so that their gain starts at 1."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        decoder: Decoder,
        normed: bool = False,
    ) -> None:
        super().__init__(
            nn.Linear(in_features, out_features, bias, "meta"), in_features, decoder, normed, device, dtype
        )
        self.in_features, self.out_features = in_features, out_features

    def forward(self, input: Tensor) -> Tensor:
        scope = current_scope()
        rows = as_rows(scope, input)
        weight = self._decode(scope, rows.view(*rows.shape, 1, 1), 1).squeeze(1)
        return linear(rows, weight, scope.optional(self.bias), input)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}"


class DCNConv2d(DCNLayer):
    """`nn.Conv2d` with decoded weights. Set `normed` if a norm layer follows, so that their gain starts at 1."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int | tuple[int, int] = 1,
        padding: str | int | tuple[int, int] = 0,
        dilation: int | tuple[int, int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: Any = "zeros",
        device: Any = None,
        dtype: Any = None,
        *,
        decoder: Decoder,
        normed: bool = False,
    ) -> None:
        template = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode, "meta"
        )
        super().__init__(template, in_channels, decoder, normed, device, dtype)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.conv, self._description = Convolution.of(template), template.extra_repr()

    def forward(self, input: Tensor) -> Tensor:
        if input.dim() == 3:
            return self.forward(input[None])[0]
        scope, conv = current_scope(), self.conv
        images = conv.images(scope, input)
        tiles = self._decode(scope, images, conv.kernel_size, conv.stride, conv.padding, conv.dilation)
        weight = tiles.unflatten(1, conv.kernel_size).permute(0, 3, 4, 1, 2)
        return scope.returned(conv.apply(images, weight, scope.optional(self.bias)))

    def extra_repr(self) -> str:
        return self._description
