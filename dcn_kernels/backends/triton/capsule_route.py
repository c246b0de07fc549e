# mypy: allow-untyped-defs, allow-incomplete-defs
"""Routing without votes or an unfolded input. An iteration is one sweep over what a tap sees, which leaves

    sums[f, c] = sum_j u[c, j] * softmax_f(u[c, j] * w[f, c] * v[f])     going forward,
    pulls[f, c] = the gradient of w[f, c] * v[f]                         going back.

A unit is one tap of one task. When the units fill the GPU, a program makes all the iterations of its own in one
pass. Otherwise programs share a unit's pixels, and each iteration is a pass whose parts are added before the next.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from dcn_kernels.backends.call import BACKWARD, DOUBLE_BACKWARD, FORWARD, Call
from dcn_kernels.backends.triton.blocks import load, peel, span, store, wide
from dcn_kernels.backends.triton.grids import blocks, count_splits, workspace
from dcn_kernels.backends.triton.parts import Parts, add_parts
from dcn_kernels.backends.triton.passes import Pass, kernel
from dcn_kernels.backends.triton.routing import couple, over_states, pull, squash
from dcn_kernels.backends.triton.tiles import fit
from dcn_kernels.backends.triton.windows import Geometry, through_tap, unravel

# Where the softmax saturates, differences such as `logit - max` must be exactly zero, for u * u multiplies them.
# A fused multiply-add would leave a product's rounding error there.
UNFUSED = {"enable_fp_fusion": False}


class Sizes(NamedTuple):
    channels: int
    taps: int
    states: int
    iterations: int


@triton.jit
def _weights(weight, t_weight, tap, state, block, SIZES: tl.constexpr, BLOCK_C: tl.constexpr):
    """For a block of channels: those, a tap's weights and their tangents, and their offsets and mask in `[F, C]`."""
    channel = span(block, BLOCK_C)[None, None, :]
    own, mask = tap * SIZES.states + state, (state < SIZES.states) & (channel < SIZES.channels)
    w, t_w = load(weight, channel, own, mask), load(t_weight, channel, own, mask)
    return channel, w, t_w, wide(state) * SIZES.channels + channel, mask


@triton.jit
def _contract(weight, t_weight, values, t_values, unit, iteration, state, SIZES: tl.constexpr, BLOCK_C: tl.constexpr):
    """`sum_c w * values` for an iteration's sums or pulls, and its tangent. Zero before the first or after the last."""
    row, exists = wide(unit) * SIZES.iterations + iteration, (iteration >= 0) & (iteration < SIZES.iterations)
    total = tl.zeros((state.shape[0], 1, BLOCK_C), tl.float32)
    t_total = total
    for block in range(tl.cdiv(SIZES.channels, BLOCK_C)):
        _, w, t_w, offset, mask = _weights(weight, t_weight, unit % SIZES.taps, state, block, SIZES, BLOCK_C)
        value, t_value = load(values, row, offset, mask & exists), load(t_values, row, offset, mask & exists)
        total, t_total = total + w * value, t_total + t_w * value + w * t_value
    return tl.sum(total, 2, keep_dims=True), tl.sum(t_total, 2, keep_dims=True)


@triton.jit
def _agreement(weight, t_weight, sums, t_sums, unit, iteration, state, SIZES: tl.constexpr, BLOCK_C: tl.constexpr):
    """The v that an iteration ends with, and its tangent."""
    s, t_s = _contract(weight, t_weight, sums, t_sums, unit, iteration, state, SIZES, BLOCK_C)
    v, t_v, _, _ = squash(s, t_s, 0.0, 0.0)
    return v, t_v


@triton.jit
def _seen(x, t_x, unit, pixel, channel, samples, before, after, SIZES: tl.constexpr, WINDOW: tl.constexpr):
    """What a unit sees from some output pixels, and its tangent. Padding is zero, which adds nothing to any sweep."""
    task, tap = peel(unit, SIZES.taps)
    source, exists = through_tap(unravel(pixel[None, :, None], samples, after), tap, before, WINDOW, False)
    offset, mask = source * SIZES.channels + channel, exists & (channel < SIZES.channels)
    return load(x, task, offset, mask), load(t_x, task, offset, mask)


