"""The snapshot ensemble: several moments of one run, each adapting on its own."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dcn_kernels.tasks.trees import TaskList
from dcn_meta.data import Source
from dcn_meta.learners.base import Learner
from dcn_meta.learners.inputs import Tasks
from dcn_meta.training.evaluation import Score, answers, task_scores


def _average(outputs: Sequence[Tensor], classification: bool) -> Tensor:
    stacked = torch.stack(list(outputs))
    return stacked.log_softmax(-1).logsumexp(0) - math.log(len(stacked)) if classification else stacked.mean(0)


class Ensemble(Learner[list[Any]]):
    """Predicts the logarithm of its members' mean probabilities, or for regression the mean of their outputs.

    Each member adapts on its own, and the state is a list of theirs.
    """

    def __init__(self, members: Iterable[Learner], classification: bool = True) -> None:
        super().__init__()
        members = list(members)
        if not members:
            raise ValueError("an ensemble needs at least one member")
        self.members: Any = nn.ModuleList(members)
        self.classification = classification
        self.any_ways = all(member.any_ways for member in members)  # type: ignore[misc]

    def adapt(self, support_x: Tasks, support_y: Tasks) -> list[Any]:
        return [member.adapt(support_x, support_y) for member in self.members]

    def predict(self, state: list[Any], query_x: Tasks) -> Tasks:
        outputs = [member.predict(own, query_x) for member, own in zip(self.members, state, strict=True)]
        if isinstance(outputs[0], list):
            return TaskList(_average(task, self.classification) for task in zip(*outputs, strict=True))
        return _average(outputs, self.classification)

    def module(self, state: list[Any], task: int = 0) -> nn.Module:
        modules = [member.module(own, task) for member, own in zip(self.members, state, strict=True)]
        return _Average(modules, self.classification).eval()


class _Average(nn.ModuleList):
    def __init__(self, members: list[nn.Module], classification: bool) -> None:
        super().__init__(members)
        self.classification = classification

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return _average([member(*args, **kwargs) for member in self], self.classification)


def choose_members(candidates: Iterable[Learner], source: Source, episodes: int) -> list[int]:
    """The positions of the candidates to keep, best first.

    They are ranked by their score on `source`; going down the ranking, each is kept unless it lowers the score of
    the ensemble. Every candidate runs once, so they can be loaded one at a time.
    """
    outputs = []
    for candidate in candidates:
        output, target = map(torch.cat, zip(*answers(candidate, source, range(episodes), None), strict=True))
        outputs.append(output)

    def merit(members: list[int]) -> float:
        average = _average([outputs[member] for member in members], source.classification)
        return Score.of(task_scores(average, target), source.classification).merit

    first, *rest = sorted(range(len(outputs)), key=lambda member: (merit([member]), member), reverse=True)
    kept, best = [first], merit([first])
    for member in rest:
        if (found := merit([*kept, member])) >= best and math.isfinite(found):
            kept, best = [*kept, member], found
    return kept
