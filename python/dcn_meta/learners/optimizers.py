"""The inner loop's optimisers. Each takes the steps of its namesake in `torch.optim`, and can be differentiated."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

Memory = tuple[Tensor, ...]
"""What an optimiser keeps of one tensor's earlier gradients. It is empty before the first step."""


def _check_share(name: str, value: float) -> None:
    if not 0 <= value < 1:
        raise ValueError(f"{name} must be at least 0 and below 1, got {value}")


@dataclass(frozen=True)
class SGD:
    momentum: float = 0.0

    def __post_init__(self) -> None:
        _check_share("momentum", self.momentum)

    def direction(self, grad: Tensor, memory: Memory, step: int) -> tuple[Tensor, Memory]:
        """What the learning rate multiplies at `step`, which counts from 0, and the new memory."""
        if not self.momentum:
            return grad, ()
        velocity = torch.add(grad, memory[0], alpha=self.momentum) if memory else grad
        return velocity, (velocity,)


@dataclass(frozen=True)
class Adam:
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def __post_init__(self) -> None:
        for beta in self.betas:
            _check_share("each of betas", beta)
        if not self.eps > 0:
            raise ValueError(f"eps must be positive, got {self.eps}")

    def direction(self, grad: Tensor, memory: Memory, step: int) -> tuple[Tensor, Memory]:
        first, second = self.betas
        mean, square = grad * (1 - first), grad.square() * (1 - second)
        if memory:
            mean, square = torch.add(mean, memory[0], alpha=first), torch.add(square, memory[1], alpha=second)
        is_zero = square < torch.finfo(square.dtype).tiny  # where the root's slope is infinite
        root = (square.masked_fill(is_zero, 1) / (1 - second ** (step + 1))).sqrt().masked_fill(is_zero, 0)
        return mean / (1 - first ** (step + 1)) / (root + self.eps), (mean, square)


Optimizer = SGD | Adam

_NAMED: dict[str, Optimizer] = {"sgd": SGD(), "momentum": SGD(0.9), "adam": Adam()}


def find_optimizer(optimizer: str | Optimizer) -> Optimizer:
    if isinstance(optimizer, Optimizer):
        return optimizer
    if not isinstance(optimizer, str) or optimizer not in _NAMED:
        raise ValueError(
            f"optimizer must be 'sgd', 'momentum', 'adam', or an SGD or Adam of dcn_meta.learners, not {optimizer!r}"
        )
    return _NAMED[optimizer]
