# mypy: allow-untyped-defs, allow-incomplete-defs
"""Each task's convolution as an implicit matrix product. It is bilinear, so three contractions give every order."""

from collections.abc import Iterator
from typing import Any

import triton
import triton.language as tl

from dcn_kernels.backends.call import FORWARD, NO_POOL, Call
from dcn_kernels.backends.triton import pooling
from dcn_kernels.backends.triton.blocks import dot, fetch, load, peel, span, store, wide
from dcn_kernels.backends.triton.grids import blocks, count_splits, precision
from dcn_kernels.backends.triton.parts import Parts
from dcn_kernels.backends.triton.passes import Pass, kernel
from dcn_kernels.backends.triton.pooling import (
    activate,
    count_slots,
    first_slots,
    pool,
    pooled_pixel,
    slot_place,
    weigh,
)
from dcn_kernels.backends.triton.tiles import fit
from dcn_kernels.backends.triton.windows import Geometry, patches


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


@kernel(writes=["result"], varying=["steps", "samples"])
def _convolve(
    program, x, weight, bias, t_x, t_weight, t_bias, result, steps, samples, source_size, target_size,
    SOURCES: tl.constexpr, TARGETS: tl.constexpr, WINDOW: tl.constexpr, RELU: tl.constexpr, POOL: tl.constexpr,
    PRECISION: tl.constexpr, DUAL: tl.constexpr, TRANSPOSED: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_O: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A block of the convolution, of its tangent or of its transpose. Only a ReLU can have a pool after it."""
    rest, out_block = peel(program, tl.cdiv(TARGETS, BLOCK_O))
    task, block = peel(rest, steps)
    place = slot_place(span(block, BLOCK_PIXELS)[:, None], samples, target_size, POOL)
    out = span(out_block, BLOCK_O)[None, :]
    zero = tl.zeros((BLOCK_PIXELS, BLOCK_O), tl.float32)
    if not DUAL or RELU:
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
    if RELU:
        y, slope, _ = activate(z, pooling.RELU)
        values = pool(slope * values if DUAL else y, y, place[3], POOL)
    pixel, exists = pooled_pixel(first_slots(block, BLOCK_PIXELS, POOL), samples, target_size, POOL)
    store(result, task, pixel * TARGETS + out, exists & (out < TARGETS), values)


@kernel(writes=["d_weight", "d_bias"], varying=["splits", "steps", "samples"])
def _filter_grads(
    program, x, weight, bias, grad, d_weight, d_bias, splits, steps, samples, source_size, target_size,
    SOURCES: tl.constexpr, TARGETS: tl.constexpr, WINDOW: tl.constexpr, RELU: tl.constexpr, POOL: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_O: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A block of the gradients of weight and bias, over a share of a task's pixels. A ReLU's input is made again."""
    ENTRIES: tl.constexpr = 1 if d_weight is None else WINDOW.kernel_h * WINDOW.kernel_w * SOURCES
    rest, entry_block = peel(program, tl.cdiv(ENTRIES, BLOCK_K))
    part, out_block = peel(rest, tl.cdiv(TARGETS, BLOCK_O))
    task, split = peel(part, splits)
    out, entry = span(out_block, BLOCK_O), span(entry_block, BLOCK_K)
    pulled, summed = tl.zeros((BLOCK_K, BLOCK_O), tl.float32), tl.zeros((BLOCK_O,), tl.float32)
    for block in range(split, steps, splits):
        slot = span(block, BLOCK_PIXELS)[:, None]
        place = slot_place(slot, samples, target_size, POOL)
        pixel, exists = pooled_pixel(slot, samples, target_size, POOL)
        incoming = fetch(grad, task, pixel * TARGETS + out[None, :], exists & (out < TARGETS)[None, :])
        if RELU:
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
            pulled = dot(tl.trans(seen), incoming, pulled, PRECISION)
    store(d_weight, part, *_in_weight(entry[:, None], out[None, :], SOURCES, TARGETS, WINDOW, False), pulled)
    store(d_bias, part, out, (out < TARGETS) & (entry_block == 0), summed)


def passes(call: Call, relu: bool = False, pool: int = NO_POOL) -> Iterator[Pass]:
    x, weight, bias = call.inputs
    assert x is not None
    assert weight is not None
    geometry = Geometry.of(x, call.options)
    multiply = precision(x, convolution=not geometry.pointwise)  # torch's setting for what the reference calls
    window, samples, before, after = geometry.flattened() if pool == NO_POOL else geometry
    tasks, outputs, channels = len(x), weight.shape[3], weight.shape[4]
    dx, d_weight, d_bias = call.input_grads or (None,) * 3
    t_x, t_weight, t_bias = call.tangents or (None,) * 3
    varied_x, varied_weight, _ = call.tangents or call.inputs

    def plan(sources: int, targets: int, source_size: Any, target_size: Any) -> tuple[int, dict[str, Any]]:
        """The number of blocks of target channels in all tasks, and the arguments that give the sizes."""
        slots = count_slots(samples, target_size, pool)
        tile = fit("task_conv2d", BLOCK_PIXELS=slots, BLOCK_O=targets, BLOCK_K=geometry.taps * sources)
        return tasks * blocks(targets, tile["BLOCK_O"]), dict(
            steps=blocks(slots, tile["BLOCK_PIXELS"]), samples=samples,
            source_size=source_size, target_size=target_size, SOURCES=sources, TARGETS=targets,
            WINDOW=window, RELU=relu, POOL=pool, PRECISION=multiply, **tile,
        )  # fmt: skip

    if dx is not None:
        programs, sizes = plan(outputs, channels, after, before)
        yield _convolve(
            programs * sizes["steps"], x=call.grad, weight=varied_weight, bias=None,
            t_x=None, t_weight=None, t_bias=None, result=dx, DUAL=False, TRANSPOSED=True, **sizes,
        )  # fmt: skip
    programs, sizes = plan(channels, outputs, before, after)
    if call.output is not None:
        yield _convolve(
            programs * sizes["steps"], x=x, weight=weight, bias=bias, t_x=t_x, t_weight=t_weight, t_bias=t_bias,
            result=call.output, DUAL=call.order != FORWARD, TRANSPOSED=False, **sizes,
        )  # fmt: skip
    if d_weight is not None or d_bias is not None:
        programs *= 1 if d_weight is None else blocks(geometry.taps * channels, sizes["BLOCK_K"])
        splits = count_splits(x.device, programs, sizes["steps"])
        of_weight, of_bias = Parts(d_weight, splits), Parts(d_bias, splits)
        yield _filter_grads(
            programs * splits, x=varied_x, weight=weight, bias=bias, grad=call.grad,
            d_weight=of_weight.rows, d_bias=of_bias.rows, splits=splits, **sizes,
        )  # fmt: skip
        yield from (*of_weight.add(), *of_bias.add())
