"""A convolution of volumes as one of images: each slice of the output sees the slices under its window as channels."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as fn
from torch import Tensor

from dcn_kernels.ops.task_conv2d import task_conv2d
from dcn_kernels.tasks.axis import TaskAxis
from dcn_kernels.tasks.norms import NormLedger


class Conv3d(NamedTuple):
    """The arguments of `conv3d`, on `[N, C, D, H, W]`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        axes = zip(self.x.shape[2:], self.weight.shape[2:], self.stride, self.padding, self.dilation, strict=True)
        size = ((voxels + 2 * pad - gap * (kernel - 1) - 1) // step + 1 for voxels, kernel, step, pad, gap in axes)
        return len(self.x), len(self.weight), *size

    def compute(self, axis: TaskAxis, ledger: NormLedger) -> Tensor:
        """`[T, N, O, D', H', W']`, channels last."""
        x, weight, bias = map(axis.take, self[:3])
        step, pad, gap, depth = self.stride[0], self.padding[0], self.dilation[0], self.shape[2]
        x = fn.pad(x.movedim(2, 5), (0, 0, 0, 0, 0, 0, pad, pad)) if pad else x.movedim(2, 5)
        starts = range(0, weight.shape[3] * gap, gap)
        images = torch.cat([x[:, :, start : start + (depth - 1) * step + 1 : step] for start in starts], 5)
        filters = weight.permute(0, 4, 5, 1, 3, 2).flatten(4).permute(0, 3, 4, 1, 2)
        stride, padding, dilation = ((each[1], each[2]) for each in (self.stride, self.padding, self.dilation))
        y = task_conv2d(images.flatten(1, 2).movedim(4, 2), filters, bias, stride, padding, dilation)
        return y.unflatten(1, (-1, depth)).transpose(2, 3)
