"""Reading a run back: its learner, its snapshots and its episodes."""

from __future__ import annotations

import os
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch

from dcn_meta import models
from dcn_meta.data import Preprocess, Source, TaskSet
from dcn_meta.learners.base import Learner
from dcn_meta.training import datasets
from dcn_meta.training.ensemble import Ensemble, choose_members
from dcn_meta.training.folder import RunFolder
from dcn_meta.training.settings import from_values

_CHOICE_EPISODES = 1000


def load(
    run: str | os.PathLike[str], *, snapshot: int | str | None = None, device: torch.device | str = "cpu"
) -> Learner:
    """The learner of a run folder, in evaluation mode, ready to `adapt` and `predict`.

    Args:
        run: The folder that `dcn train --out` wrote. The data it trained on is not needed.
        snapshot: A snapshot's step, `"best"` in validation, or `"last"`. None follows the run's `weights` setting.
        device: Where the learner goes, wherever it trained.
    """
    saved = SavedRun(run, torch.device(device))
    return saved.learner(saved.find_snapshot(snapshot))


class SavedRun:
    """A run folder, opened for use. `changes` are to settings that the weights do not depend on."""

    def __init__(
        self, path: str | os.PathLike[str], device: torch.device, changes: Mapping[str, Any] | None = None
    ) -> None:
        self.folder = RunFolder(path)
        self.device = device
        self.checkpoint = self.folder.read_checkpoint()
        self.settings = from_values({**self.checkpoint.settings, **(changes or {})})

    @property
    def preprocess(self) -> Preprocess | None:
        fields = self.checkpoint.data["preprocess"]
        return Preprocess(**fields) if fields else None

    @cached_property
    def task_set(self) -> TaskSet:
        return datasets.open_data(self.settings.data, self.device, self.checkpoint.data)

    def episodes(self, split: str, seed: int = 0) -> Source:
        return datasets.episodes(self.task_set, self.settings.data, split, self.device, seed)

    def learner(self, step: int | None = None) -> Learner:
        """With the latest weights, or those of a snapshot."""
        checkpoint = self.checkpoint if step is None else self.folder.read_checkpoint(step)
        with torch.random.fork_rng(devices=[]):
            learner = models.build_learner(self.settings.learner)
        learner.load_state_dict(checkpoint.learner)
        return learner.to(self.device).eval()

    def find_snapshot(self, name: int | str | None = None) -> int | None:
        """The step that a number, `best` or `last` stands for, or the run's own choice. None is the latest weights."""
        if name is None:
            return self.folder.best_step() if self.settings.weights == "best" else None
        if name == "last":
            return None
        if name == "best":
            if (step := self.folder.best_step()) is None:
                raise ValueError(f"{self.folder.path} has no validated snapshots, so none is the best")
            return step
        if not str(name).isdecimal():
            raise ValueError(f"a snapshot is a step's number, 'best' or 'last', not {name!r}")
        return int(name)

    def check_ways(self, learner: Learner, ways: int) -> None:
        spec = self.settings.learner
        if ways != spec.outputs and not learner.any_ways:
            raise ValueError(
                f"this {spec.method} run tells exactly {spec.outputs} classes apart, not {ways}: "
                f"train with --ways {ways}, or with --method proto, which takes any number"
            )

    def ensemble_steps(self) -> list[int]:
        """The snapshots that make the ensemble, chosen on validation episodes unless the settings name them."""
        if self.settings.ensemble_steps:
            return list(self.settings.ensemble_steps)
        if self.settings.data.with_val:
            raise ValueError(f"{self.folder.path} trained on its validation classes, so they cannot choose an ensemble")
        steps = self.folder.snapshot_steps()
        if not steps:
            raise ValueError(f"{self.folder.path} has no snapshots yet")
        kept = choose_members(map(self.learner, steps), self.episodes("val"), _CHOICE_EPISODES)
        return sorted(steps[member] for member in kept)

    def ensemble(self, steps: list[int]) -> Ensemble:
        return Ensemble(map(self.learner, steps), self.task_set.classification).eval()
