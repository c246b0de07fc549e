from __future__ import annotations

from torch import Tensor

from dcn_kernels.backends.reference import activation as reference
from dcn_kernels.ops.checks import check_tensor
from dcn_kernels.ops.dispatch import run
from dcn_kernels.ops.op import Op, Shape

_CODES = {name: code for code, name in enumerate(reference.FUNCTIONS)}


def _shape(x: Tensor, *_: object) -> Shape:
    return tuple(x.shape)


OP = Op(
    reference.activation,
    (True,),
    _shape,
    examples=[([(2, 1100)], (code, 1.5, 0.1)) for code in _CODES.values()],
    couples=lambda function, *_: ((),) if function == _CODES["leaky_relu"] else ((0,),),
)


def activation(x: Tensor, function: str = "relu", scale: float = 1.0, negative_slope: float = 0.01) -> Tensor:
    """`function(scale * x)`, with each of its derivatives in one pass over memory.

    Args:
        x: Any shape. The result has its layout.
        function: `relu`, `leaky_relu`, `gelu`, `gelu_tanh`, `silu`, `tanh`, `sigmoid` or `sin`.
        scale: A factor on `x`, such as the frequency of a sine layer.
        negative_slope: That of `leaky_relu`.
    """
    check_tensor("x", x)
    if function == "relu":
        function, negative_slope = "leaky_relu", 0.0
    if function not in _CODES:
        raise ValueError(f"function must be one of relu, {', '.join(_CODES)}, not {function!r}")
    options = _CODES[function], float(scale), float(negative_slope)
    if x.is_contiguous() or any(size > 1 and not step for size, step in zip(x.shape, x.stride(), strict=True)):
        return run(OP, options, x=x.reshape(1, -1) if x.numel() else x.view(0, 1))[0].view(x.shape)
    order = sorted(range(x.dim()), key=lambda axis: -x.stride()[axis])
    in_memory = x.permute(order)
    y = run(OP, options, x=in_memory.reshape(1, -1))[0]
    return y.view(in_memory.shape).permute([order.index(axis) for axis in range(x.dim())])
