"""Group and instance norms, on the kernels of batch and layer norm."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from dcn_kernels.ops.checks import Pool
from dcn_kernels.ops.task_layer_norm import task_layer_norm
from dcn_kernels.ops.task_norm import MAX_GROUP, Activation, activate_and_pool, affine, task_norm
from dcn_kernels.tasks.axis import TaskAxis
from dcn_kernels.tasks.blocks import pooled_shape
from dcn_kernels.tasks.norms import NormLedger


class GroupNormed(NamedTuple):
    """A group norm of `[N, C, ...]`, then an activation and a 2x2 pool."""

    x: Tensor
    groups: int
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    activation: Activation = None
    pool: Pool = None
    negative_slope: float = 0.01

    @property
    def shape(self) -> tuple[int, ...]:
        return pooled_shape(self.x.shape, self.pool)

    def compute(self, axis: TaskAxis, ledger: NormLedger) -> Tensor:
        """`[T, N, C, ...]`"""
        x = axis.take(self.x)
        images, (tasks, samples, channels) = x if x.dim() == 5 else x.reshape(*x.shape[:3], -1, 1), x.shape[:3]
        weight, bias = affine(axis.take(self.weight), axis.take(self.bias), x, tasks, channels)
        group = channels // self.groups
        if group <= MAX_GROUP and images.shape[3:].numel() > 1:  # a batch norm with each sample as a task
            weight, bias = (each[:, None].expand(-1, samples, -1).flatten(0, 1) for each in (weight, bias))
            y, _ = task_norm(
                images.flatten(0, 1)[:, None],
                weight,
                bias,
                eps=self.eps,
                activation=self.activation,
                pool=self.pool,
                negative_slope=self.negative_slope,
                group=group,
            )
            y = y.squeeze(1).unflatten(0, (tasks, samples))
        else:  # a layer norm with each group as a row
            rows = images.reshape(tasks, samples * self.groups, -1)
            standard = task_layer_norm(rows, eps=self.eps).view(images.shape)
            y = activate_and_pool(standard, self.activation, self.pool, self.negative_slope, weight, bias)
        if x.dim() == 5:
            return y
        return y.reshape(x.shape).contiguous() if x.is_contiguous() else y.reshape(x.shape)