@triton.jit
def _recall(notes, row, state, SIZES: tl.constexpr, DUAL: tl.constexpr):
    """What `_route_back` noted for an iteration: the v that it starts with and the gradient of its s, with tangents."""
    real = state < SIZES.states
    v, g = load(notes, row, state, real), load(notes, row, SIZES.states + state, real)
    t_v = load(notes, row, 2 * SIZES.states + state, real) if DUAL else 0.0
    return v, t_v, g, load(notes, row, 3 * SIZES.states + state, real) if DUAL else 0.0


@kernel(writes=["parts", "output"], varying=["first", "last", "splits", "steps", "samples"])
def _route(
    program, x, weight, t_x, t_weight, sums, t_sums, parts, output,
    first, last, splits, steps, samples, before, after,
    SIZES: tl.constexpr, WINDOW: tl.constexpr, DUAL: tl.constexpr,
    BLOCK_F: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Iterations `first` to `last - 1`, writing `parts` of their sums or of the sums' tangents; then the output."""
    unit, split = peel(program, splits)
    state = tl.arange(0, BLOCK_F)[:, None, None]
    real = state < SIZES.states
    for iteration in range(first, last):
        v, t_v = _agreement(weight, t_weight, sums, t_sums, unit, iteration - 1, state, SIZES, BLOCK_C)
        for block in range(tl.cdiv(SIZES.channels, BLOCK_C)):
            channel, w, t_w, offset, mask = _weights(weight, t_weight, unit % SIZES.taps, state, block, SIZES, BLOCK_C)
            total = tl.zeros((BLOCK_F, BLOCK_PIXELS, BLOCK_C), tl.float32)
            for step in range(split, steps, splits):
                u, t_u = _seen(x, t_x, unit, span(step, BLOCK_PIXELS), channel, samples, before, after, SIZES, WINDOW)
                if iteration == 0:
                    total += (t_u if DUAL else u) * (1.0 / SIZES.states)
                else:
                    coupling, t_coupling = couple(u, t_u, w * v, t_w * v + w * t_v, real)
                    total += t_u * coupling + u * t_coupling if DUAL else u * coupling
            part = (wide(unit) * SIZES.iterations + iteration) * splits + split
            store(parts, part, offset, mask, tl.sum(total, 1, keep_dims=True))
        tl.debug_barrier()
    if output is not None:
        v, t_v = _agreement(weight, t_weight, sums, t_sums, unit, SIZES.iterations - 1, state, SIZES, BLOCK_C)
        store(output, unit, state, real, 0.5 * (t_v if DUAL else v + 1))


@kernel(writes=["notes", "parts", "d_weight"], varying=["first", "last", "splits", "steps", "samples"])
def _route_back(
    program, x, weight, t_x, t_weight, sums, t_sums, grad, pulls, t_pulls, notes, parts, d_weight,
    first, last, splits, steps, samples, before, after,
    SIZES: tl.constexpr, WINDOW: tl.constexpr, DUAL: tl.constexpr,
    BLOCK_F: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Iterations `last - 1` down to `first`, writing notes and `parts` of pulls; then a task's weight gradient."""
    unit, split = peel(program, splits)
    task, tap = peel(unit, SIZES.taps)
    state = tl.arange(0, BLOCK_F)[:, None, None]
    real = state < SIZES.states
    for done in range(last - first):
        iteration = last - 1 - done
        row = wide(unit) * SIZES.iterations + iteration
        g, t_g = _contract(weight, t_weight, pulls, t_pulls, unit, iteration + 1, state, SIZES, BLOCK_C)
        g += 0.5 * load(grad, task, tap * SIZES.states + state, real & (iteration == SIZES.iterations - 1))
        s, t_s = _contract(weight, t_weight, sums, t_sums, unit, iteration, state, SIZES, BLOCK_C)
        _, _, g, t_g = squash(s, t_s, g, t_g)
        v, t_v = _agreement(weight, t_weight, sums, t_sums, unit, iteration - 1, state, SIZES, BLOCK_C)
        store(notes, row, state, real & (split == 0), v)
        store(notes, row, SIZES.states + state, real & (split == 0), g)
        if DUAL:
            store(notes, row, 2 * SIZES.states + state, real & (split == 0), t_v)
            store(notes, row, 3 * SIZES.states + state, real & (split == 0), t_g)
        for block in range(tl.where(iteration > 0, tl.cdiv(SIZES.channels, BLOCK_C), 0)):
            channel, w, t_w, offset, mask = _weights(weight, t_weight, tap, state, block, SIZES, BLOCK_C)
            total = tl.zeros((BLOCK_F, BLOCK_PIXELS, BLOCK_C), tl.float32)
            t_total = total
            for step in range(split, steps, splits):
                u, t_u = _seen(x, t_x, unit, span(step, BLOCK_PIXELS), channel, samples, before, after, SIZES, WINDOW)
                pulled, t_pulled, _du, _t_du = pull(u, t_u, w, t_w, v, t_v, g, t_g, real)
                total += pulled
                if DUAL:
                    t_total += t_pulled
            store(parts, row * splits + split, offset, mask, tl.sum(total, 1, keep_dims=True))
            if DUAL:
                offset += SIZES.states * SIZES.channels
                store(parts, row * splits + split, offset, mask, tl.sum(t_total, 1, keep_dims=True))
        tl.debug_barrier()
    if d_weight is not None:
        _weight_grad(sums, t_sums, pulls, t_pulls, notes, d_weight, unit, state, SIZES, DUAL, BLOCK_C)


@triton.jit
def _weight_grad(
    sums, t_sums, pulls, t_pulls, notes, d_weight, unit, state,
    SIZES: tl.constexpr, DUAL: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    task, tap = peel(unit, SIZES.taps)
    for block in range(tl.cdiv(SIZES.channels, BLOCK_C)):
        channel, _, _, offset, mask = _weights(None, None, tap, state, block, SIZES, BLOCK_C)
        total = tl.zeros((state.shape[0], 1, BLOCK_C), tl.float32)
        for iteration in range(SIZES.iterations):
            row, swept = wide(unit) * SIZES.iterations + iteration, mask & (iteration > 0)
            v, t_v, g, t_g = _recall(notes, row, state, SIZES, DUAL)
            summed, pulled = load(sums, row, offset, mask), load(pulls, row, offset, swept)
            if DUAL:
                total += t_g * summed + g * load(t_sums, row, offset, mask)
                total += t_v * pulled + v * load(t_pulls, row, offset, swept)
            else:
                total += g * summed + v * pulled
        store(d_weight, task, (wide(channel) * SIZES.taps + tap) * SIZES.states + state, mask, total)


@kernel(writes=["dx"], varying=["steps", "samples"])
def _input_grad(
    program, x, weight, t_x, t_weight, notes, dx, steps, samples, before, after,
    SIZES: tl.constexpr, WINDOW: tl.constexpr, DUAL: tl.constexpr,
    BLOCK_F: tl.constexpr, BLOCK_PIXELS: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """Each input value gathers its gradient from every tap that sees it and every iteration."""
    rest, block = peel(program, tl.cdiv(SIZES.channels, BLOCK_C))
    task, step = peel(rest, steps)
    state, pixel = tl.arange(0, BLOCK_F)[:, None, None], span(step, BLOCK_PIXELS)[None, :, None]
    place, channel = unravel(pixel, samples, before), span(block, BLOCK_C)[None, None, :]
    offset, mask = wide(pixel) * SIZES.channels + channel, place[3] & (channel < SIZES.channels)
    u, t_u = load(x, task, offset, mask), load(t_x, task, offset, mask)
    total = tl.zeros((1, BLOCK_PIXELS, BLOCK_C), tl.float32)
    for tap in range(SIZES.taps):
        _channel, w, t_w, _offset, _mask = _weights(weight, t_weight, tap, state, block, SIZES, BLOCK_C)
        row = (wide(task) * SIZES.taps + tap) * SIZES.iterations
        v, t_v, g, t_g = _recall(notes, row, state, SIZES, DUAL)
        term = tl.zeros_like(total) + over_states(t_w * g + w * t_g if DUAL else w * g) / SIZES.states
        for iteration in range(1, SIZES.iterations):
            v, t_v, g, t_g = _recall(notes, row + iteration, state, SIZES, DUAL)
            _da, _t_da, du, t_du = pull(u, t_u, w, t_w, v, t_v, g, t_g, state < SIZES.states)
            term += t_du if DUAL else du
        _target, seen = through_tap(place, tap, after, WINDOW, True)
        total += tl.where(seen, term, 0.0)
    store(dx, task, offset, mask, total)


def _iterations(
    sweep: Callable[..., Pass], units: int, splits: int, iterations: range, results: Tensor, **final: Tensor | None
) -> Iterator[Pass]:
    """Fills `results[units * iterations, ...]` by `sweep`, and then the one `final` tensor."""
    count, is_back = len(iterations), iterations.step < 0
    if splits == 1:
        local = "sums", "t_sums", "parts", "output", "grad"
        yield sweep(units, local, parts=results, first=0, last=count, splits=1, **final)
        return
    parts, nothing = workspace(results, len(results), splits, *results.shape[1:]), dict.fromkeys(final)
    for index in iterations[:-1] if is_back else iterations:  # going back, the first iteration has no sweep
        yield sweep(units * splits, parts=parts.flatten(0, 1), first=index, last=index + 1, splits=splits, **nothing)
        yield add_parts(parts[index::count], results[index::count])
    if is_back or any(each is not None for each in final.values()):
        yield sweep(units, parts=results, first=0, last=int(is_back), splits=1, **final)


def passes(call: Call) -> Iterator[Pass]:
    (x, weight), (t_x, t_weight) = call.inputs, call.tangents or (None, None)
    iterations = range(int(call.options["iterations"]))
    assert x is not None
    assert weight is not None
    assert call.saved is not None
    window, samples, before, after = geometry = Geometry.of(x, call.options).flattened()
    tasks, (channels, taps, states), dual = len(x), weight.shape, call.order == DOUBLE_BACKWARD
    tile, units = fit("capsule_route", BLOCK_F=states, BLOCK_C=channels), tasks * taps
    input_steps, steps = (blocks(geometry.pixels(size), tile["BLOCK_PIXELS"]) for size in (before, after))
    channel_blocks = blocks(channels, tile["BLOCK_C"])
    splits = count_splits(x.device, units, steps, least=max(1, 32 // channel_blocks))
    sums = call.saved.flatten(0, 2)
    t_sums = workspace(x, *sums.shape) if dual else None
    common = dict[str, Any](
        x=x, weight=weight, t_x=t_x, t_weight=t_weight, sums=sums, t_sums=t_sums, samples=samples, before=before,
        after=after, SIZES=Sizes(channels, taps, states, len(iterations)), WINDOW=window, DUAL=dual, **tile, **UNFUSED,
    )  # fmt: skip
    if call.order != BACKWARD:
        output = None if call.output is None else call.output.flatten(0, 1)
        sweep = partial(_route, steps=steps, **common)
        yield from _iterations(sweep, units, splits, iterations, sums if t_sums is None else t_sums, output=output)
    if call.order == FORWARD or all(each is None for each in call.input_grads):
        return
    dx, of_weight = call.input_grads[0], Parts(call.input_grads[1], tasks, shared=True)
    pulls, notes = workspace(x, len(sums), 1 + dual, states, channels), workspace(x, len(sums), 4, states)
    t_pulls = pulls[:, 1] if dual else None
    sweep = partial(_route_back, grad=call.grad, pulls=pulls, t_pulls=t_pulls, notes=notes, steps=steps, **common)
    yield from _iterations(sweep, units, splits, iterations[::-1], pulls, d_weight=of_weight.rows)
    yield from of_weight.add()
    if dx is not None:
        yield _input_grad(tasks * input_steps * channel_blocks, notes=notes, dx=dx, steps=input_steps, **common)
