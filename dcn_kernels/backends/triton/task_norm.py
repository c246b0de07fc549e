# mypy: allow-untyped-defs, allow-incomplete-defs
"""Standardise, scale, shift, activate and pool, in up to four passes over x.

With `u = (x - mean) * r` and `z = u * weight + bias`, the first three passes each reduce to a few values a channel:

    spread   a guess at the mean, and the means of the differences from it and of their squares
    drift    the means of the tangent of x, and of its product with u
    sums     the sums of the gradient of z and of its product with u; then their tangents

The last writes the results. When the tasks and channels fill the GPU, one launch makes all the passes. Otherwise
programs share each task's pixels, and each pass is a launch whose parts are added before the next.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from dcn_kernels.backends.call import DOUBLE_BACKWARD, FORWARD, NO_POOL, Call
from dcn_kernels.backends.triton.blocks import load, peel, span, store, wide
from dcn_kernels.backends.triton.launching import blocks, count_splits, fit, in_parts, start, workspace
from dcn_kernels.backends.triton.pooling import (
    activate,
    count_slots,
    first_slots,
    pool,
    pooled_pixel,
    slot_place,
    weigh,
)
from dcn_kernels.backends.triton.windows import ravel

TILES = ({"BLOCK_PIXELS": 1024, "BLOCK_C": 1, "num_warps": 4}, {"BLOCK_PIXELS": 128, "BLOCK_C": 16, "num_warps": 8})


@triton.jit
def _down(values):
    return tl.sum(values, 0, keep_dims=True)


@triton.jit
def _spread(x, task, origin, real, support, split, splits, CHANNELS: tl.constexpr, BLOCK: tl.constexpr):
    """Differences are taken from the mean of pixels scattered by the golden ratio, so that nothing large cancels."""
    scattered = wide(tl.arange(0, BLOCK)[:, None] * 40503 % 65536) * support // 65536
    guess = _down(load(x, task, origin + scattered * CHANNELS, real & (scattered < support))) / BLOCK
    first = tl.zeros((BLOCK, real.shape[1]), tl.float32)
    second = first
    for block in range(split, tl.cdiv(support, BLOCK), splits):
        pixel = span(block, BLOCK)[:, None]
        mask = real & (pixel < support)
        difference = tl.where(mask, load(x, task, origin + wide(pixel) * CHANNELS, mask) - guess, 0.0)
        first, second = first + difference, second + difference * difference
    return tl.where(split == 0, guess, 0.0), _down(first), _down(second)


@triton.jit
def _drift(x, t_x, mean, r, task, origin, real, support, split, splits, CHANNELS: tl.constexpr, BLOCK: tl.constexpr):
    first = tl.zeros((BLOCK, real.shape[1]), tl.float32)
    second = first
    for block in range(split, tl.cdiv(support, BLOCK), splits):
        pixel = span(block, BLOCK)[:, None]
        offset, mask = origin + wide(pixel) * CHANNELS, real & (pixel < support)
        tangent = load(t_x, task, offset, mask)
        first, second = first + tangent, second + tangent * ((load(x, task, offset, mask) - mean) * r)
    return _down(first), _down(second)


@triton.jit(do_not_specialize=["splits", "steps", "groups", "samples", "support"])
def _normalise(
    x, weight, bias, t_x, t_weight, t_bias, grad, moments, spread, drift, sums, new_spread, new_drift, new_sums,
    output, dx, d_weight, d_bias, splits, steps, groups, samples, support, size, eps,
    CHANNELS: tl.constexpr, ACTIVATION: tl.constexpr, POOL: tl.constexpr, DUAL: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Make each pass whose results have somewhere to go. A task may hold several groups that are normalised apart."""
    part, channel_block = peel(tl.program_id(0), tl.cdiv(CHANNELS, BLOCK_C))
    unit, split = peel(part, splits)
    task, group = peel(unit, groups)
    channel = span(channel_block, BLOCK_C)[None, :]
    real = channel < CHANNELS
    origin = wide(group) * samples * size[0] * size[1] * CHANNELS + channel
    share = 1.0 / tl.maximum(support, 1)

    if new_spread is not None:
        guess, first, second = _spread(x, task, origin, real, support, split, splits, CHANNELS, BLOCK_PIXELS)
        store(new_spread, part, channel, real, guess)
        store(new_spread, part, CHANNELS + channel, real, first * share)
        store(new_spread, part, 2 * CHANNELS + channel, real, second * share)
        tl.debug_barrier()
    if spread is None:
        mean, variance = load(moments, unit, channel, real), load(moments, unit, CHANNELS + channel, real)
    else:
        error = load(spread, unit, CHANNELS + channel, real)
        mean = load(spread, unit, channel, real) + error
        variance = load(spread, unit, 2 * CHANNELS + channel, real) - error * error
        variance = tl.where(variance < 0, 0.0, variance)
        store(moments, unit, channel, real & (split == 0), mean)
        store(moments, unit, CHANNELS + channel, real & (split == 0), variance)
    r = tl.where(support > 0, 1 / tl.sqrt(variance + eps), 1.0)

    if new_drift is not None:
        first, second = _drift(x, t_x, mean, r, task, origin, real, support, split, splits, CHANNELS, BLOCK_PIXELS)
        store(new_drift, part, channel, real, first * share)
        store(new_drift, part, CHANNELS + channel, real, second * share)
        tl.debug_barrier()
    t_mean, stretch = load(drift, unit, channel, real), load(drift, unit, CHANNELS + channel, real)
    own = wide(group) * CHANNELS + channel
    gain, t_gain = load(weight, task, own, real), load(t_weight, task, own, real)
    shift, t_shift = load(bias, task, own, real), load(t_bias, task, own, real)

    for last in tl.static_range(2):
        if (output is not None or dx is not None) if last else new_sums is not None:
            if last:
                plain, aligned = load(sums, unit, channel, real), load(sums, unit, CHANNELS + channel, real)
                if DUAL:
                    t_plain = load(sums, unit, 2 * CHANNELS + channel, real)
                    t_aligned = load(sums, unit, 3 * CHANNELS + channel, real)
            else:
                zero = tl.zeros((BLOCK_PIXELS, BLOCK_C), tl.float32)
                total, product, t_total, t_product = zero, zero, zero, zero
            for block in range(split, steps, splits):
                slot = span(block, BLOCK_PIXELS)[:, None]
                sample, row, column, exists = slot_place(slot, samples, size, POOL)
                pixel = ravel(sample, row, column, size)
                offset, mask = origin + pixel * CHANNELS, exists & real
                u = (load(x, task, offset, mask) - mean) * r
                t_u = (load(t_x, task, offset, mask) - t_mean - u * stretch) * r
                y, slope, curvature = activate(u * gain + shift, ACTIVATION)
                t_z = t_u * gain + u * t_gain + t_shift
                if last and output is not None:
                    cell, kept = pooled_pixel(first_slots(block, BLOCK_PIXELS, POOL), samples, size, POOL)
                    pooled = pool(slope * t_z if DUAL else y, y, exists, POOL)
                    store(output, task, origin + cell * CHANNELS, kept & real, pooled)
                if not last or dx is not None:
                    target, counts = pooled_pixel(slot, samples, size, POOL)
                    incoming = weigh(load(grad, task, origin + target * CHANNELS, counts & real), y, exists, POOL)
                    dz, t_dz = incoming * slope, incoming * curvature * t_z
                    if last:
                        coupled = tl.where(pixel < support, share, 0.0)
                        du = dz - coupled * (plain + u * aligned)
                        if DUAL:
                            t_du = t_dz - coupled * (t_plain + t_u * aligned + u * t_aligned)
                            store(dx, task, offset, mask, r * ((t_gain - gain * r * stretch) * du + gain * t_du))
                        else:
                            store(dx, task, offset, mask, r * gain * du)
                    else:
                        total, product = total + dz, product + dz * u
                        if DUAL:
                            t_total, t_product = t_total + t_dz, t_product + t_dz * u + dz * t_u
            if not last:
                store(new_sums, part, channel, real, _down(total))
                store(new_sums, part, CHANNELS + channel, real, _down(product))
                if DUAL:
                    store(new_sums, part, 2 * CHANNELS + channel, real, _down(t_total))
                    store(new_sums, part, 3 * CHANNELS + channel, real, _down(t_product))
                tl.debug_barrier()

    wanted = (2 * CHANNELS if DUAL else 0) + channel
    store(d_bias, task, own, real & (split == 0), load(sums, unit, wanted, real))
    store(d_weight, task, own, real & (split == 0), load(sums, unit, CHANNELS + wanted, real))


