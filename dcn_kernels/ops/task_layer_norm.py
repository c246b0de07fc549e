from __future__ import annotations

from torch import Tensor

from dcn_kernels.backends.reference import task_layer_norm as reference
from dcn_kernels.ops.checks import check_shape
from dcn_kernels.ops.dispatch import run
from dcn_kernels.ops.op import Op, Shape


def _shape(x: Tensor, *_: object) -> Shape:
    return tuple(x.shape)


OP = Op(
    reference.task_layer_norm,
    (True, True, True),
    _shape,
    examples=[([(2, 19, 160), (2, 160), (2, 160)], (1e-5, 1))],
    couples=((0, 1), (0,), ()),
)


def task_layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5, *, rms: bool = False
) -> Tensor:
    """Layer norm with each task's own weight and bias: `[T, N, D], [T, D], [T, D] -> [T, N, D]`.

    Equal to `layer_norm(x, [D], eps=eps) * weight[:, None] + bias[:, None]`, or with `rms` to the same of `rms_norm`.
    """
    sizes: dict[str, int] = {}
    check_shape("x", x, "T N D", sizes)
    for name, each in (("weight", weight), ("bias", bias)):
        if each is not None:
            check_shape(name, each, "T D", sizes)
    if not eps >= 0:
        raise ValueError(f"eps must be at least 0, got {eps}")
    return run(OP, (float(eps), int(not rms)), x=x, weight=weight, bias=bias)[0]
