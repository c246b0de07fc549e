"""`nn.Linear` and `nn.Conv2d`, with all their options, on a folded batch of tasks with per-task weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as fn
from torch import Tensor, nn

from dcn_kernels.nn.scope import TaskScope
from dcn_kernels.ops.task_conv2d import task_conv2d, task_linear


def as_rows(scope: TaskScope, x: Tensor) -> Tensor:
    """`[T*N, ..., I] -> [T, rows, I]`"""
    if x.dim() == 1:
        x = x[None]
    return scope.split(x).flatten(1, -2)


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None, like: Tensor) -> Tensor:
    """`task_linear` on `as_rows(scope, like)`, with the leading axes of `like` restored."""
    return task_linear(rows, weight, bias).reshape(*like.shape[:-1], weight.shape[1])


@dataclass(frozen=True)
class Convolution:
    """The geometry of an `nn.Conv2d`."""

    kernel_size: Any
    stride: Any
    padding: Any
    """The part of the padding that the ops apply: symmetric zeros."""
    dilation: Any
    groups: int
    border: tuple[int, ...] | None
    """Any other padding, as `torch.nn.functional.pad` takes it."""
    mode: str

    @classmethod
    def of(cls, conv: nn.Conv2d) -> Convolution:
        left, right, top, bottom = border = tuple(conv._reversed_padding_repeated_twice)
        mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
        plain = mode == "constant" and left == right and top == bottom
        padding = (top, left) if plain else (0, 0)
        return cls(conv.kernel_size, conv.stride, padding, conv.dilation, conv.groups, None if plain else border, mode)

    def images(self, scope: TaskScope, x: Tensor) -> Tensor:
        """`[T*N, C, H, W] -> [T, N, C, H, W]`, with the border added."""
        if x.dim() != 4:
            raise ValueError(f"a convolution's input must have shape [batch, C, H, W], got {list(x.shape)}")
        return scope.split(x if self.border is None else fn.pad(x, self.border, self.mode))

    def apply(self, images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Convolve the result of `images` with `[T, O, C/groups, kh, kw]`, giving `[T*N, O, H', W']`."""
        if self.groups == 1:
            return task_conv2d(images, weight, bias, self.stride, self.padding, self.dilation).flatten(0, 1)
        tasks, split = len(images), (self.groups, -1)  # each group is a task of its own
        images = images.unflatten(2, split).transpose(1, 2).flatten(0, 1)
        weight = weight.unflatten(1, split).flatten(0, 1)
        bias = None if bias is None else bias.unflatten(1, split).flatten(0, 1)
        y = task_conv2d(images, weight, bias, self.stride, self.padding, self.dilation)
        y = y.unflatten(0, (tasks, self.groups)).permute(0, 2, 4, 5, 1, 3)
        return y.flatten(4).flatten(0, 1).permute(0, 3, 1, 2)
