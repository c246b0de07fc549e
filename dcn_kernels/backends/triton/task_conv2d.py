# mypy: allow-untyped-defs, allow-incomplete-defs
"""Each task's convolution as an implicit matrix product. It is bilinear, so three contractions give every order."""

from typing import Any

import triton
import triton.language as tl

from dcn_kernels.backends.call import FORWARD, NO_POOL, Call
from dcn_kernels.backends.triton import pooling
from dcn_kernels.backends.triton.blocks import dot, fetch, load, peel, span, store, wide
from dcn_kernels.backends.triton.launching import blocks, count_splits, fit, in_parts, precision, start
from dcn_kernels.backends.triton.pooling import (
    activate,
    count_slots,
    first_slots,
    pool,
    pooled_pixel,
    slot_place,
    weigh,
)
from dcn_kernels.backends.triton.windows import Geometry, patches

TILES = (
    {"BLOCK_PIXELS": 64, "BLOCK_O": 16, "BLOCK_K": 32},
    {"BLOCK_PIXELS": 64, "BLOCK_O": 64, "BLOCK_K": 16},
    {"BLOCK_PIXELS": 64, "BLOCK_O": 64, "BLOCK_K": 32},
)


@triton.jit
def _in_weight(
    entry, out, SOURCES: tl.constexpr, TARGETS: tl.constexpr, WINDOW: tl.constexpr, TRANSPOSED: tl.constexpr
):
    """The filters as a matrix from a patch's entries to the target channels."""
    if TRANSPOSED:
        offset = wide(entry) * TARGETS + out
    else:
        tap, channel = peel(entry, SOURCES)
        offset = (wide(tap) * TARGETS + out) * SOURCES + channel
    return offset, (entry < WINDOW.kernel_h * WINDOW.kernel_w * SOURCES) & (out < TARGETS)


