"""What is checked before a run writes anything."""

from __future__ import annotations

import torch

from dcn_meta.data import Source
from dcn_meta.learners import Learner
from dcn_meta.training.evaluation import evaluate
from dcn_meta.training.settings import FitSettings
from dcn_meta.training.world import World


def check_settings(settings: FitSettings, learner: Learner, world: World) -> None:
    if settings.tasks < settings.chunks * world.size:
        ranks = f" in each of {world.size} processes" if world.size > 1 else ""
        raise ValueError(f"{settings.tasks} tasks are too few for {settings.chunks} chunks{ranks}")
    if settings.data.train_ways not in (None, settings.data.ways) and not learner.any_ways:
        raise ValueError(
            f"{type(learner).__name__} has an output for each class, so --train-ways {settings.data.train_ways} "
            f"cannot differ from --ways {settings.data.ways}; it can with lgm, proto or matching"
        )
    if max(settings.ensemble_steps, default=0) > settings.steps:
        raise ValueError(f"ensemble_steps has step {max(settings.ensemble_steps)}, but the run has {settings.steps}")
    for name, value in learner.state_dict().items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"a checkpoint holds only tensors, but the learner's {name!r} is a {type(value).__name__}")


def try_out(learner: Learner, source: Source, validation: Source | None, tasks: int) -> None:
    """Run the learner in both modes, and put its buffers back. An error is passed on as it is."""
    before = {name: buffer.clone() for name, buffer in learner.named_buffers()}
    try:
        learner.meta_loss(*source.batch(0, tasks).tensors())
        if validation is not None:
            evaluate(learner, validation, 1)
    finally:
        for name, buffer in learner.named_buffers():
            if name in before and buffer.shape == before[name].shape:
                buffer.detach().copy_(before[name])
