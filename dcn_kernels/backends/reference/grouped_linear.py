from __future__ import annotations

import torch
from torch import Tensor


def grouped_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x [T, P, G, I], weight [M, O, I] -> [T, P, M*G, O]."""
    return torch.einsum("tpgi,moi->tpmgo", x, weight).flatten(2, 3)
