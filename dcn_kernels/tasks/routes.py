"""What runs in place of each torch function that the kernels serve, or that needs the task axis.

A route takes the router and then the function's own arguments. It returns `NotImplemented` to leave the call to torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as fn
from torch import Tensor, nn

from dcn_kernels import backends
from dcn_kernels.ops.attention import attention
from dcn_kernels.ops.checks import pair
from dcn_kernels.ops.task_conv2d import task_linear
from dcn_kernels.ops.task_layer_norm import task_layer_norm
from dcn_kernels.tasks.axis import Unbatchable, Unfusable, with_rank
from dcn_kernels.tasks.blocks import Conv
from dcn_kernels.tasks.conv3d import Conv3d
from dcn_kernels.tasks.pending import modes, resolved
from dcn_kernels.tasks.transposed_conv import TransposedConv

if TYPE_CHECKING:
    from dcn_kernels.tasks.router import Router

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_LEAST_PRODUCTS = 1 << 23  # what repays a launch from Python
_LEAST_ROWS = 64


def _suits_kernels(x: Tensor, weight: Tensor) -> bool:
    return x.dtype in _FLOATS and weight.dtype in _FLOATS and x.numel() > 0 and weight.numel() > 0


def _linear(router: Router, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    axis = router.axis
    if not (_suits_kernels(input, weight) and weight.dim() == 2):
        return NotImplemented
    if input.shape[-1:] != weight.shape[1:] or (bias is not None and bias.shape != weight.shape[:1]):
        return NotImplemented
    if not axis.varies(weight):
        return _shared_linear(router, input, weight, bias)
    with axis.outside():
        x = axis.take(input)
        rows = x if x.dim() == 3 else x.reshape(len(x), -1, x.shape[-1])
        y = task_linear(rows, axis.take(weight), axis.take(bias))
        return axis.give(y if x.dim() == 3 else y.view(*x.shape[:-1], -1))


def _product(router: Router, input: Any = None, other: Any = None, bias: Any = None, **options: Any) -> Any:
    """`input @ other + bias`, with a matrix of the task's own. It may need transposing, which many rows repay."""
    if options or not all(type(x) is Tensor and x.layout == torch.strided for x in (input, other)):
        return NotImplemented
    if input.dim() < 2 or other.dim() != 2 or not router.axis.varies(other):
        return NotImplemented
    is_worthwhile = other.mT.is_contiguous() or input.shape[:-1].numel() >= _LEAST_ROWS
    return _linear(router, input, other.mT, bias) if is_worthwhile else NotImplemented


def _matrix_product(router: Router, *args: Any, **options: Any) -> Any:
    """`mm(a, b)` or `addmm(bias, a, b)`."""
    if len(args) not in (2, 3) or not all(isinstance(x, Tensor) for x in args) or args[-2].dim() != 2:
        return NotImplemented
    return _product(router, *args[-2:], *args[:-2], **options)


