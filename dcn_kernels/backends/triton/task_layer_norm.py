# mypy: allow-untyped-defs, allow-incomplete-defs
"""With `u = (x - mean) * r`, one kernel works along the rows, and one down the columns for the weight and the bias."""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl

from dcn_kernels.backends.call import DOUBLE_BACKWARD, Call
from dcn_kernels.backends.triton.blocks import load, peel, rectangle, span, store
from dcn_kernels.backends.triton.grids import blocks, count_splits, workspace
from dcn_kernels.backends.triton.parts import Parts
from dcn_kernels.backends.triton.passes import Pass, kernel
from dcn_kernels.backends.triton.tiles import fit


@triton.jit
def _along(values):
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def _standard(x, t_x, task, offset, mask, mean, r, t_mean, stretch):
    """u and its tangent."""
    u = tl.where(mask, (load(x, task, offset, mask) - mean) * r, 0.0)
    return u, tl.where(mask, (load(t_x, task, offset, mask) - t_mean - u * stretch) * r, 0.0)


@triton.jit
def _gain(weight, t_weight, task, column, D: tl.constexpr):
    gain = 1.0 if weight is None else load(weight, task, column[None, :], column[None, :] < D)
    return gain, load(t_weight, task, column[None, :], column[None, :] < D)


@kernel(writes=["output", "dx", "statistics"], varying=["steps", "rows"])
def _normalise_rows(
    program, x, weight, bias, t_x, t_weight, t_bias, grad, output, dx, statistics, steps, rows, eps,
    D: tl.constexpr, CENTRED: tl.constexpr, DUAL: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    task, block = peel(program, steps)
    row = span(block, BLOCK_ROWS)
    zero = tl.zeros((BLOCK_ROWS, 1), tl.float32)
    mean, t_mean, variance, covariance = zero, zero, zero, zero
    if CENTRED:
        for step in range(tl.cdiv(D, BLOCK_D)):
            offset, mask = rectangle(row, rows, span(step, BLOCK_D), D)
            mean += _along(load(x, task, offset, mask))
            if t_x is not None:
                t_mean += _along(load(t_x, task, offset, mask))
        mean, t_mean = mean / D, t_mean / D
    for step in range(tl.cdiv(D, BLOCK_D)):
        offset, mask = rectangle(row, rows, span(step, BLOCK_D), D)
        centred = tl.where(mask, load(x, task, offset, mask) - mean, 0.0)
        variance += _along(centred * centred)
        covariance += _along(centred * load(t_x, task, offset, mask))
    r = 1 / tl.sqrt(variance / D + eps)
    stretch = covariance / D * r
    place, real = row[:, None] * 4, row[:, None] < rows
    store(statistics, task, place, real, mean)
    store(statistics, task, place + 1, real, r)
    store(statistics, task, place + 2, real, t_mean)
    store(statistics, task, place + 3, real, stretch)

    plain, aligned, t_plain, t_aligned = zero, zero, zero, zero
    for step in range(tl.cdiv(D, BLOCK_D)):
        column = span(step, BLOCK_D)
        offset, mask = rectangle(row, rows, column, D)
        u, t_u = _standard(x, t_x, task, offset, mask, mean, r, t_mean, stretch)
        gain, t_gain = _gain(weight, t_weight, task, column, D)
        if DUAL:
            y = t_u * gain + u * t_gain + load(t_bias, task, column[None, :], column[None, :] < D)
        else:
            y = u * gain + load(bias, task, column[None, :], column[None, :] < D)
        store(output, task, offset, mask, y)
        if dx is not None:
            incoming = load(grad, task, offset, mask)
            plain, aligned = plain + _along(incoming * gain), aligned + _along(incoming * gain * u)
            t_plain += _along(incoming * t_gain)
            t_aligned += _along(incoming * (t_gain * u + gain * t_u))
    if dx is not None:
        for step in range(tl.cdiv(D, BLOCK_D)):
            column = span(step, BLOCK_D)
            offset, mask = rectangle(row, rows, column, D)
            u, t_u = _standard(x, t_x, task, offset, mask, mean, r, t_mean, stretch)
            gain, t_gain = _gain(weight, t_weight, task, column, D)
            incoming = load(grad, task, offset, mask)
            du = incoming * gain - (plain * CENTRED + u * aligned) / D
            if DUAL:
                du = incoming * t_gain - (t_plain * CENTRED + t_u * aligned + u * t_aligned) / D - r * stretch * du
            store(dx, task, offset, mask, r * du)


@kernel(writes=["d_weight", "d_bias"], varying=["splits", "steps", "rows"])
def _sum_columns(
    program, x, t_x, grad, statistics, d_weight, d_bias, splits, steps, rows,
    D: tl.constexpr, DUAL: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    part, column_block = peel(program, tl.cdiv(D, BLOCK_D))
    task, split = peel(part, splits)
    column = span(column_block, BLOCK_D)
    plain = tl.zeros((BLOCK_ROWS, BLOCK_D), tl.float32)
    aligned = plain
    for block in range(split, steps, splits):
        row = span(block, BLOCK_ROWS)
        offset, mask = rectangle(row, rows, column, D)
        place, real = row[:, None] * 4, row[:, None] < rows
        mean, r = load(statistics, task, place, real), load(statistics, task, place + 1, real)
        t_mean, stretch = load(statistics, task, place + 2, real), load(statistics, task, place + 3, real)
        u, t_u = _standard(x, t_x, task, offset, mask, mean, r, t_mean, stretch)
        incoming = load(grad, task, offset, mask)
        plain, aligned = plain + incoming, aligned + incoming * (t_u if DUAL else u)
    store(d_weight, part, column, column < D, tl.sum(aligned, 0))
    store(d_bias, part, column, column < D, tl.sum(plain, 0))


def passes(call: Call) -> Iterator[Pass]:
    (x, weight, bias), eps, centred = call.inputs, call.options["eps"], call.options["centred"]
    assert x is not None
    (tasks, rows, width), tile = x.shape, fit("task_layer_norm")
    (t_x, t_weight, t_bias), (dx, d_weight, d_bias) = call.tangents or (None,) * 3, call.input_grads or (None,) * 3
    steps = blocks(4 * rows, 4 * tile["BLOCK_ROWS"])
    statistics = None if d_weight is None and d_bias is None else workspace(x, tasks, rows, 4)
    common = dict[str, Any](
        x=x, weight=weight, bias=bias, t_x=t_x, t_weight=t_weight, t_bias=t_bias, grad=call.grad, statistics=statistics,
        steps=steps, rows=rows, D=width, DUAL=call.order == DOUBLE_BACKWARD, **tile,
    )  # fmt: skip
    yield _normalise_rows(tasks * steps, output=call.output, dx=dx, eps=float(eps), CENTRED=int(centred), **common)
    if statistics is not None:
        programs = tasks * blocks(width, tile["BLOCK_D"])
        splits = count_splits(x.device, programs, steps)
        of_weight, of_bias = Parts(d_weight, splits), Parts(d_bias, splits)
        yield _sum_columns(programs * splits, d_weight=of_weight.rows, d_bias=of_bias.rows, splits=splits, **common)
        yield from (*of_weight.add(), *of_bias.add())
