# mypy: allow-untyped-defs, allow-incomplete-defs
"""The decoder's mixture. Each head's output for a block of a tile is one matrix product, used where it is made.

Every derivative makes it again for the softshrink's mask. With the mask fixed the op is multilinear, so the double
backward is the backward with each factor in turn replaced by its tangent.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dcn_kernels.backends.call import DOUBLE_BACKWARD, Call
from dcn_kernels.backends.triton.blocks import dot, fetch, load, peel, rectangle, span, store, wide
from dcn_kernels.backends.triton.grids import blocks, count_splits, precision
from dcn_kernels.backends.triton.parts import Parts
from dcn_kernels.backends.triton.passes import Pass, kernel
from dcn_kernels.backends.triton.tiles import fit


class Sizes(NamedTuple):
    matrices: int
    groups: int
    heads: int
    width: int


@triton.jit
def _in_weight(matrix, head, feature, SIZES: tl.constexpr):
    """`weight[matrix, head, feature]`"""
    return rectangle(wide(matrix) * SIZES.heads + head, SIZES.matrices * SIZES.heads, feature, SIZES.width)


@triton.jit
def _in_tile(position, row, rows, column, columns):
    """`[position, row, column]` of a task's hidden values or outputs."""
    offset, mask = rectangle(row, rows, column, columns)
    return wide(position) * rows * columns + offset, mask


@triton.jit
def _add_head(
    total, hidden, weight, task, position, matrix, group, head,
    SIZES: tl.constexpr, PRECISION: tl.constexpr, BLOCK_I: tl.constexpr,
):  # fmt: skip
    """`total + weight[matrix, head] @ hidden[task, position, group].T`"""
    if hidden is not None and weight is not None:
        for step in range(tl.cdiv(SIZES.width, BLOCK_I)):
            feature = span(step, BLOCK_I)
            values = fetch(hidden, task, *_in_tile(position, group, SIZES.groups, feature, SIZES.width))
            total = dot(fetch(weight, 0, *_in_weight(matrix, head, feature, SIZES)), tl.trans(values), total, PRECISION)
    return total


@triton.jit
def _shrink(
    hidden, weight, bias, t_hidden, t_weight, t_bias, lambd, task, position, matrix, group, head,
    SIZES: tl.constexpr, PRECISION: tl.constexpr, BLOCK_I: tl.constexpr,
):  # fmt: skip
    """A head's shrunk output `[matrix, group]`, its tangent, and where the softshrink passes a gradient."""
    zero = tl.zeros((matrix.shape[0], group.shape[0]), tl.float32)
    raw = _add_head(zero, hidden, weight, task, position, matrix, group, head, SIZES, PRECISION, BLOCK_I)
    raw += load(bias, head, 0, True)
    t_raw = _add_head(zero, t_hidden, weight, task, position, matrix, group, head, SIZES, PRECISION, BLOCK_I)
    t_raw = _add_head(t_raw, hidden, t_weight, task, position, matrix, group, head, SIZES, PRECISION, BLOCK_I)
    live = (tl.abs(raw) > lambd) | (lambd == 0)
    shrunk = raw - tl.minimum(tl.maximum(raw, -lambd), lambd)
    return shrunk, tl.where(live, t_raw + load(t_bias, head, 0, True), 0.0), live


@triton.jit
def _scaled(tensor, t_tensor, index, offset, mask, share, t_share, DUAL: tl.constexpr):
    """`share * tensor`, or its tangent, in the tensor's dtype."""
    if DUAL:
        value = t_share * load(tensor, index, offset, mask) + share * load(t_tensor, index, offset, mask)
    else:
        value = share * load(tensor, index, offset, mask)
    return value.to(tensor[0].dtype.element_ty)


@kernel(writes=["output", "d_hidden", "d_choice"], varying=["positions"])
def _by_tile(
    program, hidden, weight, bias, choice, t_hidden, t_weight, t_bias, t_choice, grad, lambd, positions,
    output, d_hidden, d_choice,
    SIZES: tl.constexpr, DUAL: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_I: tl.constexpr,
):  # fmt: skip
    """For a block of one tile, over all heads: the output, and its parts of the gradients of hidden and choice."""
    matrix_blocks, group_blocks = tl.cdiv(SIZES.matrices, BLOCK_M), tl.cdiv(SIZES.groups, BLOCK_G)
    block, feature_block = peel(program, tl.cdiv(1 if d_hidden is None else SIZES.width, BLOCK_I))
    band, group_block = peel(block, group_blocks)
    tile, matrix_block = peel(band, matrix_blocks)
    task, position = peel(tile, positions)
    matrix, group, feature = span(matrix_block, BLOCK_M), span(group_block, BLOCK_G), span(feature_block, BLOCK_I)
    offset, mask = _in_tile(position, matrix, SIZES.matrices, group, SIZES.groups)
    incoming = load(grad, task, offset, mask)
    mixture, pulled = tl.zeros((BLOCK_M, BLOCK_G), tl.float32), tl.zeros((BLOCK_I, BLOCK_G), tl.float32)
    for head in range(SIZES.heads):
        share = load(choice, task, wide(position) * SIZES.heads + head, True)
        t_share = load(t_choice, task, wide(position) * SIZES.heads + head, True)
        shrunk, t_shrunk, live = _shrink(
            hidden, weight, bias, t_hidden, t_weight, t_bias, lambd, task, position, matrix, group, head,
            SIZES, PRECISION, BLOCK_I,
        )  # fmt: skip
        if output is not None:
            mixture += t_share * shrunk + share * t_shrunk if DUAL else share * shrunk
        if d_choice is not None:
            store(d_choice, block, head, feature_block == 0, tl.sum(incoming * (t_shrunk if DUAL else shrunk)))
        if d_hidden is not None:
            factor = _scaled(weight, t_weight, 0, *_in_weight(matrix, head, feature, SIZES), share, t_share, DUAL)
            pulled = dot(tl.trans(factor), tl.where(live, incoming, 0.0).to(factor.dtype), pulled, PRECISION)
    store(output, task, offset, mask & (feature_block == 0), mixture)
    group, feature = group[None, :], feature[:, None]
    store(d_hidden, band, wide(group) * SIZES.width + feature, (group < SIZES.groups) & (feature < SIZES.width), pulled)


