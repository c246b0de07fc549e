# mypy: allow-untyped-defs, allow-incomplete-defs
"""Attention in tiles of queries by keys, whose scores are computed again from each row's saved log-sum-exp.

With P the softmax of the scores S, G the output's gradient, and t for a tangent, a derivative takes three passes:

    row means    mean = sum P dP, where dP = G V';  drift = sum P tS;  and the tangent of the mean
    queries      dQ from dS = P (dP - mean), and the output's tangent from tP = P (tS - drift)
    keys         dK and dV

A program writes one block of features, so heads may have any width.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dcn_kernels.backends.call import DOUBLE_BACKWARD, FORWARD, Call
from dcn_kernels.backends.triton.blocks import dot, fetch, load, peel, span, store, wide
from dcn_kernels.backends.triton.dropout_mask import mask_block
from dcn_kernels.backends.triton.grids import blocks, precision, workspace
from dcn_kernels.backends.triton.passes import Pass, kernel
from dcn_kernels.backends.triton.tiles import fit


class Heads(NamedTuple):
    queries: int
    keys: int
    width: int
    value_width: int
    causal: bool
    mask_by_head: bool
    mask_by_query: bool
    precision: tl.constexpr  # Triton 3.6 cannot pass on a bare string


@triton.jit
def _block(head, position, length, feature, WIDTH: tl.constexpr):
    """The offsets and the mask of a block of `[heads, length, WIDTH]`."""
    offset = (wide(head) * length + position)[:, None] * WIDTH + feature[None, :]
    return offset, (position < length)[:, None] & (feature < WIDTH)[None, :]


@triton.jit
def _add_scores(total, left, right, tile, WIDTH: tl.constexpr, PRECISION: tl.constexpr, BLOCK_E: tl.constexpr):
    """`total + left @ right.T`, for a tensor by query and one by key."""
    batch, head, group, row, rows, column, columns = tile
    if left is not None and right is not None:
        for step in range(tl.cdiv(WIDTH, BLOCK_E)):
            feature = span(step, BLOCK_E)
            a = fetch(left, batch, *_block(head, row, rows, feature, WIDTH))
            b = fetch(right, batch, *_block(group, column, columns, feature, WIDTH))
            total = dot(a, tl.trans(b), total, PRECISION)
    return total


@triton.jit
def _scores(query, key, mask, tile, scale, HEADS: tl.constexpr, BLOCK_E: tl.constexpr):
    """Minus infinity where a query does not see a key."""
    batch, head, _, row, rows, column, columns = tile
    zero = tl.zeros((row.shape[0], column.shape[0]), tl.float32)
    scores = _add_scores(zero, query, key, tile, HEADS.width, HEADS.precision, BLOCK_E) * scale
    seen = (row < rows)[:, None] & (column < columns)[None, :]
    if mask is not None:
        line = wide(head) * HEADS.mask_by_head * (rows if HEADS.mask_by_query else 1) + row * HEADS.mask_by_query
        scores += load(mask, batch, line[:, None] * columns + column[None, :], seen)
    if HEADS.causal:
        seen = seen & (column[None, :] <= row[:, None])
    return tl.where(seen, scores, float("-inf"))


@triton.jit
def _terms(
    query, key, value, mask, seeds, t_query, t_key, t_value, grad, log_sums, tile, scale, dropout,
    HEADS: tl.constexpr, BLOCK_E: tl.constexpr,
):  # fmt: skip
    """P, dP, tS, the tangent of dP, and dropout's mask."""
    batch, head, _, row, rows, column, _ = tile
    log_sum = load(log_sums, batch, wide(head) * rows + row, row < rows)
    weights = tl.exp(_scores(query, key, mask, tile, scale, HEADS, BLOCK_E) - log_sum[:, None])
    zero = tl.zeros_like(weights)
    d_weights = _add_scores(zero, grad, value, tile, HEADS.value_width, HEADS.precision, BLOCK_E)
    t_scores = _add_scores(zero, t_query, key, tile, HEADS.width, HEADS.precision, BLOCK_E)
    t_scores = _add_scores(t_scores, query, t_key, tile, HEADS.width, HEADS.precision, BLOCK_E) * scale
    t_d_weights = _add_scores(zero, grad, t_value, tile, HEADS.value_width, HEADS.precision, BLOCK_E)
    kept = mask_block(seeds, batch, wide(head) * rows + row, column, dropout)
    return weights, d_weights * kept, t_scores, t_d_weights * kept, kept


