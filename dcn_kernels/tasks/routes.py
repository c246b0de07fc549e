"""What runs in place of each torch function that the kernels serve, or that needs the task axis.

A route takes the router and then the function's own arguments. It returns `NotImplemented` to leave the call to torch.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as fn
from torch import Tensor

from dcn_kernels.nn.norm import BatchNorm, normalize
from dcn_kernels.ops.checks import Pool, pair
from dcn_kernels.ops.task_conv2d import task_linear
from dcn_kernels.ops.task_norm import Activation
from dcn_kernels.tasks.axis import Unbatchable
from dcn_kernels.tasks.blocks import Conv, Normed
from dcn_kernels.tasks.pending import resolved

if TYPE_CHECKING:
    from dcn_kernels.tasks.router import Router

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def _suits_kernels(x: Tensor, weight: Tensor) -> bool:
    return x.dtype in _FLOATS and weight.dtype in _FLOATS and x.numel() > 0 and weight.numel() > 0


def _linear(router: Router, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    axis = router.axis
    if not (axis.varies(weight) and _suits_kernels(input, weight) and weight.dim() == 2):
        return NotImplemented
    if input.shape[-1:] != weight.shape[1:] or (bias is not None and bias.shape != weight.shape[:1]):
        return NotImplemented
    with axis.outside():
        x = axis.take(input)
        rows = x if x.dim() == 3 else x.reshape(len(x), -1, x.shape[-1])
        y = task_linear(rows, axis.take(weight), axis.take(bias))
        return axis.give(y if x.dim() == 3 else y.view(*x.shape[:-1], -1))


def _conv2d(
    router: Router,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if not _suits_kernels(input, weight) or (input.dim(), weight.dim()) != (4, 4):
        return NotImplemented
    stride, dilation = _pair(stride), _pair(dilation)
    if isinstance(padding, str):
        spans = [d * (k - 1) if padding == "same" else 0 for d, k in zip(dilation, weight.shape[2:], strict=True)]
        if any(span % 2 for span in spans) or (padding == "same" and stride != (1, 1)):
            return NotImplemented
        padding = [span // 2 for span in spans]
    conv, axis = Conv(input, weight, bias, stride, _pair(padding), dilation, groups), router.axis
    if input.shape[1] != weight.shape[1] * groups or min(conv.shape) < 1:
        return NotImplemented
    if not axis.is_batched:
        return router.compute(conv) if router.has_weights or conv.beats_torch(axis) else NotImplemented
    if not axis.varies(input, weight, bias):
        return NotImplemented
    return router.defer(conv) if conv.can_fold(axis) else router.compute(conv)


def _conv1d(
    router: Router,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if not router.axis.varies(weight) or (input.dim(), weight.dim()) != (3, 3):
        return NotImplemented
    padding = padding if isinstance(padding, str) else (0, _pair(padding)[0])
    window = (1, _pair(stride)[0]), padding, (1, _pair(dilation)[0])
    y = _conv2d(router, input.unsqueeze(2), weight.unsqueeze(2), bias, *window, groups)
    return y if y is NotImplemented else resolved(y).squeeze(2)


def _pair(value: Any) -> tuple[int, int]:
    return pair("a window", value[0] if isinstance(value, tuple | list) and len(value) == 1 else value, 0)


def _embedding(router: Router, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any) -> Any:
    """torch's batching rule reads an index past the table from the next task, and pads the first task alone."""
    axis = router.axis
    if not axis.varies(weight):
        return NotImplemented
    if options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
        raise Unbatchable("an embedding has max_norm or scale_grad_by_freq")
    with axis.outside():
        indices, tables, rows = axis.take(input), axis.take(weight), len(weight)
        starts = torch.arange(axis.size, device=indices.device).view(-1, *[1] * input.dim()) * rows
        y = fn.embedding(torch.where((indices >= 0) & (indices < rows), indices + starts, -1), tables.flatten(0, 1))
        if padding_idx is not None:
            y = torch.where((indices == padding_idx % rows)[..., None], y.detach(), y)
        return axis.give(y)


