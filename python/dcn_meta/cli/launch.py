"""From the options of `dcn train` to a run."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import typer

from dcn_meta.cli.options import backend_option, settings_of, with_absolute_path
from dcn_meta.cli.progress import ProgressReport
from dcn_meta.cli.terminal import note, say
from dcn_meta.training.folder import RunFolder
from dcn_meta.training.recipes import resolve
from dcn_meta.training.resume import resumed_settings
from dcn_meta.training.saved import SavedRun
from dcn_meta.training.settings import Values, read_values
from dcn_meta.training.trainer import Trainer
from dcn_meta.training.world import join_world, pick_device

_NAMED_MODELS = {f"{method}{depth}": (method, f"conv{depth}") for method in ("dcn", "leo") for depth in (4, 6)}


def launch(options: Mapping[str, Any]) -> None:
    folder, chosen = RunFolder(options["out"]), _chosen(options)
    start = original = None
    if options["resume"]:
        if options["overwrite"]:
            raise ValueError("--resume and --overwrite contradict each other")
        start = folder.read_checkpoint()
        settings = resumed_settings(folder, start, chosen)
    else:
        folder.check_unused(options["overwrite"])
        if options["with_val"]:
            original = SavedRun(options["with_val"], pick_device("cpu"))
            if original.folder.path.resolve() == folder.path.resolve():
                raise ValueError("--with-val needs another --out than the run that it repeats")
        settings = original.settings.replace(chosen) if original else resolve(chosen)

    with backend_option(settings.backend), join_world(settings.device) as world:
        if original:
            moved = {"data.path": settings.data.path}
            members = SavedRun(original.folder.path, world.device, moved).ensemble_steps()
            settings = settings.replace({"data.with_val": True, "ensemble_steps": members})
        if not (start or original or "tasks" in chosen):
            settings = settings.replace({"tasks": max(settings.tasks, settings.chunks * world.size)})
        trainer = Trainer(settings, folder, world, start, original.checkpoint.data if original else None)
        report = ProgressReport(trainer.settings, trainer.learner, world)
        outcome = trainer.run([report], options["overwrite"], options["stop_at"])
    if world.is_writer:
        report.summarise(outcome)
        if settings.weights == "best" and (best := folder.best_step()) not in (None, outcome.step):
            say(f"Step {best:,} validated best, so its weights are the ones that eval and predict use")
        path = shlex.quote(str(folder.path))
        if outcome.step < settings.steps:
            note(f"Saved at step {outcome.step:,}. Go on with: dcn train --resume --out {path}")
        else:
            note(f"Saved. Score it with: dcn eval {path}")
    if outcome.signal:
        raise typer.Exit(128 + outcome.signal)


def _chosen(options: Mapping[str, Any]) -> Values:
    """The settings that the user named: the file's, then the options over those, then `--set`."""
    chosen = read_values(Path(options["config"])) if options["config"] else {}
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
    return with_absolute_path(chosen)
