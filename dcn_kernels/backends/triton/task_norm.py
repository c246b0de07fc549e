# mypy: allow-untyped-defs, allow-incomplete-defs
"""Standardise, scale, shift, activate and pool, in up to four passes over x.

With `u = (x - mean) * r` and `z = u * weight + bias`, the first three passes each reduce to a few values a channel:

    spread   a guess at the mean, and the means of the differences from it and of their squares
    drift    the means of the tangent of x, and of its product with u
    sums     the sums of the gradient of z and of its product with u; then their tangents

The last writes the results. A unit is a task, or one of several groups of its samples that are normalised apart. If the
units and channels do not fill the GPU, `splits` programs share a unit's pixels. Each leaves its part of those values,
and each program of a later pass adds the parts up.

Each run of channels that shares its moments lies within one block.
"""

from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import triton
import triton.language as tl

from dcn_kernels.backends.call import DOUBLE_BACKWARD, FORWARD, NO_POOL, Call
from dcn_kernels.backends.triton.blocks import load, peel, span, store, wide
from dcn_kernels.backends.triton.grids import blocks, count_splits, workspace
from dcn_kernels.backends.triton.parts import sum_of_parts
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
from dcn_kernels.backends.triton.tiles import NORM_CHANNELS, fit
from dcn_kernels.backends.triton.windows import ravel

_COUNTS = ["splits", "groups", "samples", "support"]


class Norm(NamedTuple):
    channels: int
    run: int
    activation: int
    negative_slope: float
    pool: int
    dual: bool
    is_split: bool


@triton.jit
def _down(values):
    return tl.sum(values, 0, keep_dims=True)


@triton.jit
def _in_runs(values, NORM: tl.constexpr):
    """The mean of a row of values over each run of channels."""
    if NORM.run > 1:
        run = tl.arange(0, values.shape[1]) // NORM.run
        values = tl.sum(tl.where(run[:, None] == run[None, :], values, 0.0), 1)[None, :] / NORM.run
    return values


@triton.jit
def _locate(program, splits, groups, samples, size, NORM: tl.constexpr, BLOCK_C: tl.constexpr):
    """A program's task, group and split; its channels and which exist; and their offsets in its unit's first pixel."""
    rest, split = peel(program, splits)
    USED: tl.constexpr = BLOCK_C // NORM.run * NORM.run
    unit, channel_block = peel(rest, tl.cdiv(NORM.channels, USED))
    task, group = peel(unit, groups)
    lane = tl.arange(0, BLOCK_C)[None, :]
    channel = channel_block * USED + lane
    origin = wide(group) * samples * size[0] * size[1] * NORM.channels + channel
    return task, group, split, channel, (channel < NORM.channels) & (lane < USED), origin


@triton.jit
def _leave(parts, program, ROW: tl.constexpr, values):
    """Writes one of the values that a pass reduces to. `parts` is `[programs, rows, BLOCK_C]`."""
    store(parts, program, tl.arange(0, values.shape[1])[None, :] + ROW * values.shape[1], True, values)


@triton.jit
def _found(parts, program, splits, ROW: tl.constexpr, NORM: tl.constexpr, BLOCK_C: tl.constexpr):
    """One of the values that an earlier pass reduced to. Zero if it was not made."""
    column = span(ROW, BLOCK_C)[None, :]
    if parts is not None and NORM.is_split:
        value = sum_of_parts(parts, program - program % splits, splits, parts[1], column, column >= 0, 32)
    else:
        value = load(parts, program, column, True)
    return value


@triton.jit
def _statistics(program, where, moments, spread, splits, support, eps, NORM: tl.constexpr, BLOCK_C: tl.constexpr):
    """The mean, the variance and r."""
    task, _, _, channel, real, _ = where
    if spread is None:
        mean, variance = load(moments, task, channel, real), load(moments, task, NORM.channels + channel, real)
    else:
        error = _found(spread, program, splits, 1, NORM, BLOCK_C)
        mean = _found(spread, program, splits, 0, NORM, BLOCK_C) + error
        variance = _found(spread, program, splits, 2, NORM, BLOCK_C) - error * error
        variance = tl.where(variance < 0, 0.0, variance)
    return mean, variance, tl.where(support > 0, 1 / tl.sqrt(variance + eps), 1.0)


