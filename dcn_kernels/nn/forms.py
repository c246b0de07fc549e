"""`nn.Linear` and `nn.Conv2d` without their weights: what a layer that makes its own weights does with them.

Those weights are tiles `[P, out, in]`, one for each kernel position.
"""

from __future__ import annotations

import copy
from typing import Any

import torch.nn.functional as fn
from torch import Tensor, nn

from dcn_kernels import internals
from dcn_kernels.ops.task_conv2d import grouped_conv2d, task_linear


class Form:
    """Made from a stock layer on the meta device."""

    def __init__(self, stock: Any) -> None:
        self.stock, self.has_bias = stock, stock.bias is not None
        outputs, inputs, *kernel = self.shape = stock.weight.shape
        self.size = (kernel[0] * kernel[1] if kernel else 1), outputs, inputs

    def weight(self, tiles: Tensor) -> Tensor:
        """Tiles `[..., P, out, in]` in the shape of the stock layer's weight."""
        raise NotImplementedError

    def apply(self, x: Tensor, tiles: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError

    def apply_each(self, x: Tensor, tiles: Tensor, bias: Tensor | None) -> Tensor:
        """`apply` to T equal parts of a batch, each with its own tiles `[T, P, out, in]` and bias `[T, out]`."""
        raise NotImplementedError

    def module(self, tiles: Tensor, bias: Tensor | None) -> nn.Module:
        """The stock layer, with a copy of these weights."""
        layer = copy.deepcopy(self.stock)
        layer.weight = nn.Parameter(self.weight(tiles).detach().contiguous().clone())
        layer.bias = None if bias is None else nn.Parameter(bias.detach().clone())
        return layer


class LinearForm(Form):
    def weight(self, tiles: Tensor) -> Tensor:
        return tiles.squeeze(-3)

    def apply(self, x: Tensor, tiles: Tensor, bias: Tensor | None) -> Tensor:
        return fn.linear(x, self.weight(tiles), bias)

    def apply_each(self, x: Tensor, tiles: Tensor, bias: Tensor | None) -> Tensor:
        rows = _parts(x if x.dim() > 1 else x[None], len(tiles)).flatten(1, -2)
        return task_linear(rows, self.weight(tiles), bias).reshape(*x.shape[:-1], -1)


class ConvForm(Form):
    def __init__(self, stock: nn.Conv2d) -> None:
        super().__init__(stock)
        left, right, top, bottom = border = internals.conv_border(stock)
        self.mode = "constant" if stock.padding_mode == "zeros" else stock.padding_mode
        symmetric_zeros = self.mode == "constant" and left == right and top == bottom
        self.border = None if symmetric_zeros else border
        self.window: tuple[Any, Any, Any] = stock.stride, (top, left) if symmetric_zeros else (0, 0), stock.dilation
        """The stride, padding and dilation that go with the result of `pad`."""

    def pad(self, x: Tensor) -> Tensor:
        if x.dim() != 4:
            raise ValueError(f"a convolution's input must have shape [batch, C, H, W], got {list(x.shape)}")
        return x if self.border is None else fn.pad(x, self.border, self.mode)

    def weight(self, tiles: Tensor) -> Tensor:
        return tiles.unflatten(-3, self.shape[2:]).movedim((-4, -3), (-2, -1))

    def apply(self, x: Tensor, tiles: Tensor, bias: Tensor | None) -> Tensor:
        if x.dim() == 3:
            return self.apply(x[None], tiles, bias)[0]
        return fn.conv2d(self.pad(x), self.weight(tiles), bias, *self.window, self.stock.groups)

    def apply_each(self, x: Tensor, tiles: Tensor, bias: Tensor | None) -> Tensor:
        if x.dim() == 3:
            return self.apply_each(x[None], tiles, bias)[0]
        images = _parts(self.pad(x), len(tiles))
        return (
            grouped_conv2d(images, self.weight(tiles), bias, *self.window, self.stock.groups).flatten(0, 1).contiguous()
        )


def _parts(x: Tensor, count: int) -> Tensor:
    if len(x) % count:
        raise ValueError(f"{len(x)} samples do not divide into a batch of {count} tasks")
    return x.unflatten(0, (count, -1))
