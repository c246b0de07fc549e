from __future__ import annotations

from torch import Tensor

from dcn_kernels.backends.reference import decoder_mix as reference
from dcn_kernels.ops.checks import check_shape
from dcn_kernels.ops.dispatch import run
from dcn_kernels.ops.op import Op, Shape


def _shape(hidden: Tensor, weight: Tensor, *_: object) -> Shape:
    return hidden.shape[0], hidden.shape[1], weight.shape[0] * hidden.shape[2]


OP = Op(
    reference.decoder_mix,
    (True, False, False, True),
    _shape,
    examples=[([(2, 2, 64, 16), (64, 4, 16), (4,), (2, 2, 4)], (0.01,))],
    couples=((1, 3), (0, 3), (3,), (0, 1, 2)),
    low_precision=True,
)


def decoder_mix(hidden: Tensor, weight: Tensor, bias: Tensor, choice: Tensor, lambd: float = 0.01) -> Tensor:
    """Mix S shrunk decoder heads: `[T, P, G, I], [M, S, I], [S], [T, P, S] -> [T, P, M*G]`.

    `out[t, p, m*G + g] = sum_s choice[t, p, s] * softshrink(weight[m, s] @ hidden[t, p, g] + bias[s], lambd)`.
    The heads' outputs are never stored. If `hidden` is expanded over the tasks, a CPU computes them once for all.
    """
    sizes: dict[str, int] = {}
    check_shape("hidden", hidden, "T P G I", sizes)
    check_shape("weight", weight, "M S I", sizes)
    check_shape("bias", bias, "S", sizes)
    check_shape("choice", choice, "T P S", sizes)
    if not lambd >= 0:
        raise ValueError(f"lambd must be at least 0, got {lambd}")
    return run(OP, (float(lambd),), hidden=hidden, weight=weight, bias=bias, choice=choice)[0]