def _shared_linear(router: Router, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    """With one weight for all tasks it is a single product, which is left to torch unless the C++ kernel is faster."""
    axis = router.axis
    rows = axis.size * input.numel() // input.shape[-1]
    if min(rows, *weight.shape) < 32 or rows * weight.numel() < _LEAST_PRODUCTS:
        return NotImplemented
    if axis.varies(bias) or (axis.is_batched and not axis.varies(input)) or modes(input).autocast:
        return NotImplemented
    if not all(_is_plain_float32(x) for x in (input, weight)):
        return NotImplemented
    if backends.choose(input) != "cpu" or not backends.fused("cpu").beats_blas():
        return NotImplemented
    with axis.outside():
        x = axis.take(input)
        y = task_linear(x.reshape(1, rows, -1), weight[None], None if bias is None else bias[None])
        return axis.give(y.view(*x.shape[:-1], -1))


def _is_plain_float32(x: Tensor) -> bool:
    """Not a sparse tensor, nor a subclass such as a quantised weight."""
    return type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and x.dtype == torch.float32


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
    stride, dilation = as_pair(stride), as_pair(dilation)
    if (padding := _in_pixels(padding, weight, stride, dilation)) is None:
        return NotImplemented
    conv, axis = Conv(input, weight, bias, stride, as_pair(padding), dilation, groups), router.axis
    if input.shape[1] != weight.shape[1] * groups or min(conv.shape) < 1:
        return NotImplemented
    if not axis.is_batched:
        return router.compute(conv) if router.has_weights or conv.beats_torch(axis) else NotImplemented
    if not axis.varies(input, weight, bias):
        return NotImplemented
    return router.defer(conv) if conv.can_fold(axis) else router.compute(conv)


def _in_pixels(padding: Any, weight: Tensor, stride: tuple[int, ...], dilation: tuple[int, ...]) -> Any:
    """A padding that may be given by name. None if it is uneven, or one that torch refuses."""
    if not isinstance(padding, str):
        return padding
    spans = [d * (k - 1) if padding == "same" else 0 for d, k in zip(dilation, weight.shape[2:], strict=True)]
    is_valid = padding == "valid" or (padding == "same" and max(stride) == 1)
    return [span // 2 for span in spans] if is_valid and not any(span % 2 for span in spans) else None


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
    padding = padding if isinstance(padding, str) else (0, as_pair(padding)[0])
    window = (1, as_pair(stride)[0]), padding, (1, as_pair(dilation)[0])
    y = _conv2d(router, input.unsqueeze(2), weight.unsqueeze(2), bias, *window, groups)
    return y if y is NotImplemented else resolved(y).squeeze(2)


def _conv3d(
    router: Router,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if not (_suits_kernels(input, weight) and router.axis.varies(weight)) or (input.dim(), weight.dim()) != (5, 5):
        return NotImplemented
    if groups != 1 or input.shape[1] != weight.shape[1] or (bias is not None and bias.shape != weight.shape[:1]):
        return NotImplemented
    stride, dilation = _as_triple(stride, 1), _as_triple(dilation, 1)
    if not (stride and dilation and (padding := _as_triple(_in_pixels(padding, weight, stride, dilation), 0))):
        return NotImplemented
    conv = Conv3d(input, weight, bias, stride, padding, dilation)
    return router.compute(conv) if min(conv.shape) > 0 else NotImplemented


def _as_triple(value: Any, least: int) -> tuple[int, ...]:
    """Empty for anything but one or three integers of at least `least`."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    is_valid = len(values) in (1, 3) and all(type(each) is int and each >= least for each in values)
    return values * (3 // len(values)) if is_valid else ()


def _conv_transpose2d(
    router: Router,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    if not (_suits_kernels(input, weight) and router.axis.varies(weight)) or (input.dim(), weight.dim()) != (4, 4):
        return NotImplemented
    if groups != 1 or as_pair(dilation) != (1, 1) or input.shape[1] != len(weight):
        return NotImplemented
    stride, padding, extra = as_pair(stride), as_pair(padding), as_pair(output_padding)
    conv = TransposedConv(input, weight, bias, stride, padding, extra)
    is_valid = min(conv.shape) > 0 and extra[0] < stride[0] and extra[1] < stride[1]
    return router.compute(conv) if is_valid and (bias is None or bias.shape == weight.shape[1:2]) else NotImplemented


def as_pair(value: Any) -> tuple[int, int]:
    return pair("a window", value[0] if isinstance(value, tuple | list) and len(value) == 1 else value, 0)


def _layer_norm(
    router: Router,
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    rms: bool = False,
) -> Any:
    shape, axis = tuple(normalized_shape), router.axis
    affine = [x for x in (weight, bias) if x is not None]
    if not shape or input.shape[-len(shape) :] != shape or any(x.shape != shape for x in affine):
        return NotImplemented
    autocast = modes(input).autocast
    if not _suits_kernels(input, input) or not (autocast or all(x.dtype == input.dtype for x in affine)):
        return NotImplemented
    if axis.is_batched and not axis.varies(input, weight, bias):
        return NotImplemented
    with axis.outside():
        x, size, own = axis.take(input), math.prod(shape), axis.varies(weight, bias)
        x = x.float() if autocast and x.is_cuda and x.element_size() < 4 else x  # as torch's autocast does
        weight, bias = (w if w is None else (axis.take(w) if own else w).reshape(-1, size) for w in (weight, bias))
        y = task_layer_norm(x.reshape(len(x) if own else 1, -1, size), weight, bias, eps, rms=rms)
        return axis.give(y.view(x.shape))


def _rms_norm(
    router: Router, input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Any:
    if eps is None and input.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    return _layer_norm(
        router, input, normalized_shape, weight, None, torch.finfo(input.dtype).eps if eps is None else eps, True
    )


def attend(
    router: Router,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *args: Any,
    **options: Any,
) -> Any:
    axis, tensors = router.axis, (query, key, value, attn_mask)
    rank = max(3, *(x.dim() for x in tensors if x is not None))
    if not all(_suits_kernels(x, x) for x in tensors[:3]) or rank != max(query.dim(), key.dim(), value.dim()):
        return NotImplemented
    if not axis.is_batched:
        return attention(*tensors, *args, **options)
    with axis.outside():
        q, k, v = (with_rank(axis.take(x), rank) for x in (query, key, value))
        mask = with_rank(axis.take(attn_mask), rank) if axis.varies(attn_mask) else attn_mask
        return axis.give(attention(q, k, v, mask, *args, **options))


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


def _adaptive_mean_pool(axes: int, router: Router, input: Tensor, output_size: Any) -> Any:
    """On channels-last images, torch's own ends with a step that `vmap` takes a task at a time, with a warning."""
    is_global = input.dim() == 2 + axes and input.numel() > 0 and output_size in (1, (1,) * axes, [1] * axes)
    return input.mean((2, 3, 4)[:axes], keepdim=True) if is_global and router.axis.varies(input) else NotImplemented


def _linear_cross_entropy(router: Router, *args: Any, options: Any = None, **keywords: Any) -> Any:
    """Its chunked form has no second derivative, and under `vmap` no first either."""
    return fn.linear_cross_entropy(*args, **keywords)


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


def _graph_attribute(name: str, router: Router, x: Tensor) -> Any:
    return getattr(router.axis.held(x)[0], name)


def _grad(router: Router, outputs: Any, inputs: Any, grad_outputs: Any = None, **options: Any) -> Any:
    axis = router.axis
    if not axis.is_batched:
        return NotImplemented
    if router.fuses:
        raise Unfusable("it takes derivatives, perhaps by a result that fusion has passed over")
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


_GRAPH_ATTRIBUTES = "requires_grad", "grad_fn", "is_leaf"  # which `vmap` hides
_READS = (Tensor.__bool__, Tensor.item, Tensor.tolist, Tensor.__int__, Tensor.__float__, Tensor.__index__)

ROUTES: dict[Any, Callable[..., Any]] = {
    fn.linear: _linear,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _product),
    **dict.fromkeys((torch.mm, Tensor.mm, torch.addmm, Tensor.addmm), _matrix_product),
    fn.conv1d: _conv1d,
    fn.conv2d: _conv2d,
    fn.conv3d: _conv3d,
    fn.conv_transpose2d: _conv_transpose2d,
    fn.adaptive_avg_pool2d: partial(_adaptive_mean_pool, 2),
    fn.adaptive_avg_pool3d: partial(_adaptive_mean_pool, 3),
    fn.layer_norm: _layer_norm,
    fn.rms_norm: _rms_norm,
    fn.scaled_dot_product_attention: attend,
    fn.embedding: _embedding,
    Tensor.contiguous: _contiguous,
    Tensor.requires_grad_: _set_requires_grad,
    Tensor.requires_grad.__set__: _set_requires_grad,  # type: ignore[attr-defined]
    **{getattr(Tensor, name).__get__: partial(_graph_attribute, name) for name in _GRAPH_ATTRIBUTES},
    torch.autograd.grad: _grad,
    **{read: partial(_agreed_value, read) for read in _READS},
}
if hasattr(fn, "linear_cross_entropy"):  # torch 2.11 lacks it
    ROUTES[fn.linear_cross_entropy] = _linear_cross_entropy
