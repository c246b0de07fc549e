# mypy: allow-untyped-defs, allow-incomplete-defs
"""The arithmetic of routing. Values are `[states, pixels, channels]`, with size 1 on the axes that they lack.

Each function also gives the tangents of its results from those of its arguments, named `t_`. The compiler drops them
where they are not used.
"""

import triton
import triton.language as tl


@triton.jit
def over_states(values):
    return tl.sum(values, 0, keep_dims=True)


@triton.jit
def squash(s, t_s, g, t_g):
    """`v = h(|s|) s` and its tangent; then the gradient of s for a gradient `g` of v, and its tangent.

    All is in terms of the unit vector along s and of bounded ratios, so it is finite at zero.
    """
    square = over_states(s * s)
    norm = tl.sqrt(square)
    unit = s / tl.where(norm == 0, 1.0, norm)
    damping, rise = 1 / (1 + square), norm / (norm + 1e-5)
    h = norm * damping * rise
    power = 2 * damping - rise  # norm * h' / h
    slope = damping * rise * power  # h'
    bend = slope * (power - 2) - damping * rise * (4 * damping * (1 - damping) + rise * (1 - rise))  # norm * h'' - h'
    along, t_along = over_states(unit * g), over_states(unit * t_s)
    t_pulled = h * t_g + slope * (t_along * g + along * t_s)
    t_pulled += unit * (h * power * over_states(unit * t_g) + slope * over_states(t_s * g) + bend * along * t_along)
    return h * s, h * (t_s + power * t_along * unit), h * (g + power * along * unit), t_pulled


@triton.jit
def couple(u, t_u, a, t_a, real):
    """The coupling `softmax(u * a)` over the `real` states."""
    logit = tl.where(real, u * a, float("-inf"))
    weight = tl.exp(logit - tl.max(logit, 0, keep_dims=True))
    coupling = weight * (1 / over_states(weight))
    t_logit = t_u * a + u * t_a
    return coupling, coupling * (t_logit - over_states(coupling * t_logit))


@triton.jit
def pull(u, t_u, w, t_w, v, t_v, g, t_g, real):
    """The gradients of `a = w * v` and of u, and their tangents, from the gradient `g` of `w * u * couple(u, a)`."""
    a, t_a = w * v, t_w * v + w * t_v
    b, t_b = w * g, t_w * g + w * t_g
    coupling, t_coupling = couple(u, t_u, a, t_a, real)
    mean, t_mean = over_states(coupling * b), over_states(t_coupling * b + coupling * t_b)
    excess, t_excess = coupling * (b - mean), t_coupling * (b - mean) + coupling * (t_b - t_mean)
    tilt, t_tilt = over_states(a * excess), over_states(t_a * excess + a * t_excess)
    return u * u * excess, u * (2 * t_u * excess + u * t_excess), mean + u * tilt, t_mean + t_u * tilt + u * t_tilt