@triton.jit
def _by_channel(program, where, affine, drift, splits, NORM: tl.constexpr, BLOCK_C: tl.constexpr):
    """The weight, the bias and their tangents; then the tangent of the mean, and the stretch of u."""
    task, group, _, channel, real, _ = where
    own = wide(group) * NORM.channels + channel
    gain, shift = load(affine[0], task, own, real), load(affine[1], task, own, real)
    t_gain, t_shift = load(affine[2], task, own, real), load(affine[3], task, own, real)
    t_mean, stretch = _found(drift, program, splits, 0, NORM, BLOCK_C), _found(drift, program, splits, 1, NORM, BLOCK_C)
    return gain, shift, t_gain, t_shift, t_mean, stretch


@triton.jit
def _activated(x, t_x, where, pixel, exists, mean, r, by_channel, NORM: tl.constexpr):
    """For some pixels: u and its tangent; the activation of z, its slope and its curvature; and the tangent of z."""
    task, _, _, _, real, origin = where
    gain, shift, t_gain, t_shift, t_mean, stretch = by_channel
    offset, mask = origin + pixel * NORM.channels, exists & real
    u = (load(x, task, offset, mask) - mean) * r
    y, slope, curvature = activate(u * gain + shift, NORM.activation, NORM.negative_slope)
    u = tl.where(tl.abs(u) == float("inf"), 0.0, u)  # with no statistics its factors below are zero, and would give NaN
    t_u = (load(t_x, task, offset, mask) - t_mean - u * stretch) * r
    return u, t_u, y, slope, curvature, t_u * gain + u * t_gain + t_shift


@triton.jit
def _incoming(grad, where, slot, samples, size, y, exists, NORM: tl.constexpr):
    """The gradient of the activation y, from that of its pool."""
    task, _, _, _, real, origin = where
    target, counts = pooled_pixel(slot, samples, size, NORM.pool)
    return weigh(load(grad, task, origin + target * NORM.channels, counts & real), y, exists, NORM.pool)


