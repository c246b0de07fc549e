from __future__ import annotations

import math

from torch import Tensor

from dcn_kernels.backends.reference import grouped_linear as reference
from dcn_kernels.ops.checks import check_shape, check_tensor
from dcn_kernels.ops.dispatch import run
from dcn_kernels.ops.op import Op, Shape


def _shape(x: Tensor, weight: Tensor) -> Shape:
    return x.shape[0], x.shape[1], weight.shape[0] * x.shape[2], weight.shape[1]


OP = Op(
    reference.grouped_linear,
    (True, False),
    _shape,
    examples=[([(2, 2, 19, 32), (2, 16, 32)], ())],
    couples=((1,), (0,)),
    low_precision=True,
)


def grouped_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Apply each of M matrices to each of G groups: `[..., G, I], [M, O, I] -> [..., M*G, O]`.

    Equal to `torch.einsum("...gi,moi->...mgo", x, weight).flatten(-3, -2)`.
    """
    check_tensor("x", x)
    if x.dim() < 2:
        raise ValueError(f"x must have shape [..., G, I], got {list(x.shape)}")
    leading = x.shape[:-2]
    as_is = len(leading) == 2 and leading[1] > 0
    if not as_is:
        x = x.reshape(math.prod(leading), 1, *x.shape[-2:])
    sizes: dict[str, int] = {}
    check_shape("x", x, "T P G I", sizes)
    check_shape("weight", weight, "M O I", sizes)
    y, _ = run(OP, (), x=x, weight=weight)
    return y if as_is else y.reshape(*leading, *y.shape[2:])