@triton.jit
def _add_convolution(
    total, x, weight, task, place, out, size,
    SOURCES: tl.constexpr, TARGETS: tl.constexpr, WINDOW: tl.constexpr, TRANSPOSED: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    if x is not None and weight is not None:
        for step in range(tl.cdiv(WINDOW.kernel_h * WINDOW.kernel_w * SOURCES, BLOCK_K)):
            entry = span(step, BLOCK_K)
            filters = fetch(weight, task, *_in_weight(entry[:, None], out, SOURCES, TARGETS, WINDOW, TRANSPOSED))
            total = dot(patches(x, task, place, entry, size, SOURCES, WINDOW, TRANSPOSED), filters, total, PRECISION)
    return total


@triton.jit(do_not_specialize=["steps", "samples"])
def _convolve(
    x, weight, bias, t_x, t_weight, t_bias, result, steps, samples, source_size, target_size,
    SOURCES: tl.constexpr, TARGETS: tl.constexpr, WINDOW: tl.constexpr, POOL: tl.constexpr, PRECISION: tl.constexpr,
    DUAL: tl.constexpr, TRANSPOSED: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_O: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A block of the convolution, of its tangent or of its transpose. A pool comes with a ReLU before it."""
    program, out_block = peel(tl.program_id(0), tl.cdiv(TARGETS, BLOCK_O))
    task, block = peel(program, steps)
    place = slot_place(span(block, BLOCK_PIXELS)[:, None], samples, target_size, POOL)
    out = span(out_block, BLOCK_O)[None, :]
    zero = tl.zeros((BLOCK_PIXELS, BLOCK_O), tl.float32)
    if not DUAL or POOL != pooling.NO_POOL:
        z = _add_convolution(
            zero, x, weight, task, place, out, source_size, SOURCES, TARGETS, WINDOW, TRANSPOSED, PRECISION, BLOCK_K
        )
        z += load(bias, task, out, out < TARGETS)
        values = z
    if DUAL:
        values = _add_convolution(
            zero, t_x, weight, task, place, out, source_size, SOURCES, TARGETS, WINDOW, False, PRECISION, BLOCK_K
        )
        values = _add_convolution(
            values, x, t_weight, task, place, out, source_size, SOURCES, TARGETS, WINDOW, False, PRECISION, BLOCK_K
        )
        values += load(t_bias, task, out, out < TARGETS)
    if POOL != pooling.NO_POOL:
        y, slope, _ = activate(z, pooling.RELU)
        values = pool(slope * values if DUAL else y, y, place[3], POOL)
    pixel, exists = pooled_pixel(first_slots(block, BLOCK_PIXELS, POOL), samples, target_size, POOL)
    store(result, task, pixel * TARGETS + out, exists & (out < TARGETS), values)


@triton.jit(do_not_specialize=["splits", "steps", "samples"])
def _filter_grads(
    x, weight, bias, grad, d_weight, d_bias, splits, steps, samples, source_size, target_size,
    SOURCES: tl.constexpr, TARGETS: tl.constexpr, WINDOW: tl.constexpr, POOL: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_O: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A block of the gradients of weight and bias, over a share of a task's pixels. A pool's input is made again."""
    ENTRIES: tl.constexpr = 1 if d_weight is None else WINDOW.kernel_h * WINDOW.kernel_w * SOURCES
    program, entry_block = peel(tl.program_id(0), tl.cdiv(ENTRIES, BLOCK_K))
    part, out_block = peel(program, tl.cdiv(TARGETS, BLOCK_O))
    task, split = peel(part, splits)
    out, entry = span(out_block, BLOCK_O), span(entry_block, BLOCK_K)
    pulled, summed = tl.zeros((BLOCK_O, BLOCK_K), tl.float32), tl.zeros((BLOCK_O,), tl.float32)
    for block in range(split, steps, splits):
        slot = span(block, BLOCK_PIXELS)[:, None]
        place = slot_place(slot, samples, target_size, POOL)
        pixel, exists = pooled_pixel(slot, samples, target_size, POOL)
        incoming = fetch(grad, task, pixel * TARGETS + out[None, :], exists & (out < TARGETS)[None, :])
        if POOL != pooling.NO_POOL:
            z = _add_convolution(
                tl.zeros((BLOCK_PIXELS, BLOCK_O), tl.float32), x, weight, task, place, out[None, :], source_size,
                SOURCES, TARGETS, WINDOW, False, PRECISION, BLOCK_K,
            )  # fmt: skip
            y, slope, _ = activate(z + load(bias, task, out[None, :], (out < TARGETS)[None, :]), pooling.RELU)
            incoming = weigh(slope * incoming.to(tl.float32), y, place[3], POOL).to(incoming.dtype)
        if d_bias is not None:
            summed += tl.sum(incoming.to(tl.float32), 0)
        if d_weight is not None:
            seen = patches(x, task, place, entry, source_size, SOURCES, WINDOW, False)
            pulled = dot(tl.trans(incoming), seen, pulled, PRECISION)
    store(d_weight, part, *_in_weight(entry[None, :], out[:, None], SOURCES, TARGETS, WINDOW, False), pulled)
    store(d_bias, part, out, (out < TARGETS) & (entry_block == 0), summed)


def launch(call: Call, pool: int = NO_POOL) -> None:
    x, weight, bias = call.inputs
    assert x is not None
    assert weight is not None
    geometry = Geometry.of(x, call.options)
    multiply = precision(x, convolution=not geometry.pointwise)  # torch's setting for what the reference calls
    window, samples, before, after = geometry.flattened() if pool == NO_POOL else geometry
    tasks, outputs, channels = len(x), weight.shape[3], weight.shape[4]
    dx, d_weight, d_bias = call.input_grads or (None,) * 3
    varied_x, varied_weight, _ = call.tangents or call.inputs

    def plan(sources: int, targets: int, source_size: Any, target_size: Any) -> tuple[Any, ...]:
        tile = fit(TILES, BLOCK_O=targets, BLOCK_K=geometry.taps * sources)
        steps = blocks(count_slots(samples, target_size, pool), tile["BLOCK_PIXELS"])
        common = steps, samples, source_size, target_size, sources, targets, window, pool, multiply
        entry_blocks = blocks(geometry.taps * sources, tile["BLOCK_K"])
        return tile, steps, tasks * blocks(targets, tile["BLOCK_O"]), entry_blocks, common

    if dx is not None:
        tile, steps, programs, _, common = plan(outputs, channels, after, before)
        start(_convolve, programs * steps, call.grad, varied_weight, *(None,) * 4, dx, *common, False, True, **tile)
    tile, steps, programs, entry_blocks, common = plan(channels, outputs, before, after)
    if call.output is not None:
        tensors = x, weight, bias, *(call.tangents or (None,) * 3), call.output
        start(_convolve, programs * steps, *tensors, *common, call.order != FORWARD, False, **tile)
    if d_weight is not None or d_bias is not None:
        programs *= 1 if d_weight is None else entry_blocks
        splits = count_splits(programs, steps)
        with in_parts(d_weight, splits) as d_weight, in_parts(d_bias, splits) as d_bias:
            tensors = varied_x, weight, bias, call.grad, d_weight, d_bias
            start(_filter_grads, programs * splits, *tensors, splits, *common, **tile)
