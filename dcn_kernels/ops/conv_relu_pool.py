"""A network's first block without its largest tensor.

A convolution's batch moments follow from the moments of its input patches. With few input channels those are cheap, so
the norm folds into the filters, and the convolution's output need never be stored.
"""

from __future__ import annotations

import torch
from torch import Tensor

from dcn_kernels.backends.call import MEAN_POOL, NO_POOL
from dcn_kernels.backends.reference import conv_relu_pool as reference
from dcn_kernels.backends.reference import patch_moments as moments_reference
from dcn_kernels.ops.checks import Pair, Pool, check_shape, pool_code, pool_output, window, window_output
from dcn_kernels.ops.dispatch import run
from dcn_kernels.ops.op import Op, Shape
from dcn_kernels.ops.task_conv2d import check_conv

MAX_PATCH = 128


def _shape(x: Tensor, weight: Tensor, bias: Tensor, pool: int, *window: int) -> Shape:
    height, width = window_output(x.shape[2], x.shape[3], *window)
    return x.shape[0], x.shape[1], *pool_output(height, width, pool), weight.shape[3]


def _moments_shape(x: Tensor, *window: int) -> Shape:
    patch = window[0] * window[1] * x.shape[4]
    return x.shape[0], 1 + patch, patch


OP = Op(
    reference.conv_relu_pool,
    (True, True, True),
    _shape,
    examples=[
        ([(2, 2, 8, 8, 1), (2, 3, 3, 32, 1), (2, 32)], (pool, 3, 3, 1, 1, 1, 1, 1, 1)) for pool in (MEAN_POOL, NO_POOL)
    ],
    couples=((), (), ()),
    constant_inputs=(0,),
    low_precision=True,
)
MOMENTS_OP = Op(
    moments_reference.patch_moments,
    (True,),
    _moments_shape,
    examples=[([(2, 2, 8, 8, 3)], (3, 3, 1, 1, 1, 1, 1, 1))],
    constant_inputs=(0,),
)


def _check_images(x: Tensor, geometry: Shape) -> None:
    if (patch := x.shape[2] * geometry[0] * geometry[1]) > MAX_PATCH:
        raise ValueError(f"x has patches of C * kh * kw = {patch} values; the limit is {MAX_PATCH}")


def conv_relu_pool(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    pool: Pool = "mean",
) -> Tensor:
    """`pool(task_conv2d(x, weight, bias, ...).relu())` with a 2x2 pool or none. It is fused if x needs no gradient."""
    check_shape("bias", bias, "T O", {})
    geometry = check_conv(x, weight, bias, stride, padding, dilation)
    _check_images(x, geometry)
    options = pool_code(pool, *window_output(x.shape[3], x.shape[4], *geometry)), *geometry
    y, _ = run(OP, options, x=x.permute(0, 1, 3, 4, 2), weight=weight.permute(0, 3, 4, 1, 2), bias=bias)
    return y.permute(0, 1, 4, 2, 3)


def patch_moments(
    x: Tensor, kernel_size: Pair, stride: Pair = 1, padding: Pair = 0, dilation: Pair = 1
) -> tuple[Tensor, Tensor]:
    """The mean `[T, K]` and biased covariance `[T, K, K]` of the patches of images `[T, N, C, H, W]`.

    A patch is `[kh, kw, C]`, flattened to K. The results are float64 where the device has it, because a filter that
    finds edges cancels most of the covariance. It is fused if x needs no gradient.
    """
    check_shape("x", x, "T N C H W", {})
    geometry = window(x, kernel_size, stride, padding, dilation)
    _check_images(x, geometry)
    x = x.float() if x.is_floating_point() and x.element_size() < 4 else x
    moments = run(MOMENTS_OP, geometry, x=x.permute(0, 1, 3, 4, 2))[0]
    moments = moments.to(torch.float32 if x.is_mps else torch.float64, copy=True)
    _add_first_tap(moments, 2, x.shape[2])
    _add_first_tap(moments[:, 1:], 1, x.shape[2])
    return moments[:, 0], moments[:, 1:]


def _add_first_tap(moments: Tensor, axis: int, channels: int) -> None:
    """From the differences that the op measures back to the taps themselves, in place along one axis."""
    taps = moments.unflatten(axis, (-1, channels))
    taps.narrow(axis, 1, taps.shape[axis] - 1).add_(taps.narrow(axis, 0, 1))
