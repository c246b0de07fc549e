"""Which settings a run may change when it goes on."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from dcn_meta.training.checkpoint import Checkpoint
from dcn_meta.training.folder import RunFolder
from dcn_meta.training.settings import DERIVED, Settings, from_values, read_values

_FREE = (
    *("steps", "chunks", "snapshots", "val_episodes", "weights", "log_every", "save_seconds", "tensorboard"),
    *("device", "backend", "capture", "bfloat16", "data.path", "schedule."),
    *("optimizer.lr", "optimizer.rate_scale", "optimizer.weight_decay", "optimizer.clamp", "optimizer.clip_norm"),
)


def resumed_settings(folder: RunFolder, checkpoint: Checkpoint, chosen: Mapping[str, Any]) -> Settings:
    """The run's settings file with `chosen` over it. Raises if that would make it another experiment."""
    saved = from_values(checkpoint.settings)
    settings = saved.replace({**(read_values(folder.settings) if folder.settings.exists() else {}), **chosen})
    old = saved.values()
    for name, value in settings.values().items():
        if value != old[name] and name not in DERIVED and not name.startswith(_FREE):
            raise ValueError(
                f"{folder.path} was trained with {name} = {json.dumps(old[name])}, so it cannot resume with "
                f"{json.dumps(value)}: leave that setting as it was, or start a new run"
            )
    if settings.steps < checkpoint.step:
        raise ValueError(
            f"{folder.path} has taken {checkpoint.step} steps, which is more than --steps {settings.steps}"
        )
    return settings
