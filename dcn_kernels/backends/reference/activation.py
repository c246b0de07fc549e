from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as fn
from torch import Tensor

FUNCTIONS: dict[str, Callable[[Tensor, float], Tensor]] = {  # in the order of the kernels' codes
    "leaky_relu": lambda z, slope: fn.leaky_relu(z, slope) if slope else z.relu(),
    "gelu": lambda z, _: fn.gelu(z),
    "gelu_tanh": lambda z, _: fn.gelu(z, approximate="tanh"),
    "silu": lambda z, _: fn.silu(z),
    "tanh": lambda z, _: torch.tanh(z),
    "sigmoid": lambda z, _: torch.sigmoid(z),
    "sin": lambda z, _: torch.sin(z),
    "elu": lambda z, alpha: fn.elu(z, alpha),
    "softplus": lambda z, _: fn.softplus(z),
    "mish": lambda z, _: z * fn.softplus(z).tanh(),  # torch's own has a second derivative of NaN past 88
}


def activation(x: Tensor, factor: Tensor | None, function: int, scale: float, negative_slope: float) -> Tensor:
    """x and factor [T, n] -> `FUNCTIONS`' function of that number, of `scale * x`, times `factor`."""
    y = list(FUNCTIONS.values())[function](x if scale == 1 else x * scale, negative_slope)
    return y if factor is None else y * factor
