"""Batch norm, fused with the activation and pool that follow it."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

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


class BatchNorm(nn.Module):
    """Batch norm of `[batch, C, ...]`, then an activation and, on images, a 2x2 pool, in one kernel.

    With `per_task` it keeps no running statistics, like torch's `track_running_stats=False`, so a learner gives it
    those of each task.
    """

    running: Tensor | None
    """The running mean and variance, `[2, C]`."""

    def __init__(
        self,
        channels: int,
        *,
        per_task: bool = False,
        activation: Activation = None,
        pool: Pool = None,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
    ) -> None:
        super().__init__()
        self.channels, self.eps, self.momentum = channels, eps, momentum
        self.activation: Activation = activation
        self.pool: Pool = pool
        self.weight = nn.Parameter(torch.ones(channels)) if affine else None
        self.bias = nn.Parameter(torch.zeros(channels)) if affine else None
        self.register_buffer("running", None if per_task else initial_moments(channels))

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() < 2 or x.shape[1] != self.channels or (self.pool and x.dim() != 4):
            axes = "H, W" if self.pool else "..."
            raise ValueError(f"the input must have shape [batch, {self.channels}, {axes}], got {list(x.shape)}")
        return normalize(x, self)

    def extra_repr(self) -> str:
        return f"{self.channels}, per_task={self.running is None}, activation={self.activation}, pool={self.pool}"


def normalize(x: Tensor, norm: BatchNorm) -> Tensor:
    """What `BatchNorm` computes. It is a function so that `dcn_kernels.tasks` can take it over."""
    if has_torch_function((x,)):
        return handle_torch_function(normalize, (x,), x, norm)
    images = x if x.dim() == 4 else x.reshape(x.shape[0], norm.channels, -1, 1)
    weight = x.new_ones(norm.channels) if norm.weight is None else norm.weight
    bias = x.new_zeros(norm.channels) if norm.bias is None else norm.bias
    fixed = None if norm.training or norm.running is None else norm.running[None]
    y, moments = task_norm(
        images[None], weight[None], bias[None], fixed, eps=norm.eps, activation=norm.activation, pool=norm.pool
    )
    if norm.training and norm.running is not None:
        track_moments(norm.running, moments[0], x.numel() // norm.channels, norm.momentum)
    y = y.squeeze(0) if x.dim() == 4 else y.reshape(x.shape)
    return y.contiguous() if x.is_contiguous() else y


class ConvBlock(nn.Module):
    """`norm(conv(x))`"""

    def __init__(self, conv: nn.Module, norm: nn.Module) -> None:
        super().__init__()
        self.conv, self.norm = conv, norm

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.conv(x))
