"""Torch's commonest elementwise operators as loops in C++, which spare a replay the dispatcher.

A loop gives the very bits that the operator does, so a replayed step equals one that ran as it is.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch

from dcn_kernels.backends import fused
from dcn_kernels.graphs.steps import Buffer, Loop, View

COPY, ADD, MULTIPLY, DIVIDE, RECTIFY, GATE, MULTIPLY_ADD, ADD_SCALED_PRODUCT, SCALED_DIFFERENCE = range(9)
"""As in `csrc/program.h`."""

_MAX_RANK = 5
_LEAST_TRANSPOSED = 1 << 10  # elements
_MOST_SCATTERED = 1 << 15  # elements; torch is faster on more, unless the operands have long rows or columns

Assignment = tuple[Any, ...]
"""The output, the formula and its operands, which are views or numbers."""


def _add(out: View, a: Any, b: Any, alpha: float = 1) -> list[Assignment]:
    return [(out, ADD, a, b) if alpha == 1 else (out, MULTIPLY_ADD, a, b, alpha)]


def _mse_backward(out: View, grad: View, a: View, b: View, reduction: int) -> list[Assignment]:
    return [(out, SCALED_DIFFERENCE, a, b, grad, 2 / math.prod(a.shape) if reduction == 1 else 2)]


def _part(x: View, axis: int, start: int, size: int) -> View:
    shape = list(x.shape)
    shape[axis] = size
    return replace(x, offset=x.offset + start * x.strides[axis], shape=tuple(shape))


def _cat(out: View, parts: list[View], dim: int = 0) -> list[Assignment]:
    parts = [x for x in parts if math.prod(x.shape)]
    starts = accumulate((x.shape[dim] for x in parts), initial=0)
    return [(_part(out, dim, start, x.shape[dim]), COPY, x) for x, start in zip(parts, starts, strict=False)]


def _select(x: View, axis: int, index: int) -> View:
    shape, strides = list(x.shape), list(x.strides)
    offset = x.offset + index % shape.pop(axis) * strides.pop(axis)
    return replace(x, offset=offset, shape=tuple(shape), strides=tuple(strides))


def _power(out: View, base: Any, exponent: Any) -> list[Assignment]:
    if not isinstance(base, View) or exponent not in (1, 2):
        return []
    return [(out, COPY, base) if exponent == 1 else (out, MULTIPLY, base, base)]


def _slice_backward(out: View, grad: View, _: Any, dim: int, start: int, end: int, step: int) -> list[Assignment]:
    first = slice(start, end).indices(out.shape[dim])[0]
    return [(out, COPY, 0), (_part(out, dim, first, grad.shape[dim]), COPY, grad)] if step == 1 else []


_RULES: dict[str, Callable[..., list[Assignment]]] = {
    "add": _add,
    "sub": lambda out, a, b, alpha=1: _add(out, a, b, -alpha),
    "mul": lambda out, a, b: [(out, MULTIPLY, a, b)],
    "neg": lambda out, a: [(out, MULTIPLY, a, -1)],
    "div": lambda out, a, b, rounding_mode=None: [] if rounding_mode else [(out, DIVIDE, a, b)],
    "addcmul": lambda out, a, b, c, value=1: [(out, ADD_SCALED_PRODUCT, a, b, c, value)],
    "relu": lambda out, a: [(out, RECTIFY, a)],
    "threshold_backward": lambda out, grad, x, threshold: [(out, GATE, grad, x, threshold)],
    "mse_loss_backward": _mse_backward,
    "pow": _power,
    "cat": _cat,
    "stack": lambda out, parts, dim=0: [(_select(out, dim, index), COPY, x) for index, x in enumerate(parts)],
    "select_backward": lambda out, grad, _, dim, index: [(out, COPY, 0), (_select(out, dim, index), COPY, grad)],
    "slice_backward": _slice_backward,
    "copy": lambda out, _, source, *__, **___: [(out, COPY, source)],
    **dict.fromkeys(("clone", "_to_copy"), lambda out, x, **_: [(out, COPY, x)]),
    **dict.fromkeys(("zero", "zeros", "zeros_like", "new_zeros"), lambda out, *_, **__: [(out, COPY, 0)]),
    "new_full": lambda out, like, size, value, **_: [(out, COPY, value)],
    **dict.fromkeys(("ones", "ones_like", "new_ones"), lambda out, *_, **__: [(out, COPY, 1)]),
}
"""By an operator's name, without the underscore of its in-place form. No assignment means that torch must do it."""


