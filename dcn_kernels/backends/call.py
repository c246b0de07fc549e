"""What a fused backend is asked to do."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

Options = tuple[int | float, ...]
"""The numbers that an op's reference takes after its tensors."""

FORWARD, BACKWARD, DOUBLE_BACKWARD = range(3)
NO_ACTIVATION, RELU, ELU, LEAKY_RELU, SILU = range(5)
NO_POOL, MEAN_POOL, MAX_POOL, MAX_POOL_CEIL = range(4)


class Window(NamedTuple):
    """The options that a reference takes as `*window`."""

    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    padding_h: int
    padding_w: int
    dilation_h: int
    dilation_w: int


class Call(NamedTuple):
    """One order of one op `y = f(x)`. The caller checks and allocates; the backend fills every element.

    | order           | reads                                 | fills                                       |
    |-----------------|---------------------------------------|---------------------------------------------|
    | FORWARD         | `inputs`                              | `output` = y, and `saved`                   |
    | BACKWARD        | `inputs`, `saved`, `grad`             | `input_grads` = J(x)' grad                  |
    | DOUBLE_BACKWARD | `inputs`, `saved`, `grad`, `tangents` | the derivatives of both along the tangents  |

    In the last, `output` is J(x) tangents and `input_grads` is the derivative of J(x)' grad with `grad` held fixed.

    None means zero in a tensor that is read and "not wanted" in one that is filled. Shapes are those of the op's
    function in `reference`, and no tensor is empty. Every tensor is contiguous, except that a tensor that is read and
    whose first axis is the tasks may have any stride along that axis, 0 included.
    """

    op: str
    order: int
    options: Mapping[str, int | float]
    """By the names that the reference gives them."""
    inputs: Sequence[Tensor | None]
    saved: Tensor | None
    output: Tensor | None
    grad: Tensor | None = None
    input_grads: Sequence[Tensor | None] = ()
    tangents: Sequence[Tensor | None] = ()
