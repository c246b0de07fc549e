from __future__ import annotations

import torch.nn.functional as fn
from torch import Tensor


def decoder_mix(hidden: Tensor, weight: Tensor, bias: Tensor, choice: Tensor, lambd: float) -> Tensor:
    """hidden [T, P, G, I], weight [M, S, I], bias [S], choice [T, P, S] -> [T, P, M*G]."""
    matrices, heads, _ = weight.shape
    raw = fn.linear(hidden, weight.flatten(0, 1), bias.repeat(matrices))
    shrunk = raw - fn.hardtanh(raw, -lambd, lambd)  # softshrink, in a form that compiles well
    return (shrunk.unflatten(-1, (matrices, heads)) * choice[:, :, None, None]).sum(-1).transpose(2, 3).flatten(2)
