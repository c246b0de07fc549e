"""Reading a run back: its learner, its snapshots and its episodes."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from dcn_meta import models
from dcn_meta.data import Preprocess, Source, TaskSet
from dcn_meta.data.layouts import split_folders
from dcn_meta.learners.base import Learner
from dcn_meta.training import datasets
from dcn_meta.training.checkpoint import Checkpoint
from dcn_meta.training.ensemble import Ensemble, choose_members
from dcn_meta.training.folder import RunFolder
from dcn_meta.training.settings import DataSettings, Settings

_CHOICE_EPISODES = 1000
_log = logging.getLogger(__name__)


def load(
    run: str | os.PathLike[str],
    learner: Learner | None = None,
    *,
    snapshot: int | str | None = None,
    device: torch.device | str | None = None,
) -> Learner:
    """The learner of a run folder, in evaluation mode, ready to `adapt` and `predict`.

    Args:
        run: The folder that `fit` or `dcn train` wrote. The data it trained on is not needed.
        learner: A learner like the one given to `fit`, which takes the weights. A run of `dcn train` needs none.
        snapshot: A snapshot's step, `"best"` in validation, or `"last"`. None follows the run's `weights` setting.
        device: Where the learner goes, wherever it trained. None leaves `learner` where it is, or means the CPU.
    """
    if learner is None:
        saved = SavedRun(run, torch.device("cpu" if device is None else device))
        return saved.learner(saved.find_snapshot(snapshot))
    weights = SavedWeights(run)
    load_weights(learner, weights.read(weights.find_snapshot(snapshot)), weights.folder)
    return learner.to(device).eval()


def load_weights(learner: Learner, checkpoint: Checkpoint, folder: RunFolder) -> None:
    """Raises, and changes nothing, unless the learner has the checkpoint's tensors."""
    own, stored = ({name: x.shape for name, x in state.items()} for state in (learner.state_dict(), checkpoint.learner))
    for name in sorted(own.keys() | stored.keys()):
        if own.get(name) != stored.get(name):
            here, there = (list(shapes[name]) if name in shapes else "absent" for shapes in (own, stored))
            raise ValueError(f"{folder.path} trained another learner: {name!r} is {there} there, and {here} here")
    learner.load_state_dict(checkpoint.learner)


def check_data_path(settings: DataSettings) -> None:
    if settings.path is not None and not Path(settings.path).exists():
        raise FileNotFoundError(f"the run's data is not at {settings.path}: say where it is with --data")


class SavedWeights:
    """The weights in any run folder."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.folder = RunFolder(path)
        self.checkpoint = self.folder.read_checkpoint()
        if not self.checkpoint.optimizer:
            _log.warning(
                f"warning: {self.folder.checkpoint} is damaged or missing, so the run ends with its snapshot of "
                f"step {self.checkpoint.step:,}"
            )

    def snapshot_steps(self) -> list[int]:
        return [step for step in self.folder.snapshot_steps() if step <= self.checkpoint.step]

    def read(self, step: int | None = None) -> Checkpoint:
        """The latest weights, or those of a snapshot."""
        if self.checkpoint.step == 0:
            raise ValueError(f"{self.folder.path} has no trained weights: it has not reached its first save")
        if step is None or step == self.checkpoint.step:
            return self.checkpoint
        if step not in self.snapshot_steps():
            raise ValueError(f"{self.folder.path} has no snapshot of step {step}; it has {self.snapshot_steps()}")
        return Checkpoint.read(self.folder.snapshot(step))

    def find_snapshot(self, name: int | str | None = None) -> int | None:
        """The step that a number, `best` or `last` stands for, or the run's own choice. None is the latest weights."""
        if name is None:
            return self._best_step() if self.checkpoint.settings["weights"] == "best" else None
        if name == "last":
            return None
        if name == "best":
            if (step := self._best_step()) is None:
                raise ValueError(f"{self.folder.path} has no validated snapshots, so none is the best")
            return step
        if not str(name).isdecimal():
            raise ValueError(f"a snapshot is a step's number, 'best' or 'last', not {name!r}")
        return int(name)

    def _best_step(self) -> int | None:
        folder, last = self.folder, self.checkpoint.step
        step = folder.best_step(last)
        if last and not folder.read_metrics(last):
            cause = f"{folder.metrics} is missing or empty, so the best snapshot is unknown"
        elif step not in (None, last, *self.snapshot_steps()):
            cause = f"{folder.snapshot(step or 0)}, which validated best, is missing"
        else:
            return step
        raise FileNotFoundError(f"{cause}: restore it, or take the latest weights with --snapshot last")


class SavedRun(SavedWeights):
    """A run of `dcn train`, opened for use. `changes` are to settings that the weights do not depend on."""

    def __init__(
        self, path: str | os.PathLike[str], device: torch.device, changes: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(path)
        if not self.checkpoint.is_built_in:
            raise ValueError(
                f"{self.folder.path} trained a learner of your own: open it in Python, with dcn_meta.load(run, learner)"
            )
        self.device = device
        self.settings = Settings.of({**self.checkpoint.settings, **(changes or {})})

    @property
    def preprocess(self) -> Preprocess | None:
        fields = self.checkpoint.data["preprocess"]
        return Preprocess(**fields) if fields else None

    @cached_property
    def task_set(self) -> TaskSet:
        """The data, to score the run on. That needs no training class, so one may have been renamed or removed."""
        settings, memory = self.settings.data, self.checkpoint.data
        check_data_path(settings)
        if settings.path and (classes := memory.get("classes")):
            present = split_folders(Path(settings.path))[0]
            memory = {**memory, "classes": {**classes, "train": [name for name in classes["train"] if name in present]}}
        return datasets.open_data(settings, self.device, memory)

    def episodes(self, split: str, seed: int = 0) -> Source:
        return datasets.episodes(self.task_set, self.settings.data, split, self.device, seed)

    def learner(self, step: int | None = None) -> Learner:
        """With the latest weights, or those of a snapshot."""
        checkpoint = self.read(step)
        with torch.random.fork_rng(devices=[]):
            learner = models.build_learner(self.settings.learner)
        load_weights(learner, checkpoint, self.folder)
        return learner.to(self.device).eval()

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
        steps = self.snapshot_steps()
        if not steps:
            raise ValueError(f"{self.folder.path} has no snapshots yet")
        kept = choose_members(map(self.learner, steps), self.episodes("val"), _CHOICE_EPISODES)
        return sorted(steps[member] for member in kept)

    def ensemble(self, steps: list[int]) -> Ensemble:
        return Ensemble(map(self.learner, steps), self.task_set.classification).eval()