def as_loops(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> list[Loop]:
    """The loops that do what this call of an operator did, if there are any. Its tensors are given as views."""
    rule = _RULES.get(func.overloadpacket.__name__.removesuffix("_"))
    is_float = isinstance(result, View) and result.dtype in (torch.float32, torch.float64)
    if not (rule and is_float) or any(each.is_out for each in func._schema.arguments):
        return []
    loops = [_loop(*assignment) for assignment in rule(result, *args, **kwargs)]
    if all(loop and _rounds_like_torch(loop.formula, result.dtype, _native().instruction_set()) for loop in loops):
        return [part for loop in filter(None, loops) for part in _transposes_first(loop)]
    return []


def _is_transposed(x: View) -> bool:
    return len(x.strides) > 1 and x.strides[-2] == 1 < x.strides[-1]


def _transposes_first(loop: Loop) -> list[Loop]:
    """A copy transposes whole blocks at a time, where another formula would gather each element."""
    shape, dtype = loop.writes[0].shape, loop.writes[0].dtype
    if loop.formula == COPY or math.prod(shape) < _LEAST_TRANSPOSED:
        return [loop]
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    size = math.prod(shape) * dtype.itemsize
    copies = {x: View(Buffer(size), dtype, 0, shape, strides) for x in loop.reads if _is_transposed(x)}
    first = [Loop(COPY, [copy], [x]) for x, copy in copies.items()]
    return [*first, loop._replace(reads=[copies.get(x, x) for x in loop.reads])]


def _native() -> Any:
    return fused("cpu").native


@functools.lru_cache(256)
def _number(value: float, sign: float, dtype: torch.dtype) -> View:
    """Shared, since small tensors that outlive a recording break up the heap. The sign keeps -0.0 apart from 0.0."""
    return View.constant(torch.tensor(value, dtype=dtype, device="cpu"))


def _loop(out: View, formula: int, *operands: Any) -> Loop | None:
    """With the operands broadcast, and with as few axes as their layouts allow."""
    views = [out, *(x if isinstance(x, View) else _number(x, math.copysign(1, x), out.dtype) for x in operands)]
    if 0 in out.shape or any(x.dtype != out.dtype or x.is_neg for x in views):
        return None
    axes: list[tuple[int, list[int]]] = []  # each one's size and strides, outermost first
    for axis in sorted(range(-len(out.shape), 0), key=lambda axis: -out.strides[axis]):
        size = out.shape[axis]
        strides = [x.strides[axis] if len(x.shape) >= -axis and x.shape[axis] > 1 else 0 for x in views]
        if size > 1 and axes and axes[-1][1] == [size * stride for stride in strides]:
            axes[-1] = axes[-1][0] * size, strides
        elif size > 1:
            axes.append((size, strides))
    if not axes or axes[-1][1][0] != 1:
        axes.append((1, [1] * len(views)))
    if len(axes) > _MAX_RANK or not all(strides[0] for _, strides in axes):
        return None
    shape, by_axis = zip(*axes, strict=True)
    by_view = zip(views, zip(*by_axis, strict=True), strict=True)
    out, *reads = (replace(x, shape=shape, strides=own) for x, own in by_view)
    is_scattered = shape[-1] < 8 or any(x.strides[-1] > 1 and not _is_transposed(x) for x in reads)
    return None if is_scattered and math.prod(shape) > _MOST_SCATTERED else Loop(formula, [out], reads)


def add_loop(program: Any, loop: Loop) -> None:
    views = *loop.writes, *loop.reads
    float64 = views[0].dtype == torch.float64
    program.add_loop(loop.formula, float64, views[0].shape, [x.address for x in views], [x.strides for x in views])


@functools.cache
def _rounds_like_torch(formula: int, dtype: torch.dtype, instruction_set: str) -> bool:
    """Whether a product and a sum round once or twice depends on how torch and the kernels were compiled."""
    if formula not in (MULTIPLY_ADD, ADD_SCALED_PRODUCT):
        return True
    wide = torch.arange(3 * 61 * 62, dtype=dtype, device="cpu").sin().view(3, 61, 62)
    for a, b, c in (wide[..., :31], wide[..., ::2]):  # torch has code for whole vectors, for tails and for strides
        expected = a.add(b, alpha=0.3) if formula == MULTIPLY_ADD else a.addcmul(b, c, value=0.3)
        found, program = torch.empty_like(expected), _native().Program(0, 1)
        loop = _loop(
            View.constant(found), formula, *map(View.constant, (a, b) if formula == MULTIPLY_ADD else (a, b, c)), 0.3
        )
        assert loop is not None
        add_loop(program, loop)
        program.run()
        if not found.equal(expected):
            return False
    return True
