# mypy: allow-untyped-defs, allow-incomplete-defs
"""A function of each element, with its slope and its curvature, times an optional factor."""

from collections.abc import Iterator
from operator import itemgetter

import triton
import triton.language as tl

from dcn_kernels.backends.call import Call
from dcn_kernels.backends.reference.activation import FUNCTIONS
from dcn_kernels.backends.triton.blocks import load, peel, span, store, wide
from dcn_kernels.backends.triton.passes import Pass, kernel
from dcn_kernels.backends.triton.tiles import fit


@triton.jit
def _gated(z, u, du, ddu):
    """`z * sigmoid(u)`, given u and its two derivatives by z."""
    gate, rest = tl.sigmoid(u), tl.sigmoid(-u)
    first = gate * rest * du
    return z * gate, gate + z * first, 2 * first + z * (first * (rest - gate) * du + gate * rest * ddu)


@triton.jit
def _curve(z, negative_slope, FUNCTION: tl.constexpr):
    if FUNCTION == "leaky_relu":
        slope = tl.where(z > 0, 1.0, negative_slope)
        y, curvature = tl.where((z <= 0) & (slope == 0), 0.0, z * slope), tl.zeros_like(z)
    elif FUNCTION == "gelu":
        below, density = 0.5 + 0.5 * tl.erf(z * 0.7071067811865476), 0.3989422804014327 * tl.exp(-0.5 * z * z)
        y, slope, curvature = z * below, below + z * density, 2 * density - z * (z * density)
    elif FUNCTION == "gelu_tanh":
        linear, cubic = 1.5957691216057308, 0.07135481627260025
        y, slope, curvature = _gated(z, z * (linear + cubic * z * z), linear + 3 * cubic * z * z, 6 * cubic * z)
    elif FUNCTION == "silu":
        y, slope, curvature = _gated(z, z, 1.0, 0.0)
    elif FUNCTION == "tanh":
        series = z * (1 + z * z * (-1 / 3 + z * z * (2 / 15 - z * z * (17 / 315))))  # where the difference would cancel
        y = tl.where(tl.abs(z) < 0.2, series, 2 * tl.sigmoid(2 * z) - 1)
        slope = 1 - y * y
        curvature = -2 * y * slope
    elif FUNCTION == "sigmoid":
        y, rest = tl.sigmoid(z), tl.sigmoid(-z)
        slope, curvature = y * rest, y * rest * (rest - y)
    elif FUNCTION == "elu":
        rising = negative_slope * tl.exp(tl.minimum(z, 0.0))
        series = z * (1 + z * (1 / 2 + z * (1 / 6 + z * (1 / 24 + z * (1 / 120)))))  # where the difference would cancel
        y = tl.where(z <= 0, tl.where(z > -0.1, negative_slope * series, rising - negative_slope), z)
        slope, curvature = tl.where(z <= 0, rising, 1.0), tl.where(z < 0, rising, 0.0)
    elif FUNCTION == "softplus":
        small = tl.exp(-tl.abs(z))
        series = small * (1 - small * (1 / 2 - small * (1 / 3 - small * (1 / 4 - small * (1 / 5)))))
        y = tl.where(z > 0, z, 0.0) + tl.where(small < 0.04, series, tl.log(1 + small))
        slope = tl.sigmoid(z)
        curvature = tl.where(z > 20, 0.0, slope * tl.sigmoid(-z))
    elif FUNCTION == "mish":
        small = tl.exp(-tl.abs(z))  # tanh(softplus(z)) is rise / (rise + rest)
        rise, rest = tl.where(z < 0, small * (small + 2), 1 + 2 * small), tl.where(z < 0, 2.0, 2 * small * small)
        gate = rise / (rise + rest)
        first = rest / (rise + rest) * (1 + gate) * tl.sigmoid(z)
        y, slope = z * gate, gate + z * first
        curvature = first * (2 + z * (tl.sigmoid(-z) - 2 * gate * tl.sigmoid(z)))
    else:
        y, slope = tl.sin(z), tl.cos(z)
        curvature = -y
    return y, slope, curvature


@kernel(writes=["output", "dx", "dfactor"], varying=["steps"])
def _activate(
    program, x, factor, t_x, t_factor, grad, output, dx, dfactor, steps, size, scale, negative_slope,
    FUNCTION: tl.constexpr, ORDER: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    task, block = peel(program, steps)
    element = span(wide(block), BLOCK)
    mask = element < size
    y, slope, curvature = _curve(load(x, task, element, mask) * scale, negative_slope, FUNCTION)
    u, g = load(factor, task, element, mask), load(grad, task, element, mask)
    if factor is None:
        u = 1.0
    if ORDER == "forward":
        store(output, task, element, mask, y * u)
    elif ORDER == "backward":
        store(dx, task, element, mask, g * scale * slope * u)
        store(dfactor, task, element, mask, g * y)
    else:
        t_z = load(t_x, task, element, mask) * scale
        t_y, t_slope = t_z * slope * u, t_z * curvature * u
        if t_factor is not None:
            t_u = load(t_factor, task, element, mask)
            t_y, t_slope = t_y + y * t_u, t_slope + slope * t_u
        store(output, task, element, mask, t_y)
        store(dx, task, element, mask, g * scale * t_slope)
        store(dfactor, task, element, mask, g * t_z * slope)


def passes(call: Call) -> Iterator[Pass]:
    x, factor = call.inputs
    (t_x, t_factor), (dx, dfactor) = call.tangents or (None, None), call.input_grads or (None, None)
    assert x is not None
    function, scale, negative_slope = itemgetter("function", "scale", "negative_slope")(call.options)
    tile = fit("activation")
    steps = -(-x.shape[1] // tile["BLOCK"])
    yield _activate(
        len(x) * steps, x=x, factor=factor, t_x=t_x, t_factor=t_factor, grad=call.grad,
        output=call.output, dx=dx, dfactor=dfactor,
        steps=steps, size=x.shape[1], scale=float(scale), negative_slope=float(negative_slope),
        FUNCTION=list(FUNCTIONS)[int(function)], ORDER=("forward", "backward", "double")[call.order], **tile,
    )  # fmt: skip