def _contiguous(router: Router, x: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Any:
    if not router.axis.varies(x) or memory_format not in (torch.channels_last, torch.channels_last_3d):
        return NotImplemented
    return router.watch_alias(x, x.movedim(1, -1).contiguous().movedim(-1, 1))


def _agreed_value(read: Callable[[Tensor], Any], router: Router, x: Tensor) -> Any:
    """A value that the network reads on the host. It is the loop's if it is the same in every task."""
    if not router.axis.varies(x):
        return NotImplemented
    with router.axis.outside():
        values = router.axis.take(x)
        if not (values == values[:1]).all():
            raise Unbatchable("it reads a value that differs among the tasks, as a branch on data does")
        return read(values[0])


# A network that takes derivatives by its own input. Tasks do not mix, so one call of autograd serves them all.


def _set_requires_grad(router: Router, x: Tensor, requires_grad: bool = True) -> Any:
    router.takes_derivatives()
    if not router.axis.is_batched:
        return NotImplemented
    if not router.axis.varies(x):
        raise Unbatchable("it takes derivatives by a tensor that the tasks share")
    router.check_write(x)
    with router.axis.outside():
        router.axis.held(x)[0].requires_grad_(requires_grad)
    return x


def _requires_grad(router: Router, x: Tensor) -> Any:
    return router.axis.held(x)[0].requires_grad


def _grad(router: Router, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
    axis = router.axis
    if not axis.is_batched:
        return NotImplemented
    if router.ledger.spans_tasks or options.get("is_grads_batched") or not all(map(axis.varies, (*outputs, *inputs))):
        raise Unbatchable("it takes derivatives that involve something that the tasks share")
    grads = [grad_outputs] * len(outputs) if grad_outputs is None or isinstance(grad_outputs, Tensor) else grad_outputs
    if any(grad is None and y.numel() != 1 for y, grad in zip(outputs, grads, strict=True)):
        raise Unbatchable("it asks for the gradient of something that is not a scalar")
    with axis.outside():
        ys, held = [axis.take(y) for y in outputs], [axis.held(x) for x in inputs]
        grads = [torch.ones_like(y) if grad is None else axis.take(grad) for y, grad in zip(ys, grads, strict=True)]
        found = torch.autograd.grad(ys, [x for x, _ in held], grads, **options)
        return tuple(
            g if g is None else axis.give(g.movedim(at or 0, 0)) for g, (_, at) in zip(found, held, strict=True)
        )


_READS = (Tensor.__bool__, Tensor.item, Tensor.tolist, Tensor.__int__, Tensor.__float__, Tensor.__index__)

ROUTES: dict[Any, Callable[..., Any]] = {
    fn.linear: _linear,
    fn.conv1d: _conv1d,
    fn.conv2d: _conv2d,
    fn.embedding: _embedding,
    Tensor.contiguous: _contiguous,
    Tensor.requires_grad_: _set_requires_grad,
    Tensor.requires_grad.__set__: _set_requires_grad,  # type: ignore[attr-defined]
    Tensor.requires_grad.__get__: _requires_grad,  # type: ignore[attr-defined]
    torch.autograd.grad: _grad,
    **{read: partial(_agreed_value, read) for read in _READS},
}


# The routes that fuse. Their first argument may be pending.


def _batch_norm(
    router: Router,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    sizes = {x.numel() for x in (running_mean, running_var, weight, bias) if x is not None}
    if input.dim() < 2 or not input.numel() or sizes - {input.shape[1]}:
        return NotImplemented
    running = None if running_mean is None or running_var is None else (running_mean, running_var)
    call = router.ledger.call(input, running, training, momentum)
    if (
        call.given is None
        and input.numel() == input.shape[1]
        and not (router.ledger.spans_tasks and router.axis.size > 1)
    ):
        raise ValueError(f"batch norm {call.key!r} needs more than one value per channel from a task, but got one")
    return router.normalize(Normed(input, weight, bias, eps, call))


def _normalize(router: Router, x: Tensor, norm: BatchNorm) -> Any:
    call = router.ledger.call(x, norm.running, norm.training, norm.momentum)
    return router.normalize(Normed(x, norm.weight, norm.bias, norm.eps, call, norm.activation, norm.pool))


def _activate(activation: Activation, router: Router, input: Tensor, inplace: bool = False) -> Any:
    block = router.open_block(input)
    if not isinstance(block, Normed) or block.activation or block.pool == "mean":  # it commutes with a maximum only
        return NotImplemented
    return router.extend(input, block._replace(activation=activation), inplace)


def _elu(router: Router, input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Any:
    return _activate("elu", router, input, inplace) if alpha == 1 else NotImplemented


def _pool(router: Router, input: Tensor, pool: Pool, kernel_size: Any, stride: Any, padding: Any) -> Any:
    block = router.open_block(input)
    if not isinstance(block, Normed) or block.pool or input.dim() != 4 or min(input.shape[2:]) < 2:
        return NotImplemented
    if (_pair(kernel_size), _pair(stride or kernel_size), _pair(padding)) != ((2, 2), (2, 2), (0, 0)):
        return NotImplemented
    return router.extend(input, block._replace(pool=pool), False)


def _max_pool(
    router: Router,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    if return_indices or _pair(dilation) != (1, 1):
        return NotImplemented
    return _pool(router, input, "max_ceil" if ceil_mode else "max", kernel_size, stride, padding)


def _mean_pool(
    router: Router,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    return (
        NotImplemented if ceil_mode or divisor_override else _pool(router, input, "mean", kernel_size, stride, padding)
    )


FUSING_ROUTES: dict[Any, Callable[..., Any]] = {
    fn.batch_norm: _batch_norm,
    torch.batch_norm: lambda router, x, weight, bias, mean, variance, *options: _batch_norm(
        router, x, mean, variance, weight, bias, *options[:3]
    ),
    normalize: _normalize,
    **dict.fromkeys((fn.relu, torch.relu, Tensor.relu), partial(_activate, "relu")),
    **dict.fromkeys((torch.relu_, Tensor.relu_), partial(_activate, "relu", inplace=True)),
    fn.elu: _elu,
    fn.max_pool2d: _max_pool,
    torch.max_pool2d: _max_pool,
    fn.avg_pool2d: _mean_pool,
}
NORM_FUNCTIONS = (fn.batch_norm, torch.batch_norm, normalize)
