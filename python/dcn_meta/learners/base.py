"""The interface that every learner has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Generic, TypeVar

import torch
import torch.nn.functional as fn
from torch import Tensor, nn

from dcn_kernels.ops.checks import check_tensor

State = TypeVar("State")
Loss = Callable[[Tensor, Tensor], Tensor]
"""Maps outputs `[B, ...]` and targets `[B, ...]` to their mean loss, as `torch.nn.functional`'s losses do."""


def default_loss(output: Tensor, target: Tensor) -> Tensor:
    """Cross-entropy for integer targets, mean squared error for real ones."""
    if not target.is_floating_point():
        return _cross_entropy(output, target)
    if target.shape != output.shape:
        raise ValueError(
            f"real-valued targets need the outputs' shape per sample, {tuple(output.shape[1:])}, "
            f"not {tuple(target.shape[1:])}; class labels must be integers"
        )
    return fn.mse_loss(output, target)


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    if logits.dim() < 2 or labels.shape[1:] != logits.shape[2:]:
        raise ValueError(
            f"integer targets are class labels, of shape {tuple(logits.shape[2:])} per sample for outputs of shape "
            f"{tuple(logits.shape[1:])}, not {tuple(labels.shape[1:])}; regression targets must be floating point"
        )
    try:
        return fn.cross_entropy(logits, labels.long(), ignore_index=-(2**63))  # torch would skip labels of -100
    except IndexError as error:
        ways = logits.shape[1]
        raise ValueError(
            f"labels must be from 0 to {ways - 1} for {ways} outputs, got {int(labels.min())} to {int(labels.max())}; "
            "number the classes afresh in each task"
        ) from error


def check_samples(name: str, x: Tensor, tasks: int | None = None) -> None:
    """Raise unless `x` is `[T, N, ...]` with at least one task and one sample."""
    check_tensor(name, x)
    if x.dim() < 3 or 0 in x.shape[:2]:
        raise ValueError(f"{name} must be [tasks, samples, ...] and not empty, got shape {tuple(x.shape)}")
    if tasks is not None and len(x) != tasks:
        raise ValueError(f"{name} has {len(x)} tasks, but the state was adapted to {tasks}")


def check_support(support_x: Tensor, support_y: Tensor) -> None:
    """Raise unless every support sample has a target."""
    check_samples("support_x", support_x)
    check_tensor("support_y", support_y)
    if support_y.shape[:2] != support_x.shape[:2]:
        raise ValueError(
            f"support_y must start with support_x's [tasks, samples] = {list(support_x.shape[:2])}, "
            f"got shape {tuple(support_y.shape)}"
        )


class Learner(nn.Module, ABC, Generic[State]):
    """Learns a batch of tasks from their support sets. It keeps nothing of them: `adapt` returns all it learned."""

    any_ways: ClassVar[bool] = False
    """Whether a trained learner can take tasks with another number of classes."""

    def __init__(self, loss: Loss = default_loss) -> None:
        super().__init__()
        self.loss = loss

    @abstractmethod
    def adapt(self, support_x: Tensor, support_y: Tensor) -> State:
        """Learn T tasks from inputs `[T, N, ...]` and targets `[T, N, ...]`."""

    @abstractmethod
    def predict(self, state: State, query_x: Tensor) -> Tensor:
        """Answer queries `[T, Q, ...]` with logits `[T, Q, ways]`, or with regression outputs."""

    def forward(self, support_x: Tensor, support_y: Tensor, query_x: Tensor) -> Tensor:
        return self.predict(self.adapt(support_x, support_y), query_x)

    def meta_loss(self, support_x: Tensor, support_y: Tensor, query_x: Tensor, query_y: Tensor) -> Tensor:
        """The outer objective: the mean over tasks of the query loss, plus any penalty that the method has.

        It has a gradient only in training mode.
        """
        state = self.adapt(support_x, support_y)
        loss = self.mean_loss(self.predict(state, query_x), query_y)
        penalty = self.penalty(state)
        return loss if penalty is None else loss + penalty

    def mean_loss(self, output: Tensor, target: Tensor) -> Tensor:
        """The mean over tasks of each task's loss, for outputs and targets `[T, N, ...]`."""
        if target.shape[:2] != output.shape[:2]:
            raise ValueError(
                f"targets must start with [tasks, samples] = {list(output.shape[:2])}, got {list(target.shape)}"
            )
        if self.loss is default_loss:
            return default_loss(output.flatten(0, 1), target.flatten(0, 1))
        # Class weights or ignored targets make a loss over all tasks at once differ from the mean of theirs.
        return torch.stack([self.loss(*task) for task in zip(output, target, strict=True)]).mean()

    def penalty(self, state: State) -> Tensor | None:
        """The method's regulariser, as a mean over tasks."""
        return None

    def rate_parameters(self) -> list[nn.Parameter]:
        """The learned inner rates and decays, which an optimiser may want to train at a rate of their own."""
        return []
