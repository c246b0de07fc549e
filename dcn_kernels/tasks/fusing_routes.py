"""The routes whose first argument may be pending, and whose op may join it. `routes` says what a route is."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as fn
from torch import Tensor

from dcn_kernels.nn.norm import BatchNorm, normalize
from dcn_kernels.ops.checks import Pool
from dcn_kernels.ops.task_norm import Activation
from dcn_kernels.tasks.attention_routes import ATTENTION_ROUTES
from dcn_kernels.tasks.blocks import Fresh, Normed, Rectified
from dcn_kernels.tasks.elementwise_routes import ELEMENTWISE_ROUTES, curve, is_number, suits_kernel
from dcn_kernels.tasks.group_norms import GroupNormed
from dcn_kernels.tasks.pending import modes, resolved
from dcn_kernels.tasks.routes import as_pair

if TYPE_CHECKING:
    from dcn_kernels.tasks.router import Router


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


def _group_norm(
    router: Router,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    if input.dim() < 2 or not suits_kernel(input) or modes(input).autocast or not eps > 0:
        return NotImplemented
    if num_groups < 1 or input.shape[1] % num_groups or input.shape[1:].numel() == num_groups:
        return NotImplemented
    if any(x is not None and (x.shape, x.dtype) != (input.shape[1:2], input.dtype) for x in (weight, bias)):
        return NotImplemented
    x = resolved(input)
    if router.axis.is_batched and not router.axis.varies(x, weight, bias):
        return NotImplemented
    return router.defer(GroupNormed(x, num_groups, weight, bias, eps))


def _instance_norm(
    router: Router,
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if input.dim() < 3 or running_mean is not None or running_var is not None or not use_input_stats:
        return NotImplemented
    if not (router.fuses or input.is_contiguous()):  # torch's result is contiguous, unlike that of its other norms
        return NotImplemented
    return _group_norm(router, input, input.shape[1], weight, bias, eps)


def _activate(
    activation: Activation, router: Router, input: Tensor, inplace: bool = False, negative_slope: float = 0.01
) -> Any:
    block = router.open_block(input)
    passed = (None,) if activation == "silu" else (None, "max", "max_ceil")  # a rising one commutes with a maximum
    if isinstance(block, Normed | GroupNormed) and not block.activation and block.pool in passed:
        return router.extend(input, block._replace(activation=activation, negative_slope=negative_slope), inplace)
    if activation in ("elu", "silu") or not (router.fuses and input.dim() == 4 and suits_kernel(input)):
        return NotImplemented
    if inplace:
        if not isinstance(block, Fresh):
            return NotImplemented
        return router.extend(input, Rectified(block.x, activation, negative_slope), True)
    x = resolved(input)
    return router.defer(Rectified(x, activation, negative_slope)) if router.axis.varies(x) else NotImplemented


def _leaky_relu(router: Router, input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Any:
    if not is_number(negative_slope):
        return NotImplemented
    fused = _activate("leaky_relu", router, input, inplace, negative_slope) if negative_slope > 0 else NotImplemented
    if fused is not NotImplemented:
        return fused
    return curve("leaky_relu", router, input, inplace, negative_slope=negative_slope)


def _elu(router: Router, input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Any:
    if not is_number(alpha):
        return NotImplemented
    fused = _activate("elu", router, input, inplace) if alpha == 1 else NotImplemented
    return curve("elu", router, input, inplace, negative_slope=alpha) if fused is NotImplemented else fused


def _silu(router: Router, input: Tensor, inplace: bool = False) -> Any:
    fused = _activate("silu", router, input, inplace)
    return curve("silu", router, input, inplace) if fused is NotImplemented else fused


def _add_in_place(router: Router, input: Tensor, other: Any, *rest: Any, **options: Any) -> Any:
    """A shortcut, as in `x += shortcut`."""
    block = router.open_block(input)
    if not isinstance(block, Normed | GroupNormed | Fresh) or rest or options or type(other) is not Tensor:
        return NotImplemented
    if (other.shape, other.dtype, other.device) != (input.shape, input.dtype, input.device):
        return NotImplemented
    return router.extend(input, Fresh(router.compute(block) + other), True)


def _pool(router: Router, input: Tensor, pool: Pool, kernel_size: Any, stride: Any, padding: Any) -> Any:
    block = router.open_block(input)
    if not isinstance(block, Normed | GroupNormed | Rectified) or block.pool:
        return NotImplemented
    if input.dim() != 4 or min(input.shape[2:]) < 2:
        return NotImplemented
    if (as_pair(kernel_size), as_pair(stride or kernel_size), as_pair(padding)) != ((2, 2), (2, 2), (0, 0)):
        return NotImplemented
    if isinstance(block, Rectified):  # the kernel saves its input, which after torch's ReLU may be written to
        router.watch_alias(block.x, block.x)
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
    if return_indices or as_pair(dilation) != (1, 1):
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


def _either(first: Callable[..., Any], second: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return second(*args, **kwargs) if (result := first(*args, **kwargs)) is NotImplemented else result


FUSING_ROUTES: dict[Any, Callable[..., Any]] = {
    **ELEMENTWISE_ROUTES,
    **{
        func: partial(_either, route, ELEMENTWISE_ROUTES[func]) if func in ELEMENTWISE_ROUTES else route
        for func, route in ATTENTION_ROUTES.items()
    },
    fn.batch_norm: _batch_norm,
    torch.batch_norm: lambda router, x, weight, bias, mean, variance, *options: _batch_norm(
        router, x, mean, variance, weight, bias, *options[:3]
    ),
    normalize: _normalize,
    fn.group_norm: _group_norm,
    fn.instance_norm: _instance_norm,
    **dict.fromkeys((fn.relu, torch.relu, Tensor.relu), partial(_activate, "relu")),
    **dict.fromkeys((torch.relu_, Tensor.relu_), partial(_activate, "relu", inplace=True)),
    fn.elu: _elu,
    fn.silu: _silu,
    **dict.fromkeys((Tensor.add_, Tensor.__iadd__), _add_in_place),
    fn.leaky_relu: _leaky_relu,
    fn.max_pool2d: _max_pool,
    torch.max_pool2d: _max_pool,
    fn.avg_pool2d: _mean_pool,
}
NORM_FUNCTIONS = (fn.batch_norm, torch.batch_norm, normalize)
