"""Layers whose weights are decoded from latent codes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from dcn_kernels.nn.decoder import Decoder, uniform
from dcn_kernels.nn.forms import ConvForm, Form, LinearForm
from dcn_kernels.ops.capsule_route import capsule_route
from dcn_kernels.ops.decoder_mix import decoder_mix
from dcn_kernels.ops.firing_strengths import firing_strengths
from dcn_kernels.ops.one_task import for_one_task
from dcn_kernels.ops.tile_norm import tile_norm

_MOMENTUM = 0.1


@for_one_task(1)
def _route(images: Tensor, capsule: Tensor, *window: Any) -> Tensor:
    return firing_strengths(capsule_route(images, capsule, *window))


def _decode(hidden: Tensor, choice: Tensor, *layer: Any) -> Tensor:
    heads_weight, heads_bias, lambd, tile, gain, shift, size = layer
    tiles = decoder_mix(hidden, heads_weight, heads_bias, choice, lambd).unflatten(2, (tile, tile))
    return tile_norm(tiles, gain, shift, size)


_decode_one = for_one_task(2)(_decode)


class DCNLayer(nn.Module, ABC):
    """A layer with one latent code per kernel position, and a choice among the decoder's heads made from its input.

    In a DCN learner the choice is each task's own. Alone, the layer is like batch norm: in training the batch makes the
    choice, and evaluation uses the running mean of those choices, so that a sample's output is its own.
    """

    running_choice: Tensor

    # A learner sets these for one pass. The layer works out whatever it is not given.
    hidden: Tensor | None = None
    """The codes after `Decoder.hidden`, `[P, G, I]`."""
    choice: Tensor | None = None
    """`[P, S]`. Given `hidden`, the layer leaves the choice of its first call here."""
    tiles: Tensor | None = None
    """The decoded weights, `[P, out, in]`."""

    def __init__(self, form: Form, channels: int, decoder: Decoder, normed: bool, device: Any, dtype: Any) -> None:
        super().__init__()
        if not isinstance(decoder, Decoder):
            raise TypeError(f"decoder must be a dcn_kernels.nn.Decoder, not {type(decoder).__name__}")
        (positions, outputs, inputs), heads = form.size, 2**decoder.states
        fan_in, (groups, width) = inputs * positions, decoder.latent
        self.form, self.channels, self.size = form, channels, (outputs, inputs)
        self.latent = uniform(1 + groups * width / (2 * positions), positions, groups, width)
        self.gain = nn.Parameter(torch.full((positions,), 1.0 if normed else (3 * fan_in) ** -0.5))
        self.shift = nn.Parameter(torch.zeros(positions))
        self.bias = uniform(fan_in, outputs) if form.has_bias else None
        self.register_buffer("running_choice", torch.full((positions, heads), 1 / heads))
        self.to(decoder.glt.device if device is None else device, dtype or decoder.glt.dtype)
        self.decoder, self.capsule = decoder, decoder.add_capsule(channels, positions)

    def forward(self, input: Tensor) -> Tensor:
        return self.form.apply(input, self._tiles_for(input) if self.tiles is None else self.tiles, self.bias)

    def decode(self, hidden: Tensor, choice: Tensor) -> Tensor:
        """T sets of weights `[T, P, out, in]`, from hidden codes `[T, P, G, I]` and choices `[T, P, S]`."""
        return _decode(hidden, choice, *self._decoding())

    def _decoding(self) -> tuple[Any, ...]:
        decoder = self.decoder
        return decoder.heads_weight, decoder.heads_bias, decoder.lambd, decoder.tile, self.gain, self.shift, self.size

    def _tiles_for(self, x: Tensor) -> Tensor:
        images, window = self._as_images(x)
        if images.shape[1] != self.channels:
            raise ValueError(f"{type(self).__name__} expects {self.channels} input channels, got {images.shape[1]}")
        if self.hidden is not None:
            if self.choice is None:
                self.choice = self._choose(images, window)
            return _decode_one(self.hidden, self.choice, *self._decoding())
        (hidden,), _ = self.decoder.hidden([self.latent[None]])
        choice = self._choose(images, window) if self.training else self.running_choice
        if self.training:
            with torch.no_grad():
                self.running_choice.lerp_(choice.to(self.running_choice.dtype), _MOMENTUM)
        return _decode_one(hidden.squeeze(0), choice, *self._decoding())

    def _choose(self, images: Tensor, window: tuple[Any, ...]) -> Tensor:
        if not self.decoder.states:
            return self.gain.new_ones(len(self.gain), 1)
        return _route(images, self.decoder.capsules[self.capsule], *window)

    @abstractmethod
    def _as_images(self, x: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
        """The input as `[N, C, H, W]`, and the window that `capsule_route` puts on it."""

    def extra_repr(self) -> str:
        return self.form.stock.extra_repr()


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
        form = LinearForm(nn.Linear(in_features, out_features, bias, "meta"))
        super().__init__(form, in_features, decoder, normed, device, dtype)
        self.in_features, self.out_features = in_features, out_features

    def _as_images(self, x: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
        return x.reshape(-1, x.shape[-1], 1, 1), (1,)


class DCNConv2d(DCNLayer):
    """`nn.Conv2d` with decoded weights. Set `normed` if a norm layer follows, so that their gain starts at 1."""

    form: ConvForm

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
        super().__init__(ConvForm(template), in_channels, decoder, normed, device, dtype)
        self.in_channels, self.out_channels = in_channels, out_channels

    def _as_images(self, x: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
        return self.form.pad(x[None] if x.dim() == 3 else x), (self.form.stock.kernel_size, *self.form.window)
