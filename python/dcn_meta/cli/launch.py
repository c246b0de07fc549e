"""From the options of `dcn train` to a call of `fit`."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import typer

from dcn_meta import models
from dcn_meta.cli.options import backend_option, settings_of, with_absolute_paths
from dcn_meta.cli.terminal import note, say
from dcn_meta.data import TaskSet
from dcn_meta.data.pool import ClassSource
from dcn_meta.models.methods.base import Values
from dcn_meta.training import datasets
from dcn_meta.training.fitting import fit
from dcn_meta.training.folder import RunFolder
from dcn_meta.training.recipes import resolve, steps_for
from dcn_meta.training.resume import claim, resumed_settings
from dcn_meta.training.saved import SavedRun, check_data_path
from dcn_meta.training.settings import Settings
from dcn_meta.training.settings_file import read_values
from dcn_meta.training.trainer import Interrupted, Outcome
from dcn_meta.training.warm_start import start_from
from dcn_meta.training.world import join_world

_NAMED_MODELS = {f"{method}{depth}": (method, f"conv{depth}") for method in ("dcn", "leo") for depth in (4, 6)}


def launch(options: Mapping[str, Any]) -> None:
    folder, chosen = RunFolder(options["out"]), _chosen(options)
    resume, overwrite = options["resume"], options["overwrite"]
    with ExitStack() as stack:
        ranks, memory = join_world("cpu"), None
        if start := claim(folder, ranks, stack, resume, overwrite):
            settings, memory = resumed_settings(Settings, folder, start, chosen), start.data
            check_data_path(settings.data)
        elif resume:
            raise FileNotFoundError(f"{folder.path} is not a run folder: it has no {folder.checkpoint.name}")
        elif options["with_val"]:
            settings, memory = _with_validation_classes(options["with_val"], folder, chosen)
        else:
            settings = resolve(chosen)
            if "tasks" not in chosen:
                settings = settings.replace({"tasks": max(settings.tasks, settings.chunks * ranks.size)})

        stack.enter_context(backend_option(settings.backend))
        task_set = datasets.open_data(settings.data, join_world(settings.device).device, memory)
        settings = _fitted_to(task_set, settings, has_steps=bool(memory) or "steps" in chosen)
        torch.manual_seed(settings.seed)
        learner = models.build_learner(settings.learner)
        if settings.init and not start:
            start_from(settings.init, learner, settings.data, task_set)
        run = {"resume": resume, "overwrite": overwrite, "stop_at": options["stop_at"]}
        try:
            outcome, status = fit(learner, task_set, folder, settings=settings, **run), 0
        except Interrupted as stop:
            outcome, status = stop.outcome, stop.status
        if ranks.is_writer:
            _summarise(outcome, settings, folder)
    if status:
        raise typer.Exit(status)


def _with_validation_classes(run: Path, folder: RunFolder, chosen: Values) -> tuple[Settings, dict[str, Any]]:
    """The settings that repeat `run` and keep the snapshots of its ensemble, and its memory of the data."""
    original = SavedRun(run, torch.device("cpu"))
    if original.folder.path.resolve() == folder.path.resolve():
        raise ValueError("--with-val needs another --out than the run that it repeats")
    settings = original.settings.replace(chosen)
    original.device = join_world(settings.device).device
    original.settings = original.settings.replace({"data.path": settings.data.path})
    with backend_option(settings.backend):
        members = original.ensemble_steps()
    return settings.replace({"data.with_val": True, "ensemble_steps": members}), original.checkpoint.data


def _fitted_to(task_set: TaskSet, settings: Settings, has_steps: bool) -> Settings:
    """With what follows from the data. A run that could not be scored on test tasks is refused now."""
    data, spec = settings.data, settings.learner
    if not (task_set.classification or spec.config.regresses):
        raise ValueError(f"{spec.method} only classifies: for regression use --method dcn or maml")
    splits = ("trainval" if data.with_val else "train", "test")
    train, test = (datasets.episodes(task_set, data, split, torch.device("cpu")) for split in splits)
    found: Values = {"learner.input_shape": train.input_shape, "learner.outputs": train.outputs}
    if spec.network == "wide" and isinstance(train, ClassSource):
        found["learner.classes"] = train.class_count
        found["steps"] = settings.steps if has_steps else steps_for(settings, train.sample_count)
    if data.name == "folder":
        found["data.queries"] = test.queries  # by default they depend on the smallest class, which may change
    return settings.replace(found)


def _summarise(outcome: Outcome, settings: Settings, folder: RunFolder) -> None:
    if outcome.initial_score:
        say(f"Before training: validation {outcome.initial_score}")
    score = f": validation {outcome.score}" if outcome.score else ""
    say(f"After {outcome.step:,} steps ({outcome.seconds:.1f} s){score}")
    if settings.weights == "best" and (best := folder.best_step(outcome.step)) not in (None, outcome.step):
        say(f"Step {best:,} validated best, so its weights are the ones that eval and predict use")
    path = shlex.quote(str(folder.path))
    if outcome.step < settings.steps:
        note(f"Saved at step {outcome.step:,}. Go on with: dcn train --resume --out {path}")
    else:
        note(f"Saved. Score it with: dcn eval {path}")


def _chosen(options: Mapping[str, Any]) -> Values:
    """The settings that the user named: the file's, then the options over those, then `--set`."""
    chosen: Values = {}
    if model := options["model"]:
        method, chosen["learner.network"] = _NAMED_MODELS.get(model, (None, model))
        if method:
            chosen["learner.method"] = method
    chosen |= settings_of(options)
    for assignment in options["assignments"] or ():
        name, equals, text = assignment.partition("=")
        if not equals:
            raise ValueError(f"--set takes NAME=VALUE, not {assignment!r}")
        try:
            chosen[name.strip()] = json.loads(text)
        except json.JSONDecodeError:
            chosen[name.strip()] = text
    if options["config"]:
        chosen = read_values(Path(options["config"]), chosen.get("learner.method")) | chosen
    return with_absolute_paths(chosen)
