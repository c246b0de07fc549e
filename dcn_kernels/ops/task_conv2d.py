from __future__ import annotations

from torch import Tensor

from dcn_kernels.backends.reference import task_conv2d as reference
from dcn_kernels.ops.checks import Pair, check_shape, window, window_output
from dcn_kernels.ops.dispatch import run
from dcn_kernels.ops.op import Op, Shape


def _shape(x: Tensor, weight: Tensor, bias: Tensor | None, *window: int) -> Shape:
    tasks, samples, height, width, _ = x.shape
    return tasks, samples, *window_output(height, width, *window), weight.shape[3]


OP = Op(
    reference.task_conv2d,
    (True, True, True),
    _shape,
    examples=[
        ([(2, 2, 5, 5, 32), (2, 3, 3, 32, 32), (2, 32)], (3, 3, 1, 1, 1, 1, 1, 1)),
        ([(2, 1, 1, 37, 40), (2, 1, 1, 35, 40), (2, 35)], (1, 1, 1, 1, 0, 0, 1, 1)),
    ],
    couples=((1,), (0,), ()),
    low_precision=True,
)


def check_conv(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair, dilation: Pair) -> Shape:
    """Check the arguments of a convolution, and return its window."""
    sizes: dict[str, int] = {}
    check_shape("x", x, "T N C H W", sizes)
    check_shape("weight", weight, "T O C kh kw", sizes)
    if bias is not None:
        check_shape("bias", bias, "T O", sizes)
    return window(x, (int(sizes["kh"]), int(sizes["kw"])), stride, padding, dilation)


def task_conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, stride: Pair = 1, padding: Pair = 0, dilation: Pair = 1
) -> Tensor:
    """Convolve each task with its own filters: `[T, N, C, H, W], [T, O, C, kh, kw], [T, O] -> [T, N, O, H', W']`.

    Equal to `torch.stack([conv2d(x[t], weight[t], bias[t], stride, padding, dilation) for t in range(T)])`.
    Nothing is copied if x is channels last and the weight is `[T, kh, kw, O, C]` in memory.
    """
    geometry = check_conv(x, weight, bias, stride, padding, dilation)
    y, _ = run(OP, geometry, x=x.permute(0, 1, 3, 4, 2), weight=weight.permute(0, 3, 4, 1, 2), bias=bias)
    return y.permute(0, 1, 4, 2, 3)


def task_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply each task's own linear map: `[T, N, I], [T, O, I], [T, O] -> [T, N, O]`.

    Equal to `x @ weight.mT + bias[:, None]`.
    """
    sizes: dict[str, int] = {}
    check_shape("x", x, "T N I", sizes)
    check_shape("weight", weight, "T O I", sizes)
    if bias is not None:
        check_shape("bias", bias, "T O", sizes)
    (tasks, samples, width), outputs = x.shape, weight.shape[1]
    x, weight = x.view(tasks, 1, 1, samples, width), weight.view(tasks, 1, 1, outputs, width)
    return run(OP, (1, 1, 1, 1, 0, 0, 1, 1), x=x, weight=weight, bias=bias)[0].view(tasks, samples, outputs)


def grouped_conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair, dilation: Pair, groups: int
) -> Tensor:
    """`task_conv2d` with filters `[T, O, C / groups, kh, kw]`. Each group runs as a task of its own."""
    if groups == 1:
        return task_conv2d(x, weight, bias, stride, padding, dilation)
    tasks, split = len(x), (groups, -1)
    x, weight = x.unflatten(2, split).transpose(1, 2).flatten(0, 1), weight.unflatten(1, split).flatten(0, 1)
    bias = None if bias is None else bias.unflatten(1, split).flatten(0, 1)
    y = task_conv2d(x, weight, bias, stride, padding, dilation)
    return y.unflatten(0, (tasks, groups)).permute(0, 2, 4, 5, 1, 3).flatten(4).permute(0, 1, 4, 2, 3)
