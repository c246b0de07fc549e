# mypy: allow-untyped-defs, allow-incomplete-defs
"""Products of `state` or `1 - state`. A derivative swaps one factor for its slope, so nothing is divided.

A program takes one row, as do those of the routing before it and the decoder after it.
"""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl

from dcn_kernels.backends.call import DOUBLE_BACKWARD, Call
from dcn_kernels.backends.triton.blocks import load, span, store
from dcn_kernels.backends.triton.passes import Pass, kernel
from dcn_kernels.backends.triton.tiles import fit


@triton.jit
def _product(state, t_state, row, head, swapped, STATES: tl.constexpr, DUAL: tl.constexpr):
    """The heads' strengths, differentiated by each state number in the column `swapped`; or the tangent of that."""
    product = tl.full((swapped.shape[0], head.shape[1]), 1.0, tl.float32)
    t_product = tl.zeros_like(product)
    for n in tl.static_range(STATES):
        bit = ((head >> (STATES - 1 - n)) & 1).to(tl.float32)
        slope = 1 - 2 * bit
        factor = tl.where(swapped == n, slope, bit + slope * load(state, row, n, True))
        t_factor = tl.where(swapped == n, 0.0, slope * load(t_state, row, n, True))
        product, t_product = product * factor, t_product * factor + product * t_factor
    return t_product if DUAL else product


@kernel(writes=["output"])
def _strengths(row, state, t_state, output, STATES: tl.constexpr, DUAL: tl.constexpr, BLOCK_HEADS: tl.constexpr):
    none = tl.full((1, 1), -1, tl.int32)
    for block in range(tl.cdiv(1 << STATES, BLOCK_HEADS)):
        head = span(block, BLOCK_HEADS)[None, :]
        store(output, row, head, head < (1 << STATES), _product(state, t_state, row, head, none, STATES, DUAL))


@kernel(writes=["d_state"])
def _state_grad(
    row, state, t_state, grad, d_state,
    STATES: tl.constexpr, DUAL: tl.constexpr, BLOCK_F: tl.constexpr, BLOCK_HEADS: tl.constexpr,
):  # fmt: skip
    n = tl.arange(0, BLOCK_F)[:, None]
    total = tl.zeros((BLOCK_F, BLOCK_HEADS), tl.float32)
    for block in range(tl.cdiv(1 << STATES, BLOCK_HEADS)):
        head = span(block, BLOCK_HEADS)[None, :]
        total += load(grad, row, head, head < (1 << STATES)) * _product(state, t_state, row, head, n, STATES, DUAL)
    store(d_state, row, n, n < STATES, tl.sum(total, 1, keep_dims=True))


def passes(call: Call) -> Iterator[Pass]:
    (state,), (t_state,), (d_state,) = call.inputs, call.tangents or (None,), call.input_grads or (None,)
    assert state is not None
    (rows, states), tile = state.shape, fit("firing_strengths")
    tensors = {"state": state, "t_state": t_state, "grad": call.grad, "output": call.output, "d_state": d_state}
    local = tensors.keys()
    arguments = dict[str, Any](**tensors, STATES=states, DUAL=call.order == DOUBLE_BACKWARD, **tile)
    if call.output is not None:
        yield _strengths(rows, local, **arguments)
    if d_state is not None:
        yield _state_grad(rows, local, BLOCK_F=triton.next_power_of_2(states), **arguments)