@triton.jit
def _centred(terms, means, tile):
    """P, dS, tP and the tangent of dS. P and tP are after dropout."""
    weights, d_weights, t_scores, t_d_weights, kept = terms
    batch, head, _, row, rows, _, _ = tile
    place, real = 3 * (wide(head) * rows + row)[:, None], (row < rows)[:, None]
    centred = d_weights - load(means, batch, place, real)
    t_weights = weights * (t_scores - load(means, batch, place + 1, real))
    t_d_scores = t_weights * centred + weights * (t_d_weights - load(means, batch, place + 2, real))
    return weights * kept, weights * centred, t_weights * kept, t_d_scores


@triton.jit
def _add_by_key(total, weights, right, tile, feature, WIDTH: tl.constexpr, PRECISION: tl.constexpr):
    """`total + weights @ right`, for a tensor by key."""
    batch, _, group, _, _, column, columns = tile
    if right is not None:
        b = fetch(right, batch, *_block(group, column, columns, feature, WIDTH))
        total = dot(weights.to(b.dtype), b, total, PRECISION)
    return total


@triton.jit
def _add_by_query(total, weights, left, tile, feature, WIDTH: tl.constexpr, PRECISION: tl.constexpr):
    """`total + left.T @ weights`, for a tensor by query."""
    batch, head, _, row, rows, _, _ = tile
    if left is not None:
        a = fetch(left, batch, *_block(head, row, rows, feature, WIDTH))
        total = dot(tl.trans(a), weights.to(a.dtype), total, PRECISION)
    return total


@triton.jit
def _query_program(program, rows, columns, FEATURE_BLOCKS: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr):
    """This program's batch, head, group of heads, queries and block of features; and how many key blocks it sees."""
    rest, feature_block = peel(program, FEATURE_BLOCKS)
    rest, row_block = peel(rest, tl.cdiv(rows, BLOCK))
    batch, head = peel(rest, HEADS.queries)
    steps = tl.cdiv(columns, BLOCK)
    if HEADS.causal:
        steps = tl.minimum(steps, row_block + 1)
    return batch, head, head // (HEADS.queries // HEADS.keys), span(row_block, BLOCK), feature_block, steps


