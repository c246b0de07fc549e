"""The routes that find activations, gated pairs and RMS norms among a network's elementwise ops."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as fn
from torch import Tensor

from dcn_kernels import backends
from dcn_kernels.ops.dropout_mask import dropout_mask
from dcn_kernels.tasks.elementwise_blocks import Activated, RmsNormed, Scaled, Squares
from dcn_kernels.tasks.pending import Pending, resolved
from dcn_kernels.tasks.scores import Scores

if TYPE_CHECKING:
    from dcn_kernels.tasks.router import Router

_LEAST_ELEMENTS = 1 << 12  # below this, torch's several passes cost little more than a launch, even in a replay
_LEAST_WIDTH = 16  # of the rows of an RMS norm
_GATES = ("gelu", "gelu_tanh", "silu", "sigmoid")


def suits_kernel(x: Tensor) -> bool:
    is_float = x.dtype in (torch.float32, torch.float64) or (x.is_cuda and x.is_floating_point())
    return is_float and x.numel() > 0 and backends.choose(x) != "reference"


def _is_large(router: Router, x: Any) -> bool:
    """Whether an op on `x` gains from a kernel."""
    return isinstance(x, Tensor) and x.numel() * router.axis.size >= _LEAST_ELEMENTS and suits_kernel(x)


def is_number(x: Any) -> bool:
    return isinstance(x, int | float)


# Activations.


def curve(function: str, router: Router, input: Tensor, inplace: bool = False, beta: float = 1, **options: Any) -> Any:
    """`function(beta * input)`. One that can serve as a gate waits for a product, as in `silu(gate) * up`."""
    if inplace or "out" in options or not _is_large(router, input):
        return NotImplemented
    block, axis = router.open_block(input), router.axis
    x, scale = block if isinstance(block, Scaled) else (resolved(input), 1.0)
    if axis.is_batched and not axis.varies(x):
        return NotImplemented
    activated = Activated(x, function, scale * beta, **options)
    if router.fuses and function in _GATES:
        return router.defer(activated)
    with axis.outside():
        return axis.give(activated.compute(axis, router.ledger))


def _gelu(router: Router, input: Tensor, approximate: str = "none") -> Any:
    function = {"none": "gelu", "tanh": "gelu_tanh"}.get(approximate)
    return curve(function, router, input) if function else NotImplemented


def _softplus(router: Router, input: Tensor, beta: Any = 1, threshold: Any = 20, **options: Any) -> Any:
    if not (is_number(beta) and is_number(threshold) and beta > 0 and threshold == 20):
        return NotImplemented
    y = curve("softplus", router, input, beta=beta, **options)
    return y if y is NotImplemented or beta == 1 else y / beta


def _dropout(router: Router, input: Tensor, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if inplace or not (training and is_number(p) and 0 < p < 1 and _is_large(router, input)):
        return NotImplemented
    if type(x := resolved(input)) is not Tensor or x.layout != torch.strided or x.is_nested:
        return NotImplemented
    with router.axis.outside():
        x = router.axis.take(x)
        return router.axis.give(x * dropout_mask(x, p))


# Products.


def _multiply(router: Router, input: Any, other: Any, **options: Any) -> Any:
    if options or not router.fuses:
        return NotImplemented
    if input is other:
        return _square(router, input)
    for join in (_normalize, _weigh, _gate, _scale):
        for first, second in ((input, other), (other, input)):
            if (result := join(router, first, second)) is not NotImplemented:
                return result
    return NotImplemented


def _scale(router: Router, x: Any, factor: Any) -> Any:
    """A product with a number waits for an activation, as in `sin(30 * x)`."""
    if not (is_number(factor) and _is_large(router, x)):
        return NotImplemented
    return router.defer(Scaled(x, factor)) if router.axis.varies(x := resolved(x)) else NotImplemented


def _gate(router: Router, gate: Any, factor: Any) -> Any:
    block = router.open_block(gate)
    if not isinstance(block, Activated) or block.factor is not None or not _matches(factor, gate, gate.shape):
        return NotImplemented
    factor = resolved(factor)
    if not router.axis.varies(factor) or factor.stride() != block.x.stride():  # or the layout would not be torch's
        return NotImplemented
    return router.defer(block._replace(factor=factor))


def _matches(x: Any, like: Tensor, shape: Any) -> bool:
    is_plain = type(x) in (Tensor, torch.nn.Parameter, Pending)
    return is_plain and (x.shape, x.dtype, x.device) == (shape, like.dtype, like.device)


# An RMS norm, as in `weight * (x * rsqrt(x.pow(2).mean(-1, keepdim=True) + eps))`.


def _square(router: Router, input: Tensor, exponent: Any = 2, **options: Any) -> Any:
    if options or not (router.fuses and is_number(exponent) and exponent == 2 and _is_large(router, input)):
        return NotImplemented
    if input.dtype not in (torch.float32, torch.float64) or not input.dim() or input.shape[-1] < _LEAST_WIDTH:
        return NotImplemented
    x = resolved(input)
    return router.defer(Squares(x)) if router.axis.varies(x) and x.is_contiguous() else NotImplemented


def _squares_at(stage: str, router: Router, x: Any) -> Squares | None:
    block = router.open_block(x)
    return block if isinstance(block, Squares) and block.stage == stage else None


def _mean(router: Router, input: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    block, dims = _squares_at("square", router, input), list(dim) if isinstance(dim, tuple | list) else [dim]
    if block is None or options or not keepdim or dims not in ([-1], [input.dim() - 1]):
        return NotImplemented
    return router.defer(block._replace(stage="mean"))


def _add(router: Router, input: Any, other: Any, *rest: Any, **options: Any) -> Any:
    block = _squares_at("mean", router, input)
    if block is None or rest or options or not (is_number(other) and other > 0):
        return NotImplemented
    return router.defer(block._replace(stage="add", eps=other))


def _root(stage: Any, router: Router, input: Tensor, **options: Any) -> Any:
    block = _squares_at("add", router, input)
    return NotImplemented if block is None or options else router.defer(block._replace(stage=stage))


def _normalize(router: Router, x: Any, root: Any, stage: str = "rsqrt") -> Any:
    block = _squares_at(stage, router, root)
    if block is None or block.x is not (x.value if type(x) is Pending else x):
        return NotImplemented
    return router.defer(RmsNormed(block.x, block.eps))


def _divide(router: Router, input: Any, other: Any, **options: Any) -> Any:
    return NotImplemented if options else _normalize(router, input, other, "sqrt")


def _weigh(router: Router, x: Any, weight: Any) -> Any:
    block = router.open_block(x)
    if not isinstance(block, RmsNormed) or block.weight is not None or not _matches(weight, x, x.shape[-1:]):
        return NotImplemented
    return router.defer(block._replace(weight=resolved(weight)))


def _cast(router: Router, x: Tensor, *dtype: Any, **options: Any) -> Any:
    """A cast of a norm, or of attention's scores, to its own dtype leaves it open."""
    is_open = isinstance(router.open_block(x), RmsNormed | Scores)
    return x if is_open and not options and len(dtype) == 1 and dtype[0] is x.dtype else NotImplemented


