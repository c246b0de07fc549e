from __future__ import annotations

from torch import Tensor

from dcn_kernels.backends.reference import capsule_route as reference
from dcn_kernels.ops.checks import Pair, check_shape, window
from dcn_kernels.ops.dispatch import run
from dcn_kernels.ops.firing_strengths import check_states
from dcn_kernels.ops.op import Op, Shape


def _shape(x: Tensor, weight: Tensor, *_: int) -> Shape:
    return x.shape[0], weight.shape[1], weight.shape[2]


def _saved_shape(x: Tensor, weight: Tensor, iterations: int, *_: int) -> Shape:
    channels, positions, states = weight.shape
    return x.shape[0], positions, iterations, states, channels


OP = Op(
    reference.capsule_route,
    (True, False),
    _shape,
    examples=[([(2, 2, 3, 3, 16), (16, 9, 4)], (3, 3, 3, 1, 1, 1, 1, 1, 1))],
    saved_shape=_saved_shape,
)


def capsule_route(
    x: Tensor,
    weight: Tensor,
    kernel_size: Pair,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    iterations: int = 3,
) -> Tensor:
    """Route a layer's input to F states per task and kernel position: `[T, N, C, H, W], [C, P, F] -> [T, P, F]`.

    Position p sees the values `u[c, j]` under its kernel tap, over all samples and output pixels. Each iteration sets
    `v = squash(sum_cj coupling * weight[c, p] * u[c, j])`. The coupling is uniform at first, then
    `softmax(weight[c, p] * u[c, j] * v)` over the F states. The result is `(v + 1) / 2`, in (0, 1).
    """
    sizes: dict[str, int] = {}
    check_shape("x", x, "T N C H W", sizes)
    geometry = window(x, kernel_size, stride, padding, dilation)
    sizes["P"] = geometry[0] * geometry[1]
    check_shape("weight", weight, "C P F", sizes)
    check_states("weight", sizes["F"])
    if not isinstance(iterations, int) or iterations < 1:
        raise ValueError(f"iterations must be a positive int, got {iterations!r}")
    return run(OP, (iterations, *geometry), x=x.permute(0, 1, 3, 4, 2), weight=weight)[0]
