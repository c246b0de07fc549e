"""Ops that others can be fused into, as a network calls them, and how they run on the kernels."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dcn_kernels import backends, internals
from dcn_kernels.ops.activation import activation
from dcn_kernels.ops.checks import Pool, pool_code, pool_output, window_output
from dcn_kernels.ops.conv_relu_pool import conv_relu_pool, patch_moments
from dcn_kernels.ops.task_conv2d import grouped_conv2d
from dcn_kernels.ops.task_norm import Activation, activate_and_pool, affine, fold_moments, task_norm
from dcn_kernels.tasks.axis import TaskAxis
from dcn_kernels.tasks.norms import NormCall, NormLedger, Source

_SMALL_PATCH = 32  # up to 3x3 on colour images; past it, convolving twice costs more than storing the result

Pairs = tuple[int, int]


class Conv(NamedTuple):
    """The arguments of `conv2d`, on `[N, C, H, W]`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    stride: Pairs
    padding: Pairs
    dilation: Pairs
    groups: int

    @property
    def shape(self) -> tuple[int, ...]:
        window = *self.weight.shape[2:], *self.stride, *self.padding, *self.dilation
        return len(self.x), len(self.weight), *window_output(*self.x.shape[2:], *window)

    def can_fold(self, axis: TaskAxis) -> bool:
        """Whether a norm, a ReLU and any pool could follow without its output being stored, and would gain by it."""
        return (
            self.groups == 1
            and self.weight.shape[1:].numel() <= _SMALL_PATCH
            and not axis.held(self.x)[0].requires_grad
            and backends.choose(self.x) != "reference"
        )

    def beats_torch(self, axis: TaskAxis) -> bool:
        """Whether the C++ kernel is faster even with one set of filters."""
        x = self.x
        return (
            (self.weight.shape[2:], self.stride, self.dilation, self.groups) == ((3, 3), (1, 1), (1, 1), 1)
            and min(self.weight.shape[:2]) >= 32
            and axis.size * len(x) * x.shape[2] * x.shape[3] >= 64
            and x.dtype in (torch.float32, torch.float64)
            and backends.choose(x) == "cpu"
            and not torch.is_autocast_enabled("cpu")
        )

    def compute(self, axis: TaskAxis, ledger: NormLedger) -> Tensor:
        """`[T, N, O, H', W']`"""
        window = self.stride, self.padding, self.dilation, self.groups
        if not axis.is_batched or axis.varies(self.weight, self.bias):
            return grouped_conv2d(axis.take(self.x), axis.take(self.weight), axis.take(self.bias), *window)
        images = axis.take(self.x).flatten(0, 1)
        if self.beats_torch(axis):
            y = grouped_conv2d(images[None], _one(self.weight), _one(self.bias), *window).squeeze(0)
        else:
            y = torch.conv2d(images, self.weight, self.bias, *window)
        return y.unflatten(0, (axis.size, -1))


class Normed(NamedTuple):
    """A batch norm of `[N, C, ...]` or of a convolution, then an activation and a 2x2 pool."""

    x: Tensor | Conv
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    call: NormCall
    activation: Activation = None
    pool: Pool = None
    negative_slope: float = 0.01

    @property
    def shape(self) -> tuple[int, ...]:
        return pooled_shape(self.x.shape, self.pool)

    def compute(self, axis: TaskAxis, ledger: NormLedger) -> Tensor:
        """`[T, N, C, ...]`"""
        call, own = self.call, axis.varies(self.weight, self.bias, self.call.given)
        conv = self._foldable(axis, own)
        if conv:
            x = axis.take(conv.x)
        else:
            x = self.x.compute(axis, ledger) if isinstance(self.x, Conv) else axis.take(self.x)
        if call.source is Source.ALL_TASKS and own:
            raise ValueError(f"the statistics of {call.key!r} span the tasks, so they cannot have their own weights")
        together = call.source is not Source.TASK and not own  # then the kernels see one task of all the samples
        take, shape = _one if together else axis.take, self.x.shape
        images = x if len(shape) == 4 else x.reshape(*x.shape[:3], -1, 1)
        images = images.flatten(0, 1)[None] if together else images
        like = images if conv is None else take(conv.weight)
        weight, bias = affine(take(self.weight), take(self.bias), like, len(images), shape[1])
        moments = take(call.given)
        if conv:
            y, moments = self._folded(images, conv, like, take(conv.bias), weight, bias, moments)
        else:
            options: dict[str, Any] = {"eps": self.eps, "activation": self.activation, "pool": self.pool}
            y, moments = task_norm(images, weight, bias, moments, negative_slope=self.negative_slope, **options)
        if call.given is None:
            ledger.observe(call, moments, images.shape[1] * torch.Size(shape[2:]).numel())
            if call.source is Source.TASK and ledger.norms.measure and call.key is not None:
                ledger.measured[call.key] = axis.give(moments if conv else _differentiable(moments, images))
        y = y.squeeze(0).unflatten(0, (axis.size, -1)) if together else y
        return y if len(shape) == 4 else y.reshape(x.shape)

    def _foldable(self, axis: TaskAxis, has_own_weights: bool) -> Conv | None:
        """The convolution before the norm, if the whole block is one that `conv_relu_pool` computes."""
        conv = self.x
        if not isinstance(conv, Conv) or self.activation != "relu":
            return None
        is_shared = not (has_own_weights or axis.varies(conv.weight, conv.bias))
        return conv if is_shared or self.call.source is Source.TASK else None

    def _folded(self, images: Tensor, conv: Conv, *tensors: Any) -> tuple[Tensor, Tensor]:
        """Fold the norm into the filters, so that one op does the rest."""
        filters, conv_bias, weight, bias, moments = tensors
        window = conv.stride, conv.padding, conv.dilation
        if moments is None:
            moments = _output_moments(filters, conv_bias, *patch_moments(images, filters.shape[3:], *window))
        scale, shift = fold_moments(weight, bias, moments, self.eps)
        if conv_bias is not None:
            shift = torch.addcmul(shift, conv_bias, scale)
        return conv_relu_pool(images, filters * scale[:, :, None, None, None], shift, *window, pool=self.pool), moments


