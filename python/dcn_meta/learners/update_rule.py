"""The inner loop's step: `w <- w - lr * g - decay * w`, where an optimiser may put its own direction for `g`."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dcn_kernels import backends
from dcn_meta.learners.optimizers import Memory, Optimizer

Rates = Literal["fixed", "learned", "log"]
Values = dict[str, Tensor]
Update = Callable[[Values, Mapping[str, Tensor | None], dict[str, Memory], int], tuple[Values, dict[str, Memory]]]
"""From values, their gradients, the optimiser's memory and the step's number, to new values and memory."""


class UpdateRule(nn.Module):
    """Gradient descent with decay on per-task tensors.

    Args:
        shapes: For each tensor, the shape of its learned rates, which broadcasts against one task's value.
        lr: The learning rate, or its starting value. A tensor is used as it is.
        own_lr: The same for tensors that do not take `lr`.
        decay: The decay, or its starting value. A decay of 0 is never learned.
        rates: `fixed`; `learned`; or `log`, which learns the logarithm of the rate, so that it stays positive.
        steps: How many steps learn rates of their own, if any do. Later steps use the last ones.
        clip: The largest norm of a task's gradient. The factor is a constant to the meta-gradient.
    """

    lr: Tensor | None
    """The learned rates, if they are learned: those of all the tensors in a row, and a row for each step."""
    decay: Tensor | float

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        lr: float | Tensor,
        own_lr: Mapping[str, float],
        decay: float,
        rates: Rates,
        steps: int | None,
        clip: float | None,
        optimizer: Optimizer,
    ) -> None:
        super().__init__()
        if rates not in ("fixed", "learned", "log"):
            raise ValueError(f"rates must be 'fixed', 'learned' or 'log', not {rates!r}")
        if unknown := own_lr.keys() - shapes.keys():
            raise ValueError(f"own_lr names {min(unknown)!r}, which is not adapted")
        if not 0 <= decay <= 1:
            raise ValueError(f"the inner decay must be from 0 to 1, got {decay}")
        if clip is not None and not clip > 0:
            raise ValueError(f"the inner clip must be positive, got {clip}")
        self.shapes, self.own_lr, self.rates, self.clip, self.optimizer = (
            dict(shapes),
            dict(own_lr),
            rates,
            clip,
            optimizer,
        )
        self.sizes = [math.prod(shape) for shape in shapes.values()]
        size = (sum(self.sizes),) if steps is None else (steps, sum(self.sizes))
        self.lr = None if rates == "fixed" else nn.Parameter(torch.empty(size))
        self.decay = decay if rates == "fixed" or decay == 0 else nn.Parameter(torch.full(size, float(decay)))
        self.set_lr(lr)

    def set_lr(self, lr: float | Tensor) -> None:
        """Learned rates start again from it."""
        if isinstance(lr, Tensor) and (lr.numel() != 1 or self.lr is not None):
            raise ValueError("a tensor as the inner lr must have one element, and goes with rates='fixed' only")
        for each in (lr, *self.own_lr.values()):
            if not isinstance(each, Tensor) and not (0 < each < math.inf or (each == 0 and self.rates != "log")):
                raise ValueError(f"the inner lr must be positive, got {each}")
        if hasattr(self, "base_lr"):
            del self.base_lr
        self.base_lr: Any = lr
        if self.lr is not None:
            for name, part in zip(self.shapes, self.lr.detach().split(self.sizes, -1), strict=True):
                start = self.own_lr.get(name, self.base_lr)
                part.fill_(math.log(start) if self.rates == "log" else start)

    def forward(self, names: Collection[str]) -> Update:
        """The step for these tensors, under the present rates."""
        if self.lr is None:
            base = -(self.base_lr.reshape(()) if isinstance(self.base_lr, Tensor) else self.base_lr)
            steps = [{name: -self.own_lr[name] if name in self.own_lr else base for name in names}]
        elif self.shapes.keys() != set(names):
            raise ValueError(
                f"the rates were learned for other tensors than are now adapted, such as "
                f"{min(self.shapes.keys() ^ set(names))!r}; make a new learner"
            )
        else:
            steps = self._by_step(-(self.lr.exp() if self.rates == "log" else self.lr))
        keep = 1 - self.decay
        keeps: Any = self._by_step(keep) if isinstance(keep, Tensor) else [dict.fromkeys(names, keep)]

        def update(
            values: Values, grads: Any, memory: dict[str, Memory], step: int
        ) -> tuple[Values, dict[str, Memory]]:
            values, memory = dict(values), dict(memory)
            rates, kept = (rows[min(step, len(rows) - 1)] for rows in (steps, keeps))
            for name, grad in self._clipped({name: g for name, g in grads.items() if g is not None}).items():
                direction, memory[name] = self.optimizer.direction(grad, memory.get(name, ()), step)
                values[name] = _step(values[name], direction, rates[name], kept[name])
            return values, memory

        return update

    def _by_step(self, rates: Tensor) -> list[dict[str, Any]]:
        return [
            {
                name: part.view(shape)
                for (name, shape), part in zip(self.shapes.items(), row.split(self.sizes), strict=True)
            }
            for row in (rates.unbind() if rates.dim() == 2 else [rates])
        ]

    def _clipped(self, grads: Values) -> Values:
        if self.clip is None or not grads:
            return grads
        norms = [torch.linalg.vector_norm(g.detach()[..., None], dim=[*range(1, g.dim() + 1)]) for g in grads.values()]
        factor = (self.clip / (torch.stack(norms).norm(dim=0) + 1e-6)).clamp(max=1)
        return {name: g * factor.view(-1, *[1] * (g.dim() - 1)) for name, g in grads.items()}


def _step(value: Tensor, direction: Tensor, step: Tensor | float, keep: Tensor | float) -> Tensor:
    if isinstance(keep, Tensor) or keep != 1:
        value = value * keep
    if not isinstance(step, Tensor):
        return torch.add(value, direction, alpha=step)
    if step.requires_grad and backends.choose(value) == "triton":  # with their derivatives, these are fewer launches
        return value + direction * step
    return torch.addcmul(value, direction, step)
