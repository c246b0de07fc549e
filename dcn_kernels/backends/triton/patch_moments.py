# mypy: allow-untyped-defs, allow-incomplete-defs
"""The patches' mean, and then their covariance about it. TF32 is never used: a norm divides by the result."""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl

from dcn_kernels.backends.call import Call
from dcn_kernels.backends.triton.blocks import dot, peel, rectangle, span, store
from dcn_kernels.backends.triton.grids import blocks, count_splits, workspace
from dcn_kernels.backends.triton.parts import Parts, sum_of_parts
from dcn_kernels.backends.triton.passes import Pass, kernel
from dcn_kernels.backends.triton.tiles import fit
from dcn_kernels.backends.triton.windows import Geometry, patches, unravel


@triton.jit
def _differences(x, task, place, entry, size, CHANNELS: tl.constexpr, WINDOW: tl.constexpr):
    """The first tap of each patch, and the other taps less the first."""
    first = patches(x, task, place, entry % CHANNELS, size, CHANNELS, WINDOW, False).to(tl.float32)
    values = patches(x, task, place, entry, size, CHANNELS, WINDOW, False).to(tl.float32)
    return values - tl.where(entry[None, :] >= CHANNELS, first, 0.0)


@kernel(writes=["means"], varying=["splits", "steps", "samples"])
def _mean(
    program, x, means, splits, steps, samples, before, after,
    CHANNELS: tl.constexpr, WINDOW: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    ENTRIES: tl.constexpr = WINDOW.kernel_h * WINDOW.kernel_w * CHANNELS
    part, entry_block = peel(program, tl.cdiv(ENTRIES, BLOCK_K))
    task, split = peel(part, splits)
    entry = span(entry_block, BLOCK_K)
    total = tl.zeros((BLOCK_PIXELS, BLOCK_K), tl.float32)
    for block in range(split, steps, splits):
        place = unravel(span(block, BLOCK_PIXELS)[:, None], samples, after)
        total += _differences(x, task, place, entry, before, CHANNELS, WINDOW)
    store(means, part, entry, entry < ENTRIES, tl.sum(total, 0) / (samples * after[0] * after[1]))


@triton.jit
def _centred(x, mean, task, place, entry, size, CHANNELS: tl.constexpr, WINDOW: tl.constexpr):
    return tl.where(place[3], _differences(x, task, place, entry, size, CHANNELS, WINDOW) - mean, 0.0)


@kernel(writes=["parts"], varying=["splits", "steps", "samples"])
def _covariance(
    program, x, means, parts, splits, steps, samples, before, after,
    CHANNELS: tl.constexpr, WINDOW: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    ENTRIES: tl.constexpr = WINDOW.kernel_h * WINDOW.kernel_w * CHANNELS
    rest, column_block = peel(program, tl.cdiv(ENTRIES, BLOCK_K))
    part, row_block = peel(rest, tl.cdiv(ENTRIES, BLOCK_K))
    task, split = peel(part, splits)
    row, column = span(row_block, BLOCK_K), span(column_block, BLOCK_K)
    real = column[None, :] < ENTRIES
    row_mean = sum_of_parts(means, task * splits, splits, ENTRIES, row[None, :], row[None, :] < ENTRIES, BLOCK_PIXELS)
    column_mean = sum_of_parts(means, task * splits, splits, ENTRIES, column[None, :], real, BLOCK_PIXELS)
    total = tl.zeros((BLOCK_K, BLOCK_K), tl.float32)
    for block in range(split, steps, splits):
        place = unravel(span(block, BLOCK_PIXELS)[:, None], samples, after)
        left = _centred(x, row_mean, task, place, row, before, CHANNELS, WINDOW)
        right = _centred(x, column_mean, task, place, column, before, CHANNELS, WINDOW)
        total = dot(tl.trans(left), right, total, "ieee")
    store(parts, part, *rectangle(row + 1, ENTRIES + 1, column, ENTRIES), total / (samples * after[0] * after[1]))
    store(parts, part, column[None, :], real & (row_block == 0), tl.where(split == 0, column_mean, 0.0))


def passes(call: Call) -> Iterator[Pass]:
    (x,) = call.inputs
    assert x is not None
    window, samples, before, after = geometry = Geometry.of(x, call.options).flattened()
    tasks, channels = len(x), x.shape[4]
    tile = fit("patch_moments", BLOCK_K=geometry.taps * channels)
    entry_blocks = blocks(geometry.taps * channels, tile["BLOCK_K"])
    steps = blocks(geometry.pixels(after), tile["BLOCK_PIXELS"])
    splits = count_splits(x.device, tasks * entry_blocks**2, steps)
    common = dict[str, Any](
        x=x, means=workspace(x, tasks * splits, geometry.taps * channels), splits=splits, steps=steps,
        samples=samples, before=before, after=after, CHANNELS=channels, WINDOW=window, **tile,
    )  # fmt: skip
    moments = Parts(call.output, splits)
    yield _mean(tasks * splits * entry_blocks, **common)
    yield _covariance(tasks * splits * entry_blocks**2, parts=moments.rows, **common)
    yield from moments.add()
