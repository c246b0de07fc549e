"""`fit`: the one way in to the trainer."""

from __future__ import annotations

import os
from contextlib import ExitStack
from typing import Any

import dcn_kernels as dk
from dcn_meta.data import TaskSet
from dcn_meta.learners import Learner
from dcn_meta.training.folder import RunFolder
from dcn_meta.training.listeners import Listener, TensorBoard
from dcn_meta.training.progress import ProgressReport
from dcn_meta.training.resume import claim, resumed_settings
from dcn_meta.training.seeds import keeping_random_state
from dcn_meta.training.settings import FitSettings, check_names
from dcn_meta.training.trainer import Outcome, Trainer
from dcn_meta.training.world import join_world


def fit(
    learner: Learner,
    data: TaskSet,
    out: str | os.PathLike[str],
    *,
    resume: bool = False,
    overwrite: bool = False,
    stop_at: int | None = None,
    progress: bool = True,
    settings: FitSettings | None = None,
    **changes: Any,
) -> Outcome:
    """Meta-train `learner` in place, validating it and saving it in a run folder.

    Under `torchrun` every process calls it, and all start from the weights of rank 0. Ctrl-C or SIGTERM saves after
    the current step and raises SystemExit. A loss that is not finite raises FloatingPointError. The learner ends in
    training mode, with the last step's weights.

    Args:
        learner: Any `Learner`, on any module.
        data: Any `TaskSet`. It trains on the `train` split and validates on `val`.
        out: The run folder.
        resume: Go on with the run in `out`, if there is one. Settings that are not given stay as they were.
        overwrite: Replace the run in `out`.
        stop_at: Save and return after this step.
        progress: Show a bar and each validation on standard error.
        settings: All the settings at once, as `dcn train` passes them.
        changes: Any setting, by the last part of its name: `steps`, `tasks`, `ways`, `shots`, `queries`, `lr`,
            `clip_norm`, `warmup`, `seed`, `device`, `capture` and so on.
    """
    if not isinstance(learner, Learner):
        raise TypeError(f"fit takes a Learner, not a {type(learner).__name__}; wrap a network, as in MAML(net)")
    if not isinstance(data, TaskSet):
        raise TypeError(f"fit takes a TaskSet, such as Sinusoid() or ClassArrays(x, y), not a {type(data).__name__}")
    if stop_at is not None and stop_at < 1:
        raise ValueError(f"stop_at must be at least 1, not {stop_at}")
    names = {name.rpartition(".")[2]: name for name in FitSettings.names()}
    check_names(changes, list(names))
    chosen = (settings.values() if settings else {}) | {names[name]: value for name, value in changes.items()}
    if chosen.get("data.queries") is None:
        chosen.pop("data.queries", None)
    kind, folder = type(settings or FitSettings()), out if isinstance(out, RunFolder) else RunFolder(out)

    with ExitStack() as stack:
        start = claim(folder, join_world("cpu"), stack, resume, overwrite)
        run = resumed_settings(kind, folder, start, chosen) if start else kind.of(chosen)
        if settings is None and run.data.queries is None:  # the default can change with the data; the run must not
            run = run.replace({"data.queries": data.default_queries(run.data.shots)})
        home = next((str(p.device) for p in learner.parameters() if not p.is_cpu), "auto")
        world = join_world(home if run.device == "auto" else run.device)
        stack.enter_context(keeping_random_state(world.device))
        if run.backend != "auto":
            stack.enter_context(dk.use_backend(run.backend))
        listeners: list[Listener] = [TensorBoard(folder.tensorboard)] if run.tensorboard else []
        if progress:
            listeners.append(ProgressReport(run, learner, data, world))
        trainer = Trainer(learner, data, run, folder, world, start)
        return trainer.run(listeners if world.is_writer else [], overwrite, stop_at)
