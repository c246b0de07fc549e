# mypy: allow-untyped-defs, allow-incomplete-defs
"""Dropout's masks, as the reference defines them."""

from collections.abc import Iterator

import triton
import triton.language as tl

from dcn_kernels.backends.call import Call
from dcn_kernels.backends.triton.blocks import load, peel, span, store, wide
from dcn_kernels.backends.triton.passes import Pass, kernel
from dcn_kernels.backends.triton.tiles import fit


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def mask_block(seeds, task, row, column, dropout):
    """The mask at some rows and columns. Without seeds it is a scalar one."""
    if seeds is None:
        mask = 1.0
    else:
        byte = tl.arange(0, 4)
        seed = tl.sum((wide(load(seeds, task, byte, byte < 4)) & 255) << wide(8 * byte))
        words = _mix(_mix((seed + row).to(tl.uint32))[:, None] + column.to(tl.uint32)[None, :] * 0x61C88647)
        mask = tl.where((words >> 8).to(tl.float32) * 2**-24 >= dropout, 1 / (1 - dropout), 0.0)
    return mask


@kernel(writes=["output"], varying=["steps"])
def _draw_mask(program, seeds, output, steps, size, dropout, BLOCK: tl.constexpr):
    task, block = peel(program, steps)
    column = span(wide(block), BLOCK)
    mask = mask_block(seeds, task, tl.arange(0, 1), column, dropout)
    store(output, task, column[None, :], column[None, :] < size, mask)


def passes(call: Call) -> Iterator[Pass]:
    assert call.output is not None
    (tasks, size), tile = call.output.shape, fit("dropout_mask")
    steps = -(-size // tile["BLOCK"])
    yield _draw_mask(
        tasks * steps, seeds=call.inputs[0], output=call.output,
        steps=steps, size=size, dropout=float(call.options["dropout"]), **tile,
    )  # fmt: skip
