from __future__ import annotations

import math

from torch import Tensor

from dcn_kernels.backends.reference import firing_strengths as reference
from dcn_kernels.ops.checks import check_tensor
from dcn_kernels.ops.dispatch import run
from dcn_kernels.ops.op import Op, Shape

MAX_STATES = 12  # kMaxStates in csrc/call.h


def check_states(name: str, states: int) -> None:
    if not 1 <= states <= MAX_STATES:
        raise ValueError(f"{name} must have from 1 to {MAX_STATES} state variables in its last axis, got {states}")


def _shape(state: Tensor) -> Shape:
    return state.shape[0], 2 ** state.shape[1]


OP = Op(reference.firing_strengths, (True,), _shape, examples=[([(19, 4)], ())])


def firing_strengths(state: Tensor) -> Tensor:
    """Turn F state variables into the weights of 2**F heads: `[..., F] -> [..., 2**F]`.

    A head's weight is the product over n of `1 - state[n]` where bit F-1-n of its index is set, else `state[n]`.
    """
    check_tensor("state", state)
    check_states("state", state.shape[-1] if state.dim() else 0)
    leading = state.shape[:-1]
    choice, _ = run(OP, (), state=state.reshape(math.prod(leading), state.shape[-1]))
    return choice.reshape(*leading, choice.shape[1])
