"""A transposed convolution as an ordinary one, whose filters each make one phase of the stride (Shi et al., 2016)."""

from __future__ import annotations

from typing import NamedTuple

import torch.nn.functional as fn
from torch import Tensor

from dcn_kernels.ops.task_conv2d import task_conv2d
from dcn_kernels.tasks.axis import TaskAxis
from dcn_kernels.tasks.blocks import Pairs
from dcn_kernels.tasks.norms import NormLedger


class TransposedConv(NamedTuple):
    """The arguments of `conv_transpose2d`, on `[N, C, H, W]`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: Pairs
    padding: Pairs
    output_padding: Pairs

    @property
    def shape(self) -> tuple[int, ...]:
        axes = zip(self.x.shape[2:], self.weight.shape[2:], self.stride, self.padding, self.output_padding, strict=True)
        size = ((pixels - 1) * step + kernel - 2 * cut + extra for pixels, kernel, step, cut, extra in axes)
        return len(self.x), self.weight.shape[1], *size

    def compute(self, axis: TaskAxis, ledger: NormLedger) -> Tensor:
        x, weight, bias = map(axis.take, self[:3])
        return _by_phases(x, weight, bias, self.stride, self.padding, self.shape[2:])


def _by_phases(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pairs, padding: Pairs, size: tuple[int, ...]
) -> Tensor:
    """`[T, N, C, H, W], [T, C, O, kh, kw], [T, O] -> [T, N, O, *size]`, channels last."""
    (down, across), (top, left), (height, width) = stride, padding, size
    # The taps of a phase: enough to cover the kernel, and to reach the output's far edge.
    rows, columns = (
        max(-(-kernel // step), -(-(start + count) // step) - pixels + 1)
        for kernel, step, start, count, pixels in zip(weight.shape[3:], stride, padding, size, x.shape[3:], strict=True)
    )
    missing = 0, columns * across - weight.shape[4], 0, rows * down - weight.shape[3]
    filters = (fn.pad(weight, missing) if any(missing) else weight).unflatten(4, (-1, across)).unflatten(3, (-1, down))
    filters = filters.permute(0, 3, 5, 4, 6, 2, 1).flatten(3, 5)  # [T, rows, columns, phases * O, C]
    filters = filters.flip(1, 2) if rows * columns > 1 else filters
    bias = None if bias is None else bias[:, None].expand(-1, down * across, -1).flatten(1)
    phases = task_conv2d(x, filters.permute(0, 3, 4, 1, 2), bias, padding=(rows - 1, columns - 1))
    pixels = phases.movedim(2, 4).unflatten(4, (down, across, -1)).transpose(3, 4).flatten(4, 5).flatten(2, 3)
    if pixels.shape[2:4] != size:
        pixels = pixels[:, :, top : top + height, left : left + width].contiguous()
    return pixels.movedim(4, 2)
