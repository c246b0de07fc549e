from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dcn_kernels import internals
from dcn_kernels.ops.firing_strengths import MAX_STATES
from dcn_kernels.ops.grouped_linear import grouped_linear
from dcn_kernels.ops.task_norm import task_norm


def uniform(fan: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape).uniform_(-(fan**-0.5), fan**-0.5))


class _SameInEveryTask(torch.autograd.Function):
    """Shows `decoder_mix`, by a stride of 0, that the tasks' values are equal. Each task keeps its own gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x[:1].clone().expand_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class Decoder(nn.Module):
    """Turns latent codes into square tiles of weights. The DCN layers of a network share one.

    Args:
        tile: The side of a tile. Layers of other widths resize it.
        states: The number F of state variables, which choose among 2**F heads. With 0 there is one head and no routing.
        latent: A code's groups and width, G0 x I0.
        hidden: The hidden layer's groups and width, G x I. G is a multiple of G0 and divides `tile**2`.
        lambd: The softshrink threshold.
    """

    def __init__(
        self,
        tile: int = 64,
        states: int = 4,
        latent: tuple[int, int] = (32, 32),
        hidden: tuple[int, int] = (64, 16),
        lambd: float = 0.01,
    ) -> None:
        super().__init__()
        groups, width = hidden
        if min(*latent, *hidden) < 1 or tile < 2:
            raise ValueError(f"sizes must be positive and tile at least 2, got {tile=}, {latent=}, {hidden=}")
        if groups % latent[0] or tile**2 % groups:
            raise ValueError(
                f"the hidden groups, {groups}, must be a multiple of the latent groups, {latent[0]}, "
                f"and divide tile**2 = {tile**2}"
            )
        if not 0 <= states <= MAX_STATES:
            raise ValueError(f"states must be from 0 to {MAX_STATES}, got {states}")
        self.tile, self.states, self.latent, self.width, self.lambd = tile, states, latent, width, lambd
        self.glt = uniform(latent[1], groups // latent[0], width, latent[1])
        self.hidden_weight = nn.Parameter(torch.rand(width))
        self.hidden_bias = nn.Parameter(torch.zeros(width))
        self.heads_weight = uniform(width, tile**2 // groups, 2**states, width)
        self.heads_bias = uniform(width, 2**states)
        self.capsules = nn.ParameterDict()

    def add_capsule(self, channels: int, positions: int) -> str:
        """The key in `capsules` of the routing weights that all layers of this size share."""
        key = f"{channels}x{positions}"
        if self.states and key not in self.capsules:
            weight = uniform(channels * positions, channels, positions, self.states)
            self.capsules[key] = nn.Parameter(weight.data.to(self.glt))
        return key

    def hidden(self, latents: Sequence[Tensor], moments: Tensor | None = None) -> tuple[Sequence[Tensor], Tensor]:
        """Each layer's codes `[T, P, G0, I0]` to `[T, P, G, I]`, and the (mean, variance) `[2, I]` of the norm.

        Unless `moments` gives them, they are taken over all the tasks, layers, positions and groups.
        """
        hidden = grouped_linear(torch.cat(list(latents), 1) if len(latents) > 1 else latents[0], self.glt)
        rows = hidden.reshape(1, -1, self.width, 1, 1)
        fixed = None if moments is None else moments[None]
        rows, used = task_norm(rows, self.hidden_weight[None], self.hidden_bias[None], fixed, activation="elu")
        hidden = rows.reshape(hidden.shape)
        if len(hidden) > 1 and all(latent.stride(0) == 0 for latent in latents) and not internals.transformed():
            hidden = _SameInEveryTask.apply(hidden)
        return hidden.split([latent.shape[1] for latent in latents], 1) if len(latents) > 1 else [hidden], used[0]

    def extra_repr(self) -> str:
        return f"tile={self.tile}, states={self.states}, latent={self.latent}"
