"""The interface that every learner has."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor, nn

from dcn_kernels.tasks import trees
from dcn_meta.learners.inputs import Tasks
from dcn_meta.learners.losses import Loss, default_loss, mean_loss


class Learner[State](nn.Module, ABC):
    """Learns a batch of tasks from their support sets. It keeps nothing of them: `adapt` returns all it learned."""

    any_ways: ClassVar[bool] = False
    """Whether a trained learner can take tasks with another number of classes."""

    def __init__(self, loss: Loss = default_loss) -> None:
        super().__init__()
        self.loss = loss

    @abstractmethod
    def adapt(self, support_x: Tasks, support_y: Tasks) -> State:
        """Learn T tasks from inputs `[T, N, ...]` and targets `[T, N, ...]`."""

    @abstractmethod
    def predict(self, state: State, query_x: Tasks) -> Tasks:
        """Answer queries `[T, Q, ...]` with logits `[T, Q, ways]`, or with regression outputs."""

    def forward(self, support_x: Tasks, support_y: Tasks, query_x: Tasks) -> Tasks:
        return self.predict(self.adapt(support_x, support_y), query_x)

    def meta_loss(self, support_x: Tasks, support_y: Tasks, query_x: Tasks, query_y: Tasks) -> Tensor:
        """The outer objective: the mean over tasks of the query loss, plus any penalty that the method has.

        It has a gradient only in training mode.
        """
        state = self.adapt(support_x, support_y)
        return self._penalized(self.mean_loss(self.predict(state, query_x), query_y), state)

    def mean_loss(self, output: Tasks, target: Tasks) -> Tensor:
        """The mean over tasks of each task's loss."""
        return mean_loss(self.loss, output, trees.as_tasks(target))

    def penalty(self, state: State) -> Tensor | None:
        """The method's regulariser, as a mean over tasks."""
        return None

    def _penalized(self, loss: Tensor, state: State) -> Tensor:
        penalty = self.penalty(state)
        return loss if penalty is None else loss + penalty

    def rate_parameters(self) -> list[nn.Parameter]:
        """The learned inner rates and decays, which an optimiser may want to train at a rate of their own."""
        return []

    def module(self, state: State, task: int = 0) -> nn.Module:
        """One task's predictor: a module from queries `[Q, ...]` to what `predict` answers in evaluation mode.

        It shares nothing with the learner, and `torch.export` turns it into a program that needs only torch.
        This default takes every tensor in the state to start with the task axis.
        """
        check_task(task, trees.count_tasks("the state", state) or 1)
        return _Predictor(self, trees.map_tensors(lambda x: x[task][None], state)).eval()


def check_task(task: int, tasks: int) -> None:
    if not isinstance(task, int) or not -tasks <= task < tasks:
        raise IndexError(f"the state has {tasks} tasks, so there is no task {task!r}")


class _Predictor(nn.Module):
    def __init__(self, learner: Learner, state: Any) -> None:
        super().__init__()
        self.learner, self._layout = copy.deepcopy(learner), trees.map_tensors(lambda x: x.new_empty(0), state)
        for index, x in enumerate(trees.tensors(state)):
            self.register_buffer(f"state{index}", x.detach().clone())

    def forward(self, x: Tensor) -> Any:
        state = trees.with_tensors(self._layout, self.buffers(recurse=False))
        return trees.select(self.learner.predict(state, x[None]), 0)
