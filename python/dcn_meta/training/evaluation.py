"""Scoring a learner on numbered episodes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dcn_meta.data import Source
from dcn_meta.learners.base import Learner
from dcn_meta.training.world import World, split_evenly

_BATCH_VALUES = 2**17  # what a CPU keeps in cache
_DEVICE_BATCH_VALUES = 2**20  # on a GPU, a small batch costs its launches whatever its size
_BATCH_TASKS = 500


@dataclass(frozen=True)
class Score:
    """A mean over tasks, with 1.96 standard errors of it as the 95% interval.

    A task with a non-finite output is never dropped: its accuracy is 0, and its error is infinite.
    """

    metric: str
    """`accuracy`, from 0 to 1, or `mse`."""
    mean: float
    ci95: float
    episodes: int
    non_finite: int
    """How many tasks had such an output."""

    @staticmethod
    def of(scores: Tensor, classification: bool) -> Score:
        """From one score a task, NaN where the task's outputs were not finite."""
        failed = ~scores.isfinite()
        scores = scores.masked_fill(failed, 0.0 if classification else math.inf)
        ci95 = 1.96 * float(scores.std()) / math.sqrt(len(scores)) if len(scores) > 1 else math.nan
        return Score(
            "accuracy" if classification else "mse", float(scores.mean()), ci95, len(scores), int(failed.sum())
        )

    @property
    def merit(self) -> float:
        """The mean, signed so that more is better."""
        return self.mean if self.metric == "accuracy" else -self.mean

    def __str__(self) -> str:
        number = "{:.2%}" if self.metric == "accuracy" else "{:.4g}"
        text = f"{'accuracy' if self.metric == 'accuracy' else 'mean squared error'} {number.format(self.mean)}"
        if math.isfinite(self.ci95):
            text += " +/- " + ("{:.2%}" if self.metric == "accuracy" else "{:.2g}").format(self.ci95)
        text += f" over {self.episodes:,} tasks"
        return text + (f", {self.non_finite:,} of them not finite" if self.non_finite else "")


def task_scores(output: Tensor, target: Tensor) -> Tensor:
    """Each task's accuracy or mean squared error in float64, and NaN for a task with a non-finite output.

    They are computed on the host, since some devices have no float64.
    """
    output, target = output.cpu(), target.cpu()
    if output.shape[: None if target.is_floating_point() else -1] != target.shape:
        raise ValueError(
            f"cannot score outputs of shape {list(output.shape)} against targets of shape {list(target.shape)}: "
            "real targets need outputs of their own shape, and labels need a last axis of logits"
        )
    if target.is_floating_point():
        scores = (output.double() - target).square().flatten(1).mean(1)
    else:
        scores = (output.argmax(-1) == target).double().flatten(1).mean(1)
    return scores.where(output.isfinite().flatten(1).all(1), math.nan)


def answers(learner: Learner, source: Source, episodes: range, tasks: int | None) -> Iterator[tuple[Tensor, Tensor]]:
    """The learner's outputs in evaluation mode, and the query targets, a batch of episodes at a time."""
    values = source.ways * (source.shots + source.queries) * math.prod(source.input_shape)
    is_cpu = source.device.type == "cpu"
    tasks = tasks or max(1, min(_BATCH_TASKS, (_BATCH_VALUES if is_cpu else _DEVICE_BATCH_VALUES) // values))
    modes = {module: module.training for module in learner.modules()}
    learner.eval()
    try:
        for start in episodes[::tasks]:
            batch = source.batch(start, min(tasks, episodes.stop - start))
            with torch.no_grad():
                output = learner(batch.support_x, batch.support_y, batch.query_x)
            yield output, batch.query_y
    finally:
        for module, training in modes.items():
            module.training = training


def evaluate(
    learner: Learner, source: Source, episodes: int, *, tasks: int | None = None, world: World | None = None
) -> Score:
    """Score the first `episodes` of `source` in evaluation mode, `tasks` at a time.

    The ranks of a `world` each take a share. The learner is left as it was.
    """
    if episodes < 1:
        raise ValueError(f"episodes must be at least 1, not {episodes}")
    world = world or World(source.device)
    own = split_evenly(range(episodes), world.size)[world.rank]
    scores = torch.zeros(episodes, dtype=torch.float64)
    if own:
        scores[own.start : own.stop] = torch.cat([task_scores(*pair) for pair in answers(learner, source, own, tasks)])
    return Score.of(world.sum_(scores), source.classification)