@kernel(writes=["output", "log_sums"], varying=["rows", "columns"])
def _attend(
    program, query, key, value, mask, seeds, output, log_sums, rows, columns, scale, dropout,
    HEADS: tl.constexpr, FEATURE_BLOCKS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_E: tl.constexpr,
):  # fmt: skip
    batch, head, group, row, feature_block, steps = _query_program(program, rows, columns, FEATURE_BLOCKS, HEADS, BLOCK)
    feature = span(feature_block, BLOCK_E)
    top, total = tl.full((BLOCK,), float("-inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    y = tl.zeros((BLOCK, BLOCK_E), tl.float32)
    for step in range(steps):
        tile = batch, head, group, row, rows, span(step, BLOCK), columns
        scores = _scores(query, key, mask, tile, scale, HEADS, BLOCK_E)
        higher = tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(higher == float("-inf"), 0.0, higher)
        weights, kept = tl.exp(scores - shift[:, None]), tl.exp(top - shift)
        top, total = higher, total * kept + tl.sum(weights, 1)
        weights *= mask_block(seeds, batch, wide(head) * rows + row, span(step, BLOCK), dropout)
        y = _add_by_key(y * kept[:, None], weights, value, tile, feature, HEADS.value_width, HEADS.precision)
    y = y / tl.where(total == 0, 1.0, total)[:, None]
    store(output, batch, *_block(head, row, rows, feature, HEADS.value_width), y)
    log_sum = tl.where(total == 0, float("inf"), top + tl.log(total))
    store(log_sums, batch, wide(head) * rows + row, (row < rows) & (feature_block == 0), log_sum)


@kernel(writes=["means"], varying=["rows", "columns"])
def _row_means(
    program, query, key, value, mask, seeds, t_query, t_key, t_value, grad, log_sums, means,
    rows, columns, scale, dropout,
    HEADS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_E: tl.constexpr,
):  # fmt: skip
    batch, head, group, row, _feature_block, steps = _query_program(program, rows, columns, 1, HEADS, BLOCK)
    mean = tl.zeros((BLOCK,), tl.float32)
    drift, mixed = mean, mean
    for step in range(steps):
        tile = batch, head, group, row, rows, span(step, BLOCK), columns
        weights, d_weights, t_scores, t_d_weights, _kept = _terms(
            query, key, value, mask, seeds, t_query, t_key, t_value, grad, log_sums,
            tile, scale, dropout, HEADS, BLOCK_E,
        )  # fmt: skip
        mean, drift = mean + tl.sum(weights * d_weights, 1), drift + tl.sum(weights * t_scores, 1)
        mixed += tl.sum(weights * (t_scores * d_weights + t_d_weights), 1)
    place = 3 * (wide(head) * rows + row)
    store(means, batch, place, row < rows, mean)
    store(means, batch, place + 1, row < rows, drift)
    store(means, batch, place + 2, row < rows, mixed - drift * mean)


@kernel(writes=["output", "d_query"], varying=["rows", "columns"])
def _by_query(
    program, query, key, value, mask, seeds, t_query, t_key, t_value, grad, log_sums, means, output, d_query,
    rows, columns, scale, dropout,
    HEADS: tl.constexpr, DUAL: tl.constexpr, FEATURE_BLOCKS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_E: tl.constexpr,
):  # fmt: skip
    batch, head, group, row, feature_block, steps = _query_program(program, rows, columns, FEATURE_BLOCKS, HEADS, BLOCK)
    feature = span(feature_block, BLOCK_E)
    y = tl.zeros((BLOCK, BLOCK_E), tl.float32)
    dq = y
    for step in range(steps):
        tile = batch, head, group, row, rows, span(step, BLOCK), columns
        terms = _terms(
            query, key, value, mask, seeds, t_query, t_key, t_value, grad, log_sums,
            tile, scale, dropout, HEADS, BLOCK_E,
        )  # fmt: skip
        weights, d_scores, t_weights, t_d_scores = _centred(terms, means, tile)
        if output is not None:
            y = _add_by_key(y, t_weights, value, tile, feature, HEADS.value_width, HEADS.precision)
            y = _add_by_key(y, weights, t_value, tile, feature, HEADS.value_width, HEADS.precision)
        if d_query is not None:
            dq = _add_by_key(dq, t_d_scores if DUAL else d_scores, key, tile, feature, HEADS.width, HEADS.precision)
            dq = _add_by_key(dq, d_scores, t_key, tile, feature, HEADS.width, HEADS.precision)
    store(output, batch, *_block(head, row, rows, feature, HEADS.value_width), y)
    store(d_query, batch, *_block(head, row, rows, feature, HEADS.width), dq * scale)


@kernel(writes=["d_key", "d_value"], varying=["rows", "columns"])
def _by_key(
    program, query, key, value, mask, seeds, t_query, t_key, t_value, grad, log_sums, means, d_key, d_value,
    rows, columns, scale, dropout,
    HEADS: tl.constexpr, DUAL: tl.constexpr, FEATURE_BLOCKS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_E: tl.constexpr,
):  # fmt: skip
    rest, feature_block = peel(program, FEATURE_BLOCKS)
    rest, column_block = peel(rest, tl.cdiv(columns, BLOCK))
    batch, group = peel(rest, HEADS.keys)
    column, feature = span(column_block, BLOCK), span(feature_block, BLOCK_E)
    dk = tl.zeros((BLOCK_E, BLOCK), tl.float32)
    dv = dk
    SHARING: tl.constexpr = HEADS.queries // HEADS.keys
    for head in range(group * SHARING, (group + 1) * SHARING):
        for step in range(column_block if HEADS.causal else 0, tl.cdiv(rows, BLOCK)):
            tile = batch, head, group, span(step, BLOCK), rows, column, columns
            terms = _terms(
                query, key, value, mask, seeds, t_query, t_key, t_value, grad, log_sums,
                tile, scale, dropout, HEADS, BLOCK_E,
            )  # fmt: skip
            weights, d_scores, t_weights, t_d_scores = _centred(terms, means, tile)
            if d_key is not None:
                dk = _add_by_query(
                    dk, t_d_scores if DUAL else d_scores, query, tile, feature, HEADS.width, HEADS.precision
                )
                dk = _add_by_query(dk, d_scores, t_query, tile, feature, HEADS.width, HEADS.precision)
            if d_value is not None:
                dv = _add_by_query(
                    dv, t_weights if DUAL else weights, grad, tile, feature, HEADS.value_width, HEADS.precision
                )
    line = (wide(group) * columns + column)[None, :]
    real, feature = (column < columns)[None, :], feature[:, None]
    store(d_key, batch, line * HEADS.width + feature, real & (feature < HEADS.width), dk * scale)
    store(d_value, batch, line * HEADS.value_width + feature, real & (feature < HEADS.value_width), dv)


def passes(call: Call) -> Iterator[Pass]:
    query, key, value, mask, seeds = call.inputs
    assert query is not None
    assert key is not None
    assert value is not None
    (batches, queries, rows, width), (_, keys, columns, value_width) = query.shape, value.shape
    scale, causal = call.options["scale"], call.options["causal"]
    tile = fit("attention", BLOCK_E=max(width, value_width))
    by_head, by_query = (False, False) if mask is None else (bool(size > 1) for size in mask.shape[1:3])
    heads = Heads(queries, keys, width, value_width, bool(causal), by_head, by_query, tl.constexpr(precision(query)))
    arguments = dict[str, Any](
        query=query, key=key, value=value, mask=mask, seeds=seeds, output=call.output, log_sums=call.saved,
        rows=rows, columns=columns, scale=float(scale), dropout=float(call.options["dropout"]), HEADS=heads, **tile,
    )  # fmt: skip
    programs = batches * queries * blocks(rows, tile["BLOCK"])
    if call.order == FORWARD:
        count = blocks(value_width, tile["BLOCK_E"])
        yield _attend(programs * count, FEATURE_BLOCKS=count, **arguments)
        return
    (t_query, t_key, t_value), (d_query, d_key, d_value) = call.tangents[:3] or (None,) * 3, call.input_grads[:3]
    count = blocks(max(width, value_width), tile["BLOCK_E"])
    arguments.update(t_query=t_query, t_key=t_key, t_value=t_value, grad=call.grad, FEATURE_BLOCKS=count)
    arguments.update(means=workspace(query, batches, queries, rows, 3), DUAL=call.order == DOUBLE_BACKWARD)
    yield _row_means(programs, **arguments)
    if call.output is not None or d_query is not None:
        yield _by_query(programs * count, d_query=d_query, **arguments)
    if d_key is not None or d_value is not None:
        programs = batches * keys * blocks(columns, tile["BLOCK"])
        yield _by_key(programs * count, d_key=d_key, d_value=d_value, **arguments)