def _cast_like(router: Router, x: Tensor, other: Tensor) -> Any:
    return _cast(router, x, other.dtype) if other.device == x.device else NotImplemented


PRODUCTS = (torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__)
QUOTIENTS = (torch.div, Tensor.div, Tensor.__truediv__)
SUMS = (torch.add, Tensor.add, Tensor.__add__, Tensor.__radd__)
EITHER_PENDING = frozenset((*PRODUCTS, *QUOTIENTS, torch.einsum))
"""The functions whose second argument may be pending too."""

ELEMENTWISE_ROUTES: dict[Any, Callable[..., Any]] = {
    **{getattr(owner, name): partial(curve, name) for owner in (torch, Tensor) for name in ("sin", "tanh", "sigmoid")},
    fn.mish: partial(curve, "mish"),
    fn.gelu: _gelu,
    fn.softplus: _softplus,
    fn.dropout: _dropout,
    **dict.fromkeys(PRODUCTS, _multiply),
    **dict.fromkeys(QUOTIENTS, _divide),
    **dict.fromkeys((torch.pow, Tensor.pow, Tensor.__pow__, torch.square, Tensor.square), _square),
    **dict.fromkeys((torch.mean, Tensor.mean), _mean),
    **dict.fromkeys(SUMS, _add),
    **{getattr(owner, name): partial(_root, name) for owner in (torch, Tensor) for name in ("sqrt", "rsqrt")},
    Tensor.to: _cast,
    Tensor.type_as: _cast_like,
}
