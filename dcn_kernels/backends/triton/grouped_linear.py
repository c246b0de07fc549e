# mypy: allow-untyped-defs, allow-incomplete-defs
"""One matrix product over the groups of all tasks. It is bilinear, so three contractions give every order."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dcn_kernels.backends.call import FORWARD, Call
from dcn_kernels.backends.triton.blocks import dot, fetch, peel, rectangle, span, store, wide
from dcn_kernels.backends.triton.grids import blocks, count_splits, precision
from dcn_kernels.backends.triton.parts import Parts
from dcn_kernels.backends.triton.passes import Pass, kernel
from dcn_kernels.backends.triton.tiles import fit


class Sizes(NamedTuple):
    groups: int
    inputs: int
    matrices: int
    outputs: int


@triton.jit
def _locate(row, rows, task_rows, column, GROUPS: tl.constexpr, MATRICES: tl.constexpr, WIDTH: tl.constexpr):
    """A block of `[T, P, MATRICES, GROUPS, WIDTH]`, seen as the matrix `[T * P * GROUPS, MATRICES * WIDTH]`."""
    task, own = peel(row, task_rows)
    position, group = peel(own, GROUPS)
    matrix, feature = peel(column, WIDTH)
    down, across = (position * MATRICES * GROUPS + group) * WIDTH, wide(matrix) * GROUPS * WIDTH + feature
    mask = (row < rows)[:, None] & (column < MATRICES * WIDTH)[None, :]
    return task[:, None], down[:, None] + across[None, :], mask


@triton.jit
def _side(row, rows, task_rows, column, SIZES: tl.constexpr, OUTPUT: tl.constexpr):
    """A block of the op's output, or else of its input."""
    MATRICES: tl.constexpr = SIZES.matrices if OUTPUT else 1
    WIDTH: tl.constexpr = SIZES.outputs if OUTPUT else SIZES.inputs
    return _locate(row, rows, task_rows, column, SIZES.groups, MATRICES, WIDTH)


@triton.jit
def _add_product(
    total, source, weight, row, rows, task_rows, column,
    SIZES: tl.constexpr, TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    FEATURES: tl.constexpr = SIZES.matrices * SIZES.outputs
    if source is not None and weight is not None:
        for step in range(tl.cdiv(FEATURES if TRANSPOSED else SIZES.inputs, BLOCK)):
            inner = span(step, BLOCK)
            if TRANSPOSED:
                matrix = fetch(weight, 0, *rectangle(inner, FEATURES, column, SIZES.inputs))
            else:
                matrix = tl.trans(fetch(weight, 0, *rectangle(column, FEATURES, inner, SIZES.inputs)))
            values = fetch(source, *_side(row, rows, task_rows, inner, SIZES, TRANSPOSED))
            total = dot(values, matrix, total, PRECISION)
    return total


@kernel(writes=["result"], varying=["rows", "task_rows"])
def _multiply(
    program, source, weight, other_source, other_weight, result, rows, task_rows,
    SIZES: tl.constexpr, PRECISION: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
    TRANSPOSED: tl.constexpr,
):  # fmt: skip
    """The op, or its transpose, summed over two pairs of operands."""
    COLUMNS: tl.constexpr = SIZES.inputs if TRANSPOSED else SIZES.matrices * SIZES.outputs
    row_block, column_block = peel(program, tl.cdiv(COLUMNS, BLOCK))
    row, column = span(wide(row_block), BLOCK_ROWS), span(column_block, BLOCK)
    y = tl.zeros((BLOCK_ROWS, BLOCK), tl.float32)
    y = _add_product(y, source, weight, row, rows, task_rows, column, SIZES, TRANSPOSED, PRECISION, BLOCK)
    y = _add_product(y, other_source, other_weight, row, rows, task_rows, column, SIZES, TRANSPOSED, PRECISION, BLOCK)
    store(result, *_side(row, rows, task_rows, column, SIZES, not TRANSPOSED), y)


@kernel(writes=["parts"], varying=["splits", "steps", "rows", "task_rows"])
def _weight_grad(
    program, x, grad, parts, splits, steps, rows, task_rows,
    SIZES: tl.constexpr, PRECISION: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    FEATURES: tl.constexpr = SIZES.matrices * SIZES.outputs
    rest, input_block = peel(program, tl.cdiv(SIZES.inputs, BLOCK))
    split, feature_block = peel(rest, tl.cdiv(FEATURES, BLOCK))
    feature, column = span(feature_block, BLOCK), span(input_block, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for step in range(split, steps, splits):
        row = span(wide(step), BLOCK_ROWS)
        incoming = fetch(grad, *_side(row, rows, task_rows, feature, SIZES, True))
        total = dot(tl.trans(incoming), fetch(x, *_side(row, rows, task_rows, column, SIZES, False)), total, PRECISION)
    store(parts, split, *rectangle(feature, FEATURES, column, SIZES.inputs), total)


def passes(call: Call) -> Iterator[Pass]:
    x, weight = call.inputs
    assert x is not None
    assert weight is not None
    (tasks, positions, groups, width), (matrices, outputs, _) = x.shape, weight.shape
    tile, rows = fit("grouped_linear"), tasks * positions * groups
    steps = -(-rows // tile["BLOCK_ROWS"])
    input_blocks, output_blocks = blocks(width, tile["BLOCK"]), blocks(matrices * outputs, tile["BLOCK"])
    sizes = Sizes(groups, width, matrices, outputs)
    common = dict[str, Any](rows=rows, task_rows=positions * groups, SIZES=sizes, PRECISION=precision(x), **tile)
    dx, d_weight = call.input_grads or (None, None)
    varied_x, varied_weight = call.tangents or call.inputs

    if call.output is not None:
        yield _multiply(
            steps * output_blocks, source=varied_x, weight=weight, result=call.output, TRANSPOSED=False,
            other_source=None if call.order == FORWARD else x, other_weight=varied_weight, **common,
        )  # fmt: skip
    if dx is not None:
        yield _multiply(
            steps * input_blocks, source=call.grad, weight=varied_weight, result=dx, TRANSPOSED=True,
            other_source=None, other_weight=None, **common,
        )  # fmt: skip
    if d_weight is not None:
        programs = input_blocks * output_blocks
        splits = count_splits(x.device, programs, steps)
        parts = Parts(d_weight, splits, shared=True)
        yield _weight_grad(
            splits * programs, x=varied_x, grad=call.grad, parts=parts.rows, splits=splits, steps=steps, **common
        )
        yield from parts.add()
