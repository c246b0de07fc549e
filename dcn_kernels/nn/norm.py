"""Batch norm, fused with the activation and pool that follow it."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dcn_kernels.nn.scope import TaskScope, current_scope
from dcn_kernels.ops.checks import Pool
from dcn_kernels.ops.task_norm import Activation, task_norm


@torch.no_grad()
def track_moments(running: Tensor, moments: Tensor, count: int, momentum: float) -> None:
    """Move `running` `[2, C]` toward the mean and the unbiased variance of a batch of `count` values."""
    running.lerp_(moments.to(running.dtype), momentum)
    running[1].add_(moments[1], alpha=momentum / max(count - 1, 1))


def initial_moments(*shape: int) -> Tensor:
    """A mean of 0 and a variance of 1, `[..., 2, C]`."""
    return torch.stack((torch.zeros(shape), torch.ones(shape)), -2)


class NormPlan(NamedTuple):
    """How a `BatchNorm` treats a batch."""

    scope: TaskScope
    """Each of its tasks is normalised apart."""
    samples: int
    """How many leading samples of each give the moments."""
    moments: Tensor | None
    """The moments, if the batch does not give them."""
    weight: Tensor
    bias: Tensor


class BatchNorm(nn.Module):
    """Batch norm of `[batch, C, ...]`, then an activation and, on images, a 2x2 pool.

    With `per_task`, each task has its own moments, in training and evaluation alike. Without, it is torch's batch norm:
    moments over all tasks together in training, running moments in evaluation.
    """

    running: Tensor | None

    def __init__(
        self,
        channels: int,
        *,
        per_task: bool,
        activation: Activation = None,
        pool: Pool = None,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
    ) -> None:
        super().__init__()
        self.channels, self.per_task, self.eps, self.momentum = channels, per_task, eps, momentum
        self.activation: Activation = activation
        self.pool: Pool = pool
        self.weight = nn.Parameter(torch.ones(channels)) if affine else None
        self.bias = nn.Parameter(torch.zeros(channels)) if affine else None
        self.register_buffer("running", None if per_task else initial_moments(channels))

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() < 2 or x.shape[1] != self.channels or (self.pool and x.dim() != 4):
            axes = "H, W" if self.pool else "..."
            raise ValueError(f"the input must have shape [batch, {self.channels}, {axes}], got {list(x.shape)}")
        scope, samples, moments, weight, bias = self.plan(x)
        images = scope.split(x if x.dim() == 4 else x.reshape(len(x), self.channels, -1, 1))
        y, moments = task_norm(
            images, weight, bias, moments, samples=samples, eps=self.eps, activation=self.activation, pool=self.pool
        )
        self.observe(moments, x.numel() // self.channels)
        return scope.returned(y.flatten(0, 1) if x.dim() == 4 else y.reshape(x.shape))

    def plan(self, x: Tensor) -> NormPlan:
        scope, moments = current_scope(), None
        if self.running is not None:
            if not scope.adapts(self.weight, self.bias):
                scope = TaskScope(1, 1)
            elif self.training:
                raise ValueError("a BatchNorm whose moments span the tasks cannot be adapted; use per_task=True")
            if not self.training:
                moments = self.running.expand(scope.tasks, -1, -1)
        samples = len(x) // scope.tasks
        if scope.support is not None:
            samples = samples * scope.support // scope.samples
        weight = x.new_ones(self.channels) if self.weight is None else self.weight
        bias = x.new_zeros(self.channels) if self.bias is None else self.bias
        return NormPlan(scope, samples, moments, scope.value(weight), scope.value(bias))

    def observe(self, moments: Tensor, count: int) -> None:
        if self.running is not None and self.training:
            track_moments(self.running, moments[0], count, self.momentum)

    def extra_repr(self) -> str:
        return f"{self.channels}, per_task={self.per_task}, activation={self.activation}, pool={self.pool}"
