"""From a run's data settings to its episodes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from dcn_meta import data
from dcn_meta.training.settings import DataSettings, EpisodeSettings


def open_data(settings: DataSettings, device: torch.device, memory: Mapping[str, Any] | None = None) -> data.TaskSet:
    """The data set. With a run's `memory` of it, images are read and split as then, whatever has been added since."""
    name, path = settings.name, settings.path
    if settings.backbone and name != "folder":
        raise ValueError(f"--backbone works with `dcn train folder`, not with {name}")
    if name == "sinusoid" or name in data.SYNTHETIC:
        if path is not None:
            raise ValueError(f"{name} tasks are generated, so they take no --data")
        return data.Sinusoid() if name == "sinusoid" else data.Synthetic(name)
    if name == "omniglot":
        return data.Omniglot(
            path,
            settings.split,
            settings.turn_test,
            settings.shift,
            settings.within_alphabet,
            mirror=settings.mirror,
            alphabet_share=settings.alphabet_share,
            distort=settings.distort,
            resolution=settings.resolution,
        )
    if path is None:
        raise ValueError(f"{name} needs --data, the folder that holds its images")
    memory = memory or {}
    preprocess = data.Preprocess(**memory["preprocess"]) if memory.get("preprocess") else None
    if name == "miniimagenet":
        return data.MiniImageNet(path, augment=settings.augment, preprocess=preprocess)
    return data.ImageFolder(
        path,
        size=settings.size,
        backbone=settings.backbone,
        augment=settings.augment,
        classes=memory.get("classes"),
        min_classes=settings.ways,
        device=device,
        min_images=settings.shots + max(settings.queries or 1, settings.train_queries or 1),
        preprocess=preprocess,
        rotate=settings.rotate,
    )


def remember(task_set: data.TaskSet) -> dict[str, Any]:
    """What a checkpoint keeps of the data."""
    return {
        "preprocess": dataclasses.asdict(task_set.preprocess) if task_set.preprocess else None,
        "classes": task_set.classes if isinstance(task_set, data.ImageFolder) else None,
    }


def episodes(
    task_set: data.TaskSet, settings: EpisodeSettings, split: str, device: torch.device, seed: int = 0
) -> data.Source:
    ways, queries = settings.ways, settings.queries
    if split in ("train", "trainval"):
        ways, queries = settings.train_ways or ways, settings.train_queries or queries
    return task_set.episodes(split, ways=ways, shots=settings.shots, queries=queries, seed=seed).to(device)
