"""The inner loop's step: `w <- w - lr * g - decay * w`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

Rates = Literal["fixed", "learned", "log"]
Update = Callable[[Sequence[Tensor], Sequence[Tensor | None]], list[Tensor]]


class UpdateRule(nn.Module):
    """Gradient descent with decay on per-task tensors.

    Args:
        shapes: For each tensor, the shape of its rates, which broadcasts against one task's value.
        lrs: Each tensor's rate, or its starting value.
        decay: The decay, or its starting value. A decay of 0 is never learned.
        rates: `fixed`; `learned`; or `log`, which learns the logarithm of the rate, so that it stays positive.
        clip: The largest norm of a task's gradient. The factor is a constant to the meta-gradient.
    """

    def __init__(
        self, shapes: Sequence[tuple[int, ...]], lrs: Sequence[float], decay: float, rates: Rates, clip: float | None
    ) -> None:
        super().__init__()
        if rates not in ("fixed", "learned", "log"):
            raise ValueError(f"rates must be 'fixed', 'learned' or 'log', not {rates!r}")
        for lr in lrs:
            if not (0 < lr < math.inf or (lr == 0 and rates != "log")):
                raise ValueError(f"the inner lr must be positive, got {lr}")
        if not 0 <= decay <= 1:
            raise ValueError(f"the inner decay must be from 0 to 1, got {decay}")
        if clip is not None and not clip > 0:
            raise ValueError(f"the inner clip must be positive, got {clip}")
        self.shapes, self.rates, self.clip = list(shapes), rates, clip
        self.sizes = [math.prod(shape) for shape in shapes]

        def learned(starts: list[float]) -> nn.Parameter:
            return nn.Parameter(
                torch.cat([torch.full((size,), start) for size, start in zip(self.sizes, starts, strict=True)])
            )

        starts, decays = [math.log(lr) if rates == "log" else float(lr) for lr in lrs], [float(decay)] * len(shapes)
        self.lr: Tensor | list[float] = starts if rates == "fixed" else learned(starts)
        self.decay: Tensor | list[float] = decays if rates == "fixed" or decay == 0 else learned(decays)

    def bind(self) -> Update:
        """The step under the present rates, from values and their gradients to new values."""
        lr = self.lr.exp() if isinstance(self.lr, Tensor) and self.rates == "log" else self.lr
        steps, keeps = self._per_tensor(lr, lambda rate: -rate), self._per_tensor(self.decay, lambda rate: 1 - rate)

        def update(values: Sequence[Tensor], grads: Sequence[Tensor | None]) -> list[Tensor]:
            return list(map(_step, values, self._clipped(grads), steps, keeps))

        return update

    def _per_tensor(self, rates: Tensor | list[float], change: Callable[[Any], Any]) -> list[Tensor | float]:
        if not isinstance(rates, Tensor):
            return list(map(change, rates))
        return [part.view(shape) for part, shape in zip(change(rates).split(self.sizes), self.shapes, strict=True)]

    def _clipped(self, grads: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        if self.clip is None:
            return grads
        norms = [
            torch.linalg.vector_norm(g.detach()[..., None], dim=[*range(1, g.dim() + 1)])
            for g in grads
            if g is not None
        ]
        factor = (self.clip / (torch.stack(norms).norm(dim=0) + 1e-6)).clamp(max=1)
        return [None if g is None else g * factor.view(-1, *[1] * (g.dim() - 1)) for g in grads]


def _step(value: Tensor, grad: Tensor | None, step: Tensor | float, keep: Tensor | float) -> Tensor:
    if grad is None:
        return value
    if isinstance(keep, Tensor) or keep != 1:
        value = value * keep
    return torch.addcmul(value, grad, step) if isinstance(step, Tensor) else torch.add(value, grad, alpha=step)
