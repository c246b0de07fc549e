"""Going on with a run: taking its folder, and which settings it may change."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from dcn_meta.data import ClassArrays, ImageFolder, RegressionArrays, TaskSet
from dcn_meta.training.checkpoint import Checkpoint
from dcn_meta.training.folder import RunFolder
from dcn_meta.training.settings import DERIVED, FitSettings, Settings
from dcn_meta.training.settings_file import read_values
from dcn_meta.training.world import World

_FREE = (
    *("steps", "chunks", "snapshots", "val_episodes", "weights", "log_every", "save_seconds", "tensorboard"),
    *("device", "backend", "capture", "bfloat16", "data.path", "schedule."),
    *("optimizer.lr", "optimizer.rate_scale", "optimizer.weight_decay", "optimizer.clamp", "optimizer.clip_norm"),
)


def claim(folder: RunFolder, world: World, stack: ExitStack, resume: bool, overwrite: bool) -> Checkpoint | None:
    """The checkpoint to go on from, if there is one. A run in the folder is locked before it is read."""
    if resume and overwrite:
        raise ValueError("resume and overwrite contradict each other")
    is_run = world.any(world.is_writer and folder.holds_run())
    if is_run:
        world.on_writer(lambda: stack.enter_context(folder.lock()))
    if is_run and resume:
        return folder.read_checkpoint()
    world.on_writer(lambda: folder.check_unused(overwrite))
    return None


def resumed_settings[Kind: FitSettings](
    kind: type[Kind], folder: RunFolder, checkpoint: Checkpoint, chosen: Mapping[str, Any]
) -> Kind:
    """The run's settings file with `chosen` over it. Raises if that would make it another experiment."""
    if checkpoint.is_built_in != (kind is Settings):
        origin = "`dcn train`" if checkpoint.is_built_in else "dcn_meta.fit, on a learner of your own"
        raise ValueError(f"{folder.path} was started by {origin}, and can be resumed only in the same way")
    saved = kind.of(checkpoint.settings)
    settings = saved.replace({**(read_values(folder.settings) if folder.settings.exists() else {}), **chosen})
    old = saved.values()
    for name, value in settings.values().items():
        if value != old.get(name) and name not in DERIVED and not name.startswith(_FREE):
            raise ValueError(
                f"{folder.path} was trained with {name} = {json.dumps(old.get(name))}, so it cannot resume with "
                f"{json.dumps(value)}: leave that setting as it was, or start a new run"
            )
    if settings.steps < checkpoint.step:
        raise ValueError(f"{folder.path} has taken {checkpoint.step} steps, so it cannot end at step {settings.steps}")
    return settings


def split_digest(task_set: TaskSet) -> int | None:
    """A number that changes if a user's classes, or regression tasks, are divided among the splits in another way."""
    if not isinstance(task_set, ClassArrays | ImageFolder | RegressionArrays):
        return None
    split = task_set.tasks if isinstance(task_set, RegressionArrays) else task_set.classes
    return zlib.crc32(json.dumps(split, sort_keys=True).encode())