@kernel(writes=["spread"], varying=_COUNTS)
def _spread(
    program, x, spread, splits, groups, samples, support, size,
    NORM: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Differences are taken from the mean of pixels scattered by the golden ratio, so that nothing large cancels."""
    task, _, split, _, real, origin = _locate(program, splits, groups, samples, size, NORM, BLOCK_C)
    scattered = wide(tl.arange(0, BLOCK_PIXELS)[:, None] * 40503 % 65536) * support // 65536
    guess = _down(load(x, task, origin + scattered * NORM.channels, real & (scattered < support))) / BLOCK_PIXELS
    guess = _in_runs(guess, NORM)
    first = tl.zeros((BLOCK_PIXELS, BLOCK_C), tl.float32)
    second = first
    for block in range(split, tl.cdiv(support, BLOCK_PIXELS), splits):
        pixel = span(block, BLOCK_PIXELS)[:, None]
        mask = real & (pixel < support)
        difference = tl.where(mask, load(x, task, origin + wide(pixel) * NORM.channels, mask) - guess, 0.0)
        first, second = first + difference, second + difference * difference
    share = 1.0 / tl.maximum(support, 1)
    _leave(spread, program, 0, tl.where(split == 0, guess, 0.0))
    _leave(spread, program, 1, _in_runs(_down(first), NORM) * share)
    _leave(spread, program, 2, _in_runs(_down(second), NORM) * share)


@kernel(writes=["drift"], varying=_COUNTS)
def _drift(
    program, x, t_x, moments, spread, drift, splits, groups, samples, support, size, eps,
    NORM: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    where = _locate(program, splits, groups, samples, size, NORM, BLOCK_C)
    task, _, split, _, real, origin = where
    mean, _variance, r = _statistics(program, where, moments, spread, splits, support, eps, NORM, BLOCK_C)
    first = tl.zeros((BLOCK_PIXELS, BLOCK_C), tl.float32)
    second = first
    for block in range(split, tl.cdiv(support, BLOCK_PIXELS), splits):
        pixel = span(block, BLOCK_PIXELS)[:, None]
        offset, mask = origin + wide(pixel) * NORM.channels, real & (pixel < support)
        tangent = load(t_x, task, offset, mask)
        first, second = first + tangent, second + tangent * ((load(x, task, offset, mask) - mean) * r)
    _leave(drift, program, 0, _in_runs(_down(first), NORM) / support)
    _leave(drift, program, 1, _in_runs(_down(second), NORM) / support)


@kernel(writes=["sums"], varying=[*_COUNTS, "steps"])
def _sums(
    program, x, weight, bias, t_x, t_weight, t_bias, grad, moments, spread, drift, sums,
    splits, steps, groups, samples, support, size, eps,
    NORM: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    where = _locate(program, splits, groups, samples, size, NORM, BLOCK_C)
    mean, _variance, r = _statistics(program, where, moments, spread, splits, support, eps, NORM, BLOCK_C)
    by_channel = _by_channel(program, where, (weight, bias, t_weight, t_bias), drift, splits, NORM, BLOCK_C)
    plain = tl.zeros((BLOCK_PIXELS, BLOCK_C), tl.float32)
    aligned, t_plain, t_aligned = plain, plain, plain
    for block in range(where[2], steps, splits):
        slot = span(block, BLOCK_PIXELS)[:, None]
        sample, row, column, exists = slot_place(slot, samples, size, NORM.pool)
        pixel = ravel(sample, row, column, size)
        u, t_u, y, slope, curvature, t_z = _activated(x, t_x, where, pixel, exists, mean, r, by_channel, NORM)
        incoming = _incoming(grad, where, slot, samples, size, y, exists, NORM)
        dz, t_dz = incoming * slope, incoming * curvature * t_z
        plain, aligned = plain + dz, aligned + dz * u
        if NORM.dual:
            t_plain, t_aligned = t_plain + t_dz, t_aligned + t_dz * u + dz * t_u
    _leave(sums, program, 0, _down(plain))
    _leave(sums, program, 1, _down(aligned))
    if NORM.dual:
        _leave(sums, program, 2, _down(t_plain))
        _leave(sums, program, 3, _down(t_aligned))


@kernel(writes=["new_moments", "output", "dx", "d_weight", "d_bias"], varying=[*_COUNTS, "steps"])
def _normalise(
    program, x, weight, bias, t_x, t_weight, t_bias, grad, moments, spread, drift, sums,
    new_moments, output, dx, d_weight, d_bias, splits, steps, groups, samples, support, size, eps,
    NORM: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    where = _locate(program, splits, groups, samples, size, NORM, BLOCK_C)
    task, group, split, channel, real, origin = where
    mean, variance, r = _statistics(program, where, moments, spread, splits, support, eps, NORM, BLOCK_C)
    by_channel = _by_channel(program, where, (weight, bias, t_weight, t_bias), drift, splits, NORM, BLOCK_C)
    gain, t_gain, stretch = by_channel[0], by_channel[2], by_channel[5]
    plain, aligned = _found(sums, program, splits, 0, NORM, BLOCK_C), _found(sums, program, splits, 1, NORM, BLOCK_C)
    if NORM.dual:
        t_plain = _found(sums, program, splits, 2, NORM, BLOCK_C)
        t_aligned = _found(sums, program, splits, 3, NORM, BLOCK_C)
    own, once = wide(group) * NORM.channels + channel, real & (split == 0)
    store(new_moments, task, channel, once, mean)
    store(new_moments, task, NORM.channels + channel, once, variance)
    store(d_bias, task, own, once, t_plain if NORM.dual else plain)
    store(d_weight, task, own, once, t_aligned if NORM.dual else aligned)
    if NORM.dual:  # from here on, they are the sums for the gradient of u
        t_plain = _in_runs(t_gain * plain + gain * t_plain, NORM)
        t_aligned = _in_runs(t_gain * aligned + gain * t_aligned, NORM)
    plain, aligned = _in_runs(gain * plain, NORM), _in_runs(gain * aligned, NORM)
    if output is not None or dx is not None:
        for block in range(split, steps, splits):
            slot = span(block, BLOCK_PIXELS)[:, None]
            sample, row, column, exists = slot_place(slot, samples, size, NORM.pool)
            pixel = ravel(sample, row, column, size)
            u, t_u, y, slope, curvature, t_z = _activated(x, t_x, where, pixel, exists, mean, r, by_channel, NORM)
            if output is not None:
                cell, kept = pooled_pixel(first_slots(block, BLOCK_PIXELS, NORM.pool), samples, size, NORM.pool)
                pooled = pool(slope * t_z if NORM.dual else y, y, exists, NORM.pool)
                store(output, task, origin + cell * NORM.channels, kept & real, pooled)
            if dx is not None:
                incoming = _incoming(grad, where, slot, samples, size, y, exists, NORM)
                coupled = tl.where(pixel < support, 1.0 / tl.maximum(support, 1), 0.0)
                du = incoming * slope * gain - coupled * (plain + u * aligned)
                if NORM.dual:
                    t_direct = incoming * (curvature * t_z * gain + slope * t_gain)
                    du = t_direct - coupled * (t_plain + t_u * aligned + u * t_aligned) - r * stretch * du
                store(dx, task, origin + pixel * NORM.channels, exists & real, r * du)


def passes(call: Call, groups: int = 1) -> Iterator[Pass]:
    """x may have its samples in `groups`, and then has no saved moments: every order finds them again."""
    x, weight, bias = call.inputs
    supporting, eps, activation, pooling = itemgetter("samples", "eps", "activation", "pool")(call.options)
    assert x is not None
    (t_x, t_weight, t_bias), (dx, d_weight, d_bias) = call.tangents or (None,) * 3, call.input_grads or (None,) * 3
    tasks, samples, height, width, channels = x.shape
    samples, support, size = samples // groups, int(supporting) * height * width, (height, width)
    if pooling == NO_POOL:
        samples, size = samples * height * width, (1, 1)
    dual, run = call.order == DOUBLE_BACKWARD, int(call.options["group"])
    tile = fit("task_norm", BLOCK_C=max(run, min(channels, NORM_CHANNELS)))
    steps = blocks(count_slots(samples, size, int(pooling)), tile["BLOCK_PIXELS"])
    programs = tasks * groups * blocks(channels, tile["BLOCK_C"] // run * run)
    splits = count_splits(x.device, programs, steps)
    programs *= splits
    moments, new_moments = (None, call.saved) if call.order == FORWARD else (call.saved, None)
    slope = float(call.options["negative_slope"])
    norm = Norm(channels, run, int(activation), slope, int(pooling), dual, splits > 1)
    arguments = dict[str, Any](
        x=x, weight=weight, bias=bias, t_x=t_x, t_weight=t_weight, t_bias=t_bias, grad=call.grad, moments=moments,
        spread=None, drift=None, sums=None, splits=splits, steps=steps, groups=groups, samples=samples, support=support,
        size=size, eps=float(eps), NORM=norm, **tile,
    )  # fmt: skip
    local = ["spread", "drift", "sums"] if splits == 1 else []
    local += ["x", "t_x", "grad", "output", "dx"] if programs == tasks * groups else []
    if moments is None:
        arguments["spread"] = workspace(x, programs, 3, tile["BLOCK_C"])
        yield _spread(programs, local, **arguments)
    if t_x is not None and support > 0:
        arguments["drift"] = workspace(x, programs, 2, tile["BLOCK_C"])
        yield _drift(programs, local, **arguments)
    if dx is not None or d_weight is not None or d_bias is not None:
        arguments["sums"] = workspace(x, programs, 4 if dual else 2, tile["BLOCK_C"])
        yield _sums(programs, local, **arguments)
    results = {"new_moments": new_moments, "output": call.output, "dx": dx, "d_weight": d_weight, "d_bias": d_bias}
    yield _normalise(programs, local, **results, **arguments)
