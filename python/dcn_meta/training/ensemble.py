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
    """The positions of the candidates to keep, which come in the order of training.

    The ensemble starts as the last candidate, or as the best if that beats it. The others are tried from the best down,
    and join if they beat the ensemble without them. Every candidate runs once, so they can be loaded one at a time.
    """
    outputs = []
    for candidate in candidates:
        output, target = map(torch.cat, zip(*answers(candidate, source, range(episodes), None), strict=True))
        outputs.append(output)

    def scores(*members: int) -> Tensor:
        return task_scores(_average([outputs[member] for member in members], source.classification), target)

    kind, last = source.classification, len(outputs) - 1
    ranking = sorted(range(last + 1), key=lambda member: (Score.of(scores(member), kind).merit, member), reverse=True)
    kept = [ranking[0] if _beats(scores(ranking[0]), scores(last), kind) else last]
    for member in ranking:
        if member not in kept and _beats(scores(*kept, member), scores(*kept), kind):
            kept.append(member)
    return kept


def _beats(new: Tensor, old: Tensor, classification: bool) -> bool:
    """Whether scores are better than others on the same tasks, by more than the 95% interval of their difference.

    A smaller gain is as a rule the luck of the validation tasks, and is lost on others.
    """
    if more_finite := int(new.isfinite().sum() - old.isfinite().sum()):
        return more_finite > 0
    gain = Score.of((new - old).nan_to_num(0, 0, 0), classification)
    return gain.merit > gain.ci95
