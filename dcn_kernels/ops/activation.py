from __future__ import annotations

import torch
from torch import Tensor

from dcn_kernels.backends.call import Options
from dcn_kernels.backends.reference import activation as reference
from dcn_kernels.ops.checks import check_tensor
from dcn_kernels.ops.dispatch import run
from dcn_kernels.ops.op import Op, Shape

_CODES = {name: code for code, name in enumerate(reference.FUNCTIONS)}
_MOST_TASKS = 1024


def _shape(x: Tensor, *_: object) -> Shape:
    return tuple(x.shape)


OP = Op(
    reference.activation,
    (True, True),
    _shape,
    examples=[
        ([(2, 1100), (2, 1100) if name in ("silu", "sigmoid") else None], (code, 1.5, 0.1))
        for name, code in _CODES.items()
    ],
    couples=lambda function, *_: ((1,) if function == _CODES["leaky_relu"] else (0, 1), (0,)),
)


def activation(
    x: Tensor,
    function: str = "relu",
    scale: float = 1.0,
    negative_slope: float | None = None,
    *,
    factor: Tensor | None = None,
) -> Tensor:
    """`function(scale * x)`, with each of its derivatives in one pass over memory.

    Args:
        x: Any shape. The result has its layout.
        function: `relu`, `leaky_relu`, `gelu`, `gelu_tanh`, `silu`, `mish`, `tanh`, `sigmoid`, `sin`, `elu` or
            `softplus`.
        scale: A factor on `x`, such as the frequency of a sine layer.
        negative_slope: That of `leaky_relu`, by default 0.01, or the `alpha` of `elu`, by default 1.
        factor: Multiplies the result, and has the shape of `x`. With `silu` that is SwiGLU, and with `gelu` GEGLU.
    """
    check_tensor("x", x)
    if factor is not None:
        check_tensor("factor", factor)
        if factor.shape != x.shape:
            raise ValueError(f"factor must have the shape of x, {list(x.shape)}, got {list(factor.shape)}")
    if negative_slope is None:
        negative_slope = 1.0 if function == "elu" else 0.01
    if function == "relu":
        function, negative_slope = "leaky_relu", 0.0
    if function not in _CODES:
        raise ValueError(f"function must be one of relu, {', '.join(_CODES)}, not {function!r}")
    options = _CODES[function], float(scale), float(negative_slope)
    if x.is_contiguous() or any(size > 1 and not step for size, step in zip(x.shape, x.stride(), strict=True)):
        return _in_rows(options, x, factor)
    order = sorted(range(x.dim()), key=lambda axis: -x.stride()[axis])
    y = _in_rows(options, x.permute(order), None if factor is None else factor.permute(order))
    return y.permute([order.index(axis) for axis in range(x.dim())])


def _in_rows(options: Options, x: Tensor, factor: Tensor | None) -> Tensor:
    """A short first axis may be the tasks, and is kept: a replay can then leave each task to one thread."""
    tasks = x.shape[0] if x.dim() > 1 and not torch.compiler.is_compiling() else 1
    rows = (tasks if isinstance(tasks, int) and tasks <= _MOST_TASKS else 1, -1) if x.numel() else (0, 1)
    factor = None if factor is None else factor.reshape(rows)
    return run(OP, options, x=x.reshape(rows), factor=factor)[0].view(x.shape)
