# mypy: allow-untyped-defs, allow-incomplete-defs
"""Activations and 2x2 pools on a block `[slots, channels]`.

Pixels are taken in an order in which the four of a pool's cell fill consecutive slots. A cell on an odd edge has empty
slots, and is kept even where the pool drops it, so that every pixel has a slot. With no pool a cell is one slot.
"""

import triton
import triton.language as tl

from dcn_kernels.backends import call
from dcn_kernels.backends.triton.blocks import peel, span
from dcn_kernels.backends.triton.windows import ravel, unravel

RELU, ELU, LEAKY_RELU = tl.constexpr(call.RELU), tl.constexpr(call.ELU), tl.constexpr(call.LEAKY_RELU)
SILU = tl.constexpr(call.SILU)
NO_POOL, MEAN_POOL = tl.constexpr(call.NO_POOL), tl.constexpr(call.MEAN_POOL)
MAX_POOL_CEIL = tl.constexpr(call.MAX_POOL_CEIL)


def count_slots(samples: int, size: tuple[int, int], pool: int) -> int:
    height, width = size if pool == call.NO_POOL else (size[0] + size[0] % 2, size[1] + size[1] % 2)
    return samples * height * width


@triton.jit
def activate(z, ACTIVATION: tl.constexpr, NEGATIVE_SLOPE: tl.constexpr = 0.0):
    """The activation and its first two derivatives. NaN stays NaN, and the kink is treated as in torch."""
    if ACTIVATION == RELU:
        y, slope, curvature = tl.where(z <= 0, 0.0, z), tl.where(z <= 0, 0.0, 1.0), 0.0
    elif ACTIVATION == LEAKY_RELU:
        slope = tl.where(z > 0, 1.0, NEGATIVE_SLOPE)
        y, curvature = z * slope, 0.0
    elif ACTIVATION == ELU:
        slope = tl.exp(tl.minimum(z, 0.0))
        y, curvature = tl.where(z <= 0, slope - 1, z), tl.where(z < 0, slope, 0.0)
    elif ACTIVATION == SILU:
        gate, rest = tl.sigmoid(z), tl.sigmoid(-z)
        y, slope, curvature = z * gate, gate + z * gate * rest, gate * rest * (2 + z * (rest - gate))
    else:
        y, slope, curvature = z, 1.0, 0.0
    return y, slope, curvature


@triton.jit
def slot_place(slot, samples, size, POOL: tl.constexpr):
    """The place of the pixel in each slot, as from `unravel`."""
    if POOL == NO_POOL:
        sample, row, column, exists = unravel(slot, samples, size)
    else:
        cell, corner = peel(slot, 4)
        sample, row, column, exists = unravel(cell, samples, ((size[0] + 1) // 2, (size[1] + 1) // 2))
        row, column = 2 * row + corner // 2, 2 * column + corner % 2
        exists = exists & (row < size[0]) & (column < size[1])
    return sample, row, column, exists


@triton.jit
def pooled_pixel(slot, samples, size, POOL: tl.constexpr):
    """The output pixel of each slot's cell, and whether the slot counts toward it."""
    sample, row, column, exists = slot_place(slot, samples, size, POOL)
    if POOL == NO_POOL:
        pixel = ravel(sample, row, column, size)
    else:
        EXTRA: tl.constexpr = 1 if POOL == MAX_POOL_CEIL else 0
        height, width = (size[0] + EXTRA) // 2, (size[1] + EXTRA) // 2
        pixel = ravel(sample, row // 2, column // 2, (height, width))
        exists = exists & (row // 2 < height) & (column // 2 < width)
    return pixel, exists


@triton.jit
def first_slots(block, BLOCK: tl.constexpr, POOL: tl.constexpr):
    """The first slot of each cell in a block of slots, as a column."""
    CELL: tl.constexpr = 1 if POOL == NO_POOL else 4
    return CELL * span(block, BLOCK // CELL)[:, None]


@triton.jit
def _by_cell(values):
    return tl.reshape(values, (values.shape[0] // 4, 4, values.shape[1]))


@triton.jit
def weigh(values, y, exists, POOL: tl.constexpr):
    """`values` times the derivative of the pool of `y`. As in torch, NaN wins, or else the first maximum."""
    if POOL == MEAN_POOL:
        values *= 0.25
    elif POOL != NO_POOL:
        rank = _by_cell(tl.where(exists, tl.where(y == y, y, float("inf")), float("-inf")))
        wins = tl.arange(0, 4)[None, :, None] == tl.argmax(rank, 1, tie_break_left=True)[:, None, :]
        values = tl.reshape(tl.where(wins, _by_cell(values), 0.0), y.shape)
    return values


@triton.jit
def pool(values, y, exists, POOL: tl.constexpr):
    """The pool of `y` if `values` is `y`, and its tangent if `values` is the tangent of `y`: one row for each cell."""
    if POOL != NO_POOL:
        values = tl.sum(_by_cell(weigh(values, y, exists, POOL)), 1)
    return values
