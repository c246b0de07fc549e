"""The routes that find attention among a network's own ops, as in `(q @ k.mT * scale + mask).softmax(-1) @ v`."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as fn
from torch import Tensor

from dcn_kernels import internals
from dcn_kernels.ops.checks import broadcasts_to
from dcn_kernels.tasks.elementwise_routes import PRODUCTS, QUOTIENTS, SUMS, is_number, suits_kernel
from dcn_kernels.tasks.pending import modes, resolved
from dcn_kernels.tasks.routes import attend
from dcn_kernels.tasks.scores import Scores

if TYPE_CHECKING:
    from dcn_kernels.tasks.router import Router

_LEAST_LENGTH = 16  # of the queries and of the keys
_PRODUCT = re.compile(r"(?P<batch>[.\w]+)(?P<i>\w)(?P<k>\w),(?P=batch)(?P<right>\w\w)->(?P=batch)(?P=i)(?P<j>\w)")


def _scores(router: Router, x: Any, has_softmax: bool = False) -> Scores | None:
    block = router.open_block(x)
    return block if isinstance(block, Scores) and block.has_softmax == has_softmax else None


def _kept(x: Tensor) -> Tensor:
    """Memory that cannot be resized is an array's, which the network could change without the router seeing it."""
    memory = internals.storage(x)
    return x if memory is None or memory.resizable() else x.clone()


def _matmul(router: Router, input: Any = None, other: Any = None, **options: Any) -> Any:
    if options or not (router.fuses and _are_batches(input, other)):
        return NotImplemented
    if scores := _scores(router, input, has_softmax=True):
        return _weighted_values(router, scores, other)
    if min(input.shape[-2], other.shape[-1]) < _LEAST_LENGTH or not suits_kernel(input) or modes(input).autocast:
        return NotImplemented
    x = resolved(input)
    return router.defer(Scores(_kept(x), _kept(other))) if router.axis.varies(x, other) else NotImplemented


def _bmm(router: Router, input: Any = None, *args: Any, **options: Any) -> Any:
    is_plain = isinstance(input, Tensor) and input.dim() == 3 and len(args) == 1
    return _matmul(router, input, *args, **options) if is_plain else NotImplemented


def _einsum(router: Router, equation: Any, *operands: Any) -> Any:
    """`bhid,bhjd->bhij` and `bhij,bhjd->bhid`, in any letters."""
    form = _PRODUCT.fullmatch(equation.replace(" ", "")) if isinstance(equation, str) else None
    if not form or len(operands) != 2 or not all(isinstance(x, Tensor) for x in operands):
        return NotImplemented
    letters = form["batch"].replace("...", "") + form["i"] + form["j"] + form["k"]
    if len(set(letters)) < len(letters) or form["right"] not in (form["k"] + form["j"], form["j"] + form["k"]):
        return NotImplemented
    left, right = operands[0], resolved(operands[1])
    if right.dim() < 2 or ("..." not in form["batch"] and right.dim() != len(form["batch"]) + 2):
        return NotImplemented
    return _matmul(router, left, right if form["right"][0] == form["k"] else right.mT)


def _are_batches(a: Any, b: Any) -> bool:
    """Whether `a @ b` is a batch of matrix products, with nothing broadcast."""
    if not (isinstance(a, Tensor) and type(b) is Tensor and a.dim() == b.dim() > 2 and b.numel() > 0):
        return False
    return (a.shape[:-2], a.shape[-1], a.dtype, a.device) == (b.shape[:-2], b.shape[-2], b.dtype, b.device)


def _weighted_values(router: Router, scores: Scores, values: Tensor) -> Any:
    mask = scores.bias
    if scores.hidden is not None:
        mask = torch.where(scores.hidden, -math.inf, values.new_zeros(()) if mask is None else mask)
    y = attend(router, scores.x, scores.other.mT, values, mask, scale=scores.scale)
    if mask is None or y is NotImplemented:
        return y
    sees_nothing = (mask == -math.inf).all(-1, keepdim=True)
    return y.masked_fill(sees_nothing, math.nan)  # as a softmax gives, where the kernel gives 0


def _scale(power: int, router: Router, input: Any, other: Any, **options: Any) -> Any:
    x, factor = (other, input) if power == 1 and is_number(input) else (input, other)
    scores = _scores(router, x)
    if not scores or options or not (is_number(factor) and 0 < factor < math.inf):
        return NotImplemented
    is_bare = scores.bias is None and scores.hidden is None
    return router.defer(scores._replace(scale=scores.scale * factor**power)) if is_bare else NotImplemented


def _is_mask(mask: Any, scores: Tensor, dtype: torch.dtype) -> bool:
    if type(mask) is not Tensor or (mask.dtype, mask.device) != (dtype, scores.device):
        return False
    return mask.dim() > 0 and broadcasts_to(mask.shape, scores.shape)


def _add(router: Router, input: Any, other: Any, *rest: Any, **options: Any) -> Any:
    scores = _scores(router, input)
    if not scores or rest or options or scores.bias is not None or not _is_mask(other, input, input.dtype):
        return NotImplemented
    if torch.is_grad_enabled() and router.axis.held(other)[0].requires_grad:  # the kernel gives a mask no gradient
        return NotImplemented
    return router.defer(scores._replace(bias=_kept(other)))


def _masked_fill(inplace: bool, router: Router, input: Tensor, mask: Any, value: Any) -> Any:
    scores = _scores(router, input)
    if not scores or scores.hidden is not None or not (is_number(value) and value == -math.inf):
        return NotImplemented
    is_mask = _is_mask(mask, input, torch.bool)
    return router.extend(input, scores._replace(hidden=_kept(mask)), inplace) if is_mask else NotImplemented


def _softmax(router: Router, input: Tensor, dim: Any = None, dtype: Any = None, **options: Any) -> Any:
    scores = _scores(router, input)
    if not scores or "out" in options or dim not in (-1, input.dim() - 1) or dtype not in (None, input.dtype):
        return NotImplemented
    return router.defer(scores._replace(has_softmax=True))


def _dropout(router: Router, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    return input if _scores(router, input, has_softmax=True) and (p == 0 or not training) else NotImplemented


ATTENTION_ROUTES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), _matmul),
    **dict.fromkeys((torch.bmm, Tensor.bmm), _bmm),
    torch.einsum: _einsum,
    **dict.fromkeys(PRODUCTS, partial(_scale, 1)),
    **dict.fromkeys(QUOTIENTS, partial(_scale, -1)),
    **dict.fromkeys(SUMS, _add),
    **dict.fromkeys((torch.masked_fill, Tensor.masked_fill), partial(_masked_fill, False)),
    Tensor.masked_fill_: partial(_masked_fill, True),
    **dict.fromkeys((fn.softmax, torch.softmax, Tensor.softmax), _softmax),
    fn.dropout: _dropout,
}