class Rectified(NamedTuple):
    """A ReLU or a leaky ReLU of `[N, C, H, W]` that no norm comes before, as at a residual block's end; then a pool."""

    x: Tensor
    activation: Activation
    negative_slope: float
    pool: Pool = None

    @property
    def shape(self) -> tuple[int, ...]:
        return pooled_shape(self.x.shape, self.pool)

    def compute(self, axis: TaskAxis, ledger: NormLedger) -> Tensor:
        x = axis.take(self.x)
        if self.pool:
            return activate_and_pool(x, self.activation, self.pool, self.negative_slope)
        # Torch's ReLU saves only its output, which the next layer saves too.
        return x.relu() if self.activation == "relu" else activation(x, "leaky_relu", 1.0, self.negative_slope)


class Fresh(NamedTuple):
    """A result that nothing else refers to yet, so that an op in place can make a new tensor instead.

    In place on the view that a kernel returns, autograd would copy every gradient into another layout.
    """

    x: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.x.shape)

    def compute(self, axis: TaskAxis, ledger: NormLedger) -> Tensor:
        return axis.take(self.x)


def pooled_shape(shape: tuple[int, ...], pool: Pool) -> tuple[int, ...]:
    if pool is None:
        return tuple(shape)
    return *shape[:2], *pool_output(shape[2], shape[3], pool_code(pool, shape[2], shape[3]))


def _one(x: Any) -> Any:
    return None if x is None else x[None]


def _output_moments(filters: Tensor, bias: Tensor | None, mean: Tensor, covariance: Tensor) -> Tensor:
    """The mean and variance `[T, 2, O]` of a convolution's output, summed in the precision of those of its patches."""
    rows = filters.permute(0, 1, 3, 4, 2).flatten(2).to(covariance.dtype)
    mean = (rows @ mean[:, :, None]).squeeze(2)
    variance = ((rows @ covariance) * rows).sum(2).relu()
    moments = torch.stack((mean if bias is None else mean + bias, variance), 1)
    return moments if filters.dtype == torch.float64 else moments.float()


def _differentiable(moments: Tensor, images: Tensor) -> Tensor:
    """The `moments` that `task_norm` took from `images`, as a function of them."""
    if internals.transformed():
        return torch.stack(torch.var_mean(images, (1, 3, 4), correction=0)[::-1], 1)
    return _Moments.apply(images, moments) if images.requires_grad and torch.is_grad_enabled() else moments


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, moments: Tensor) -> Tensor:
        moments = moments.clone()
        ctx.save_for_backward(images, moments)
        return moments

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        images, moments = ctx.saved_tensors
        of_mean, of_variance = (grad * (moments[:, 0].numel() / images.numel())).unbind(1)
        offset = torch.addcmul(of_mean, of_variance, moments[:, 0], value=-2)[:, None, None, None]
        pixels = torch.addcmul(offset, images.movedim(2, 4), of_variance[:, None, None, None], value=2)
        return pixels.movedim(4, 2).to(images.dtype), None
