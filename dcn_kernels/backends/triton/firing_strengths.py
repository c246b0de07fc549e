# mypy: allow-untyped-defs, allow-incomplete-defs
"""Products of `state` or `1 - state`. A derivative swaps one factor for its slope, so nothing is divided."""

import triton
import triton.language as tl

from dcn_kernels.backends.call import DOUBLE_BACKWARD, Call
from dcn_kernels.backends.triton.blocks import load, peel, span, store, wide
from dcn_kernels.backends.triton.launching import start

TILES = ({"BLOCK_ROWS": 16, "BLOCK_HEADS": 16},)


@triton.jit
def _product(state, t_state, row, rows, head, swapped, STATES: tl.constexpr, DUAL: tl.constexpr):
    """The heads' strengths, differentiated by state number `swapped` if there is one; or the tangent of that."""
    product = tl.full((row.shape[0], head.shape[1]), 1.0, tl.float32)
    t_product = tl.zeros_like(product)
    for n in tl.static_range(STATES):
        bit = ((head >> (STATES - 1 - n)) & 1).to(tl.float32)
        slope = 1 - 2 * bit
        factor = tl.where(n == swapped, slope, bit + slope * load(state, row, n, row < rows))
        t_factor = tl.where(n == swapped, 0.0, slope * load(t_state, row, n, row < rows))
        product, t_product = product * factor, t_product * factor + product * t_factor
    return t_product if DUAL else product


@triton.jit(do_not_specialize=["rows"])
def _strengths(
    state, t_state, output, rows,
    STATES: tl.constexpr, DUAL: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_HEADS: tl.constexpr,
):  # fmt: skip
    row_block, head_block = peel(tl.program_id(0), tl.cdiv(1 << STATES, BLOCK_HEADS))
    row, head = span(wide(row_block), BLOCK_ROWS)[:, None], span(head_block, BLOCK_HEADS)[None, :]
    mask = (row < rows) & (head < (1 << STATES))
    store(output, row, head, mask, _product(state, t_state, row, rows, head, -1, STATES, DUAL))


@triton.jit(do_not_specialize=["rows"])
def _state_grad(
    state, t_state, grad, d_state, rows,
    STATES: tl.constexpr, DUAL: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_HEADS: tl.constexpr,
):  # fmt: skip
    row_block, n = peel(tl.program_id(0), STATES)
    row = span(wide(row_block), BLOCK_ROWS)[:, None]
    total = tl.zeros((BLOCK_ROWS, BLOCK_HEADS), tl.float32)
    for head_block in range(tl.cdiv(1 << STATES, BLOCK_HEADS)):
        head = span(head_block, BLOCK_HEADS)[None, :]
        incoming = load(grad, row, head, (row < rows) & (head < (1 << STATES)))
        total += incoming * _product(state, t_state, row, rows, head, n, STATES, DUAL)
    store(d_state, row, n, row < rows, tl.sum(total, 1, keep_dims=True))


def launch(call: Call) -> None:
    (state,), (t_state,), (d_state,) = call.inputs, call.tangents or (None,), call.input_grads or (None,)
    assert state is not None
    (rows, states), tile = state.shape, TILES[0]
    row_blocks, common = -(-rows // tile["BLOCK_ROWS"]), (rows, states, call.order == DOUBLE_BACKWARD)
    if call.output is not None:
        programs = row_blocks * -(-(2**states) // tile["BLOCK_HEADS"])
        start(_strengths, programs, state, t_state, call.output, *common, **tile)
    if d_state is not None:
        start(_state_grad, row_blocks * states, state, t_state, call.grad, d_state, *common, **tile)
