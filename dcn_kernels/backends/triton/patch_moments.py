# mypy: allow-untyped-defs, allow-incomplete-defs
"""The patches' mean, and then their covariance about it. TF32 is never used: a norm divides by the result."""

import triton
import triton.language as tl

from dcn_kernels.backends.call import Call
from dcn_kernels.backends.triton.blocks import dot, load, peel, rectangle, span, store
from dcn_kernels.backends.triton.launching import blocks, count_splits, fit, in_parts, start, workspace
from dcn_kernels.backends.triton.windows import Geometry, patches, unravel

TILES = ({"BLOCK_PIXELS": 64, "BLOCK_K": 16}, {"BLOCK_PIXELS": 32, "BLOCK_K": 32})


@triton.jit
def _differences(x, task, place, entry, size, CHANNELS: tl.constexpr, WINDOW: tl.constexpr):
    """The first tap of each patch, and the other taps less the first."""
    first = patches(x, task, place, entry % CHANNELS, size, CHANNELS, WINDOW, False).to(tl.float32)
    values = patches(x, task, place, entry, size, CHANNELS, WINDOW, False).to(tl.float32)
    return values - tl.where(entry[None, :] >= CHANNELS, first, 0.0)


@triton.jit(do_not_specialize=["splits", "steps", "samples"])
def _mean(
    x, parts, splits, steps, samples, before, after,
    CHANNELS: tl.constexpr, WINDOW: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    ENTRIES: tl.constexpr = WINDOW.kernel_h * WINDOW.kernel_w * CHANNELS
    part, entry_block = peel(tl.program_id(0), tl.cdiv(ENTRIES, BLOCK_K))
    task, split = peel(part, splits)
    entry = span(entry_block, BLOCK_K)
    total = tl.zeros((BLOCK_PIXELS, BLOCK_K), tl.float32)
    for block in range(split, steps, splits):
        place = unravel(span(block, BLOCK_PIXELS)[:, None], samples, after)
        total += _differences(x, task, place, entry, before, CHANNELS, WINDOW)
    store(parts, part, entry, entry < ENTRIES, tl.sum(total, 0) / (samples * after[0] * after[1]))


@triton.jit
def _centred(x, mean, task, place, entry, size, CHANNELS: tl.constexpr, WINDOW: tl.constexpr):
    centre = load(mean, task, entry, entry < WINDOW.kernel_h * WINDOW.kernel_w * CHANNELS)
    values = _differences(x, task, place, entry, size, CHANNELS, WINDOW)
    return tl.where(place[3], values - centre[None, :], 0.0)


@triton.jit(do_not_specialize=["splits", "steps", "samples"])
def _covariance(
    x, mean, parts, splits, steps, samples, before, after,
    CHANNELS: tl.constexpr, WINDOW: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    ENTRIES: tl.constexpr = WINDOW.kernel_h * WINDOW.kernel_w * CHANNELS
    program, column_block = peel(tl.program_id(0), tl.cdiv(ENTRIES, BLOCK_K))
    part, row_block = peel(program, tl.cdiv(ENTRIES, BLOCK_K))
    task, split = peel(part, splits)
    row, column = span(row_block, BLOCK_K), span(column_block, BLOCK_K)
    total = tl.zeros((BLOCK_K, BLOCK_K), tl.float32)
    for block in range(split, steps, splits):
        place = unravel(span(block, BLOCK_PIXELS)[:, None], samples, after)
        left = _centred(x, mean, task, place, row, before, CHANNELS, WINDOW)
        total = dot(tl.trans(left), _centred(x, mean, task, place, column, before, CHANNELS, WINDOW), total, "ieee")
    store(parts, part, *rectangle(row + 1, ENTRIES + 1, column, ENTRIES), total / (samples * after[0] * after[1]))
    once = load(mean, task, column, (column < ENTRIES) & (split == 0))
    store(parts, part, column, (column < ENTRIES) & (row_block == 0), once)


def launch(call: Call) -> None:
    (x,) = call.inputs
    assert x is not None
    window, samples, before, after = geometry = Geometry.of(x, call.options).flattened()
    tasks, channels = len(x), x.shape[4]
    tile = fit(TILES, BLOCK_K=geometry.taps * channels)
    entry_blocks = blocks(geometry.taps * channels, tile["BLOCK_K"])
    steps = blocks(geometry.pixels(after), tile["BLOCK_PIXELS"])
    common, mean = (steps, samples, before, after, channels, window), workspace(x, tasks, geometry.taps * channels)
    for kernel, tensors, result, programs in (
        (_mean, (x,), mean, tasks * entry_blocks),
        (_covariance, (x, mean), call.output, tasks * entry_blocks**2),
    ):
        splits = count_splits(programs, steps)
        with in_parts(result, splits) as parts:
            start(kernel, programs * splits, *tensors, parts, splits, *common, **tile)
