"""Layers whose weights a linear map generates from a code for each task, as in LGM-Net and LEO."""

from __future__ import annotations

import math
from abc import ABC
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as fn
from torch import Tensor, nn

from dcn_kernels.nn.forms import ConvForm, Form, LinearForm
from dcn_kernels.ops.task_conv2d import task_linear

Filters = Literal["unit", "plain", "gaussian"]


class Weights(NamedTuple):
    """A generated layer's weights in T tasks."""

    weight: Tensor
    """`[T, P, out, in]`, for P kernel positions."""
    bias: Tensor | None


class GeneratedLayer(nn.Module, ABC):
    """A layer with no weights of its own: each task's come from its code, a vector of `code_size` values.

    Call it as `layer(x, code)`, with codes `[T, code_size]` and T tasks folded into the batch axis of `x`. In a
    learner, call it as `layer(x)`: the learner supplies the weights.

    `filters` says what becomes of the generator's output. `unit` scales each filter to unit L2 norm (LGM-Net), and
    `plain` leaves it. `gaussian` also generates a scale for each weight, and samples the weights in training (LEO).
    """

    # A learner sets these for one pass: one task's share of what `generate` returns.
    tiles: Tensor | None = None
    bias: Tensor | None = None

    def __init__(self, form: Form, code_size: int, filters: Filters, device: Any, dtype: Any) -> None:
        super().__init__()
        if filters not in ("unit", "plain", "gaussian"):
            raise ValueError(f"filters must be 'unit', 'plain' or 'gaussian', not {filters!r}")
        if not isinstance(code_size, int) or code_size < 1:
            raise ValueError(f"code_size must be a positive int, got {code_size!r}")
        self.form, self.size, self.code_size, self.filters = form, form.size, code_size, filters
        outputs, count = form.size[1], math.prod(form.size)
        self.to_weight = nn.Linear(code_size, count, True, device, dtype)
        self.to_scale = nn.Linear(code_size, count, True, device, dtype) if filters == "gaussian" else None
        self.to_bias = nn.Linear(code_size, outputs, True, device, dtype) if form.has_bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Glorot's rule for the maps taken as one. Filters that are not normalised start around torch's usual ones."""
        maps = [each for each in (self.to_weight, self.to_scale, self.to_bias) if each is not None]
        bound = math.sqrt(6 / (self.code_size + sum(each.out_features for each in maps)))
        for each in maps:
            nn.init.uniform_(each.weight, -bound, bound)
            nn.init.zeros_(each.bias)
        if self.filters != "unit":
            bound = (self.size[0] * self.size[2]) ** -0.5
            nn.init.uniform_(self.to_weight.bias, -bound, bound)

    def generate(self, code: Tensor, sample: bool | None = None) -> Weights:
        """The weights of T tasks, from their codes `[T, code_size]`. By default, they are sampled in training."""
        if code.dim() != 2 or code.shape[1] != self.code_size or not len(code):
            raise ValueError(f"code must have shape [tasks, {self.code_size}], got {list(code.shape)}")
        weight = self._by_position(self.to_weight, code)
        if self.to_scale is not None and (self.training if sample is None else sample):
            offset = math.sqrt(2 / (self.code_size + self.to_scale.out_features)) - 1
            # `threshold` is `clamp_min` with a backward pass that is several times as fast on a CPU.
            scale = fn.threshold(self._by_position(self.to_scale, code).exp() + offset, 1e-10, 1e-10, inplace=True)
            weight = torch.addcmul(weight, scale, torch.randn_like(weight))
        weight = weight.transpose(0, 1).contiguous().unflatten(2, self.size[1:])
        if self.filters == "unit":
            weight = weight * torch.rsqrt(weight.square().sum(3, keepdim=True).sum(1, keepdim=True) + 1e-12)
        return Weights(weight, None if self.to_bias is None else self.to_bias(code))

    def _by_position(self, generator: nn.Linear, code: Tensor) -> Tensor:
        """`generator(code)` as `[P, T, out * in]`. With each kernel position as a task, the product stays in cache."""
        weight, bias = (each.unflatten(0, (self.size[0], -1)) for each in (generator.weight, generator.bias))
        return task_linear(code.expand(len(weight), -1, -1), weight, bias)

    def forward(self, input: Tensor, code: Tensor | None = None) -> Tensor:
        if code is not None:
            return self.form.apply_each(input, *self.generate(code))
        if self.tiles is None:
            raise ValueError(f"{type(self).__name__} needs a code: call it as layer(x, code), or in LGMNet or LEO")
        return self.form.apply(input, self.tiles, self.bias)

    def extra_repr(self) -> str:
        return f"{self.form.stock.extra_repr()}, filters={self.filters}"


class GeneratedLinear(GeneratedLayer):
    """`nn.Linear` with generated weights."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        code_size: int = 32,
        filters: Filters = "unit",
    ) -> None:
        super().__init__(
            LinearForm(nn.Linear(in_features, out_features, bias, "meta")), code_size, filters, device, dtype
        )
        self.in_features, self.out_features = in_features, out_features


class GeneratedConv2d(GeneratedLayer):
    """`nn.Conv2d` with generated weights."""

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
        code_size: int = 32,
        filters: Filters = "unit",
    ) -> None:
        template = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode, "meta"
        )
        super().__init__(ConvForm(template), code_size, filters, device, dtype)
        self.in_channels, self.out_channels = in_channels, out_channels
