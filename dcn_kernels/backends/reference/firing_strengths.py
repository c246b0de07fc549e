from __future__ import annotations

import torch
from torch import Tensor


def firing_strengths(state: Tensor) -> Tensor:
    """state [B, F] -> [B, 2**F]. Bit F-1-n of a head's index picks `1 - state[n]` over `state[n]`."""
    choice = torch.ones_like(state[:, :1])
    for value in state.split(1, 1):
        choice = torch.stack((choice * value, choice * (1 - value)), 2).flatten(1)
    return choice
