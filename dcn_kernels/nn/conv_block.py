from __future__ import annotations

import torch
from torch import Tensor, nn

from dcn_kernels import backends
from dcn_kernels.nn.functional import Convolution
from dcn_kernels.nn.norm import BatchNorm
from dcn_kernels.nn.scope import current_scope
from dcn_kernels.nn.task_layers import TaskConv2d
from dcn_kernels.nn.twin import has_hooks
from dcn_kernels.ops.checks import window_output
from dcn_kernels.internals import transformed
from dcn_kernels.ops.conv_relu_pool import conv_relu_pool, patch_moments
from dcn_kernels.ops.task_norm import fold_moments

_SMALL_PATCH = 32  # up to 3x3 on colour images; past it, convolving twice costs more than storing the result


class ConvBlock(nn.Module):
    """`norm(conv(x))`. On a network's input images, a block with ReLU and a pool stores nothing before the pool."""

    def __init__(self, conv: TaskConv2d, norm: BatchNorm) -> None:
        super().__init__()
        self.conv, self.norm = conv, norm

    def forward(self, x: Tensor) -> Tensor:
        return self._folded(x) if self._folds(x) else self.norm(self.conv(x))

    def _folds(self, x: Tensor) -> bool:
        """Whether folding is faster, and loses nothing: no derivative by `x`, and no hook on the layers it bypasses."""
        conv, norm = self.conv, self.norm
        return (
            not (x.requires_grad or transformed() or has_hooks(conv) or has_hooks(norm))
            and x.dim() == 4
            and x.shape[1] == conv.in_channels
            and conv.weight.numel() <= _SMALL_PATCH * conv.out_channels
            and conv.groups == 1
            and norm.activation == "relu"
            and norm.pool is not None
            and (norm.per_task or not current_scope().adapts(conv.weight, conv.bias))
            and backends.choose(x) != "reference"
        )

    def _folded(self, x: Tensor) -> Tensor:
        """Fold the norm into the filters, so that one op does the rest."""
        scope, samples, moments, scale, shift = self.norm.plan(x)
        conv = Convolution.of(self.conv)
        images, window = conv.images(scope, x), (conv.stride, conv.padding, conv.dilation)
        filters, bias = scope.value(self.conv.weight), scope.optional(self.conv.bias)
        if moments is None:
            moments = _output_moments(filters, bias, *patch_moments(images[:, :samples], conv.kernel_size, *window))
            height, width = window_output(*images.shape[3:], *conv.kernel_size, *(n for pair in window for n in pair))
            self.norm.observe(moments, samples * height * width)
        scale, shift = fold_moments(scale, shift, moments, self.norm.eps)
        if bias is not None:
            shift = torch.addcmul(shift, bias, scale)
        filters = filters * scale[:, :, None, None, None]
        return scope.returned(conv_relu_pool(images, filters, shift, *window, pool=self.norm.pool).flatten(0, 1))


def _output_moments(filters: Tensor, bias: Tensor | None, mean: Tensor, covariance: Tensor) -> Tensor:
    """The mean and variance `[T, 2, O]` of a convolution's output, from those of its patches, in float64."""
    rows = filters.permute(0, 1, 3, 4, 2).flatten(2).double()
    mean = (rows * mean[:, None]).sum(2)
    variance = ((rows @ covariance) * rows).sum(2).clamp_min(0)
    return torch.stack((mean if bias is None else mean + bias, variance), 1)
