"""Linear and convolutional layers that use each task's own weights when a scope adapts them."""

from __future__ import annotations

import torch
import torch.nn.functional as fn
from torch import Tensor, nn

from dcn_kernels import backends
from dcn_kernels.nn.functional import Convolution, as_rows, linear
from dcn_kernels.nn.scope import TaskScope, current_scope


class TaskLinear(nn.Linear):
    """`nn.Linear` that a learner can adapt."""

    def forward(self, input: Tensor) -> Tensor:
        scope = current_scope()
        if not scope.adapts(self.weight, self.bias):
            return super().forward(input)
        if input.shape[-1] != self.in_features:
            raise ValueError(f"a Linear layer of {self.in_features} inputs got shape {list(input.shape)}")
        return linear(as_rows(scope, input), scope.value(self.weight), scope.optional(self.bias), input)


class TaskConv2d(nn.Conv2d):
    """`nn.Conv2d` that a learner can adapt."""

    def forward(self, input: Tensor) -> Tensor:
        scope = current_scope()
        if not scope.adapts(self.weight, self.bias):
            if not self._beats_torch(input):
                return super().forward(input)
            scope = TaskScope(1, 1, contiguous=input.is_contiguous())
        _check_channels(self, input, "H", "W")
        conv = Convolution.of(self)
        return scope.returned(
            conv.apply(conv.images(scope, input), scope.value(self.weight), scope.optional(self.bias))
        )

    def _beats_torch(self, x: Tensor) -> bool:
        """Whether the C++ kernel is faster even with one set of filters, as it is with Winograd's method."""
        return (
            (self.kernel_size, self.stride, self.dilation, self.groups) == ((3, 3), (1, 1), (1, 1), 1)
            and min(self.in_channels, self.out_channels) >= 32
            and x.dim() == 4
            and min(x.shape[2:]) >= 6
            and len(x) * x.shape[2] * x.shape[3] >= 1024
            and x.dtype in (torch.float32, torch.float64)
            and backends.choose(x) == "cpu"
            and not torch.is_autocast_enabled("cpu")
        )


class TaskConv1d(nn.Conv1d):
    """`nn.Conv1d` that a learner can adapt."""

    def forward(self, input: Tensor) -> Tensor:
        scope = current_scope()
        if not scope.adapts(self.weight, self.bias):
            return super().forward(input)
        _check_channels(self, input, "L")
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        rows = scope.split(fn.pad(input, self._reversed_padding_repeated_twice, mode)[:, :, None])
        conv = Convolution((1, *self.kernel_size), (1, *self.stride), 0, (1, *self.dilation), self.groups, None, mode)
        return scope.returned(
            conv.apply(rows, scope.value(self.weight).unsqueeze(3), scope.optional(self.bias))[:, :, 0]
        )


def _check_channels(conv: nn.Conv1d | nn.Conv2d, x: Tensor, *axes: str) -> None:
    if x.dim() != 2 + len(axes) or x.shape[1] != conv.in_channels:
        raise ValueError(
            f"a convolution's input must have shape [batch, {conv.in_channels}, {', '.join(axes)}], got {list(x.shape)}"
        )