def launch(call: Call, groups: int = 1) -> None:
    """Run `call`, whose x may have its samples in `groups`. With no saved moments, every order finds them again."""
    x, (supporting, eps, activation, pooling) = call.inputs[0], call.options
    assert x is not None
    tasks, samples, height, width, channels = x.shape
    samples, support, size = samples // groups, int(supporting) * height * width, (height, width)
    if pooling == NO_POOL:
        samples, size = samples * height * width, (1, 1)
    dual, tile = call.order == DOUBLE_BACKWARD, fit(TILES, BLOCK_C=channels)
    steps = blocks(count_slots(samples, size, int(pooling)), tile["BLOCK_PIXELS"])
    programs = tasks * groups * blocks(channels, tile["BLOCK_C"])
    splits = count_splits(programs, steps)
    tangents, results = call.tangents or (None,) * 3, (call.output, *(call.input_grads or (None,) * 3))
    passes = (
        (3, call.order == FORWARD or call.saved is None),
        (2, tangents[0] is not None and support > 0),
        (4 if dual else 2, any(each is not None for each in results[1:])),
    )
    found = [workspace(x, tasks * groups, rows, channels) if needed else None for rows, needed in passes]

    def run(known: list[Tensor | None], new: list[Tensor | None], results: Any) -> None:
        tensors = *call.inputs, *tangents, call.grad, call.saved, *known, *new, *results
        numbers = splits, steps, groups, samples, support, size, float(eps), channels, activation, pooling, dual
        start(_normalise, programs * splits, *tensors, *numbers, **tile)

    if splits == 1:
        run(found, found, results)
        return
    nothing: list[Tensor | None] = [None] * 3
    for index, result in enumerate(found):
        if result is not None:
            with in_parts(result, splits) as parts:
                run(found[:index] + nothing[index:], [*nothing[:index], parts, *nothing[index + 1 :]], (None,) * 4)
    run(found, nothing, results)
