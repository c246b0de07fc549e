"""Linear and convolutional layers that use each task's own weights when a scope adapts them."""

from __future__ import annotations

from torch import Tensor, nn

from dcn_kernels.nn.functional import Convolution, as_rows, linear
from dcn_kernels.nn.scope import current_scope


class TaskLinear(nn.Linear):
    """`nn.Linear` that a learner can adapt."""

    def forward(self, input: Tensor) -> Tensor:
        scope = current_scope()
        if not scope.adapts(self.weight, self.bias):
            return super().forward(input)
        return linear(as_rows(scope, input), scope.value(self.weight), scope.optional(self.bias), input)


class TaskConv2d(nn.Conv2d):
    """`nn.Conv2d` that a learner can adapt."""

    def forward(self, input: Tensor) -> Tensor:
        scope = current_scope()
        if not scope.adapts(self.weight, self.bias):
            return super().forward(input)
        conv = Convolution.of(self)
        return conv.apply(conv.images(scope, input), scope.value(self.weight), scope.optional(self.bias))