@kernel(writes=["d_weight", "d_bias"], varying=["positions", "splits", "steps"])
def _by_head(
    program, hidden, weight, bias, choice, t_hidden, t_choice, grad, lambd, positions, d_weight, d_bias, splits, steps,
    SIZES: tl.constexpr, DUAL: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, STEP_G: tl.constexpr, BLOCK_I: tl.constexpr,
):  # fmt: skip
    """For a block of one head, over a share of the tiles: its parts of the gradients of weight and bias."""
    rest, feature_block = peel(program, tl.cdiv(1 if d_weight is None else SIZES.width, BLOCK_I))
    band, head = peel(rest, SIZES.heads)
    split, matrix_block = peel(band, tl.cdiv(SIZES.matrices, BLOCK_M))
    matrix, feature = span(matrix_block, BLOCK_M), span(feature_block, BLOCK_I)
    pulled, summed = tl.zeros((BLOCK_M, BLOCK_I), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    for step in range(split, steps, splits):
        tile, group_block = peel(step, tl.cdiv(SIZES.groups, STEP_G))
        task, position = peel(tile, positions)
        group = span(group_block, STEP_G)
        share = load(choice, task, wide(position) * SIZES.heads + head, True)
        t_share = load(t_choice, task, wide(position) * SIZES.heads + head, True)
        _, _, live = _shrink(
            hidden, weight, bias, None, None, None, lambd, task, position, matrix, group, head,
            SIZES, PRECISION, BLOCK_I,
        )  # fmt: skip
        passed = tl.where(live, load(grad, task, *_in_tile(position, matrix, SIZES.matrices, group, SIZES.groups)), 0.0)
        if d_bias is not None:
            summed += (t_share if DUAL else share) * tl.sum(passed, 1)
        if d_weight is not None:
            offset, mask = _in_tile(position, group, SIZES.groups, feature, SIZES.width)
            factor = _scaled(hidden, t_hidden, task, offset, mask, share, t_share, DUAL)
            pulled = dot(passed.to(factor.dtype), factor, pulled, PRECISION)
    store(d_weight, split, *_in_weight(matrix, head, feature, SIZES), pulled)
    store(d_bias, band, head, feature_block == 0, tl.sum(summed))


def passes(call: Call) -> Iterator[Pass]:
    hidden, weight, bias, choice = call.inputs
    assert hidden is not None
    assert weight is not None
    (tasks, positions, groups, width), (matrices, heads, _) = hidden.shape, weight.shape
    tile = fit("decoder_mix", BLOCK_M=matrices, BLOCK_G=groups, BLOCK_I=width)
    matrix_blocks, group_blocks = blocks(matrices, tile["BLOCK_M"]), blocks(groups, tile["BLOCK_G"])
    feature_blocks, tiles = blocks(width, tile["BLOCK_I"]), tasks * positions
    d_hidden, d_weight, d_bias, d_choice = call.input_grads or (None,) * 4
    t_hidden, t_weight, t_bias, t_choice = call.tangents or (None,) * 4
    common = dict[str, Any](
        hidden=hidden, weight=weight, bias=bias, choice=choice,
        t_hidden=t_hidden, t_weight=t_weight, t_bias=t_bias, t_choice=t_choice,
        grad=call.grad, lambd=float(call.options["lambd"]), positions=positions,
        SIZES=Sizes(matrices, groups, heads, width),
        DUAL=call.order == DOUBLE_BACKWARD, PRECISION=precision(hidden), **tile,
    )  # fmt: skip

    if call.output is not None or d_hidden is not None or d_choice is not None:
        programs = tiles * matrix_blocks * group_blocks * (1 if d_hidden is None else feature_blocks)
        d_hidden, d_choice = (None if each is None else each.flatten(0, 1) for each in (d_hidden, d_choice))
        of_hidden, of_choice = Parts(d_hidden, matrix_blocks), Parts(d_choice, matrix_blocks * group_blocks)
        local = ("choice", "t_choice", "grad", "output", "d_hidden", "d_choice") if programs == tiles else ()
        yield _by_tile(programs, local, output=call.output, d_hidden=of_hidden.rows, d_choice=of_choice.rows, **common)
        yield from (*of_hidden.add(), *of_choice.add())
    if d_weight is not None or d_bias is not None:
        programs = matrix_blocks * heads * (1 if d_weight is None else feature_blocks)
        steps = tiles * blocks(groups, tile["STEP_G"])
        splits = count_splits(hidden.device, programs, steps, least=2)
        of_weight, of_bias = Parts(d_weight, splits, shared=True), Parts(d_bias, splits * matrix_blocks, shared=True)
        yield _by_head(
            splits * programs, d_weight=of_weight.rows, d_bias=of_bias.rows, splits=splits, steps=steps, **common
        )
        yield from (*of_weight.add(), *of_bias.add())
