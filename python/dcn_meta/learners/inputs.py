"""Checks of the tasks that a learner is given."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from dcn_kernels.tasks import trees

Tasks = Any
"""Inputs, targets or outputs of T tasks: a tensor `[T, N, ...]`, a dict or tuple of them, or a list of T items."""


def check_inputs(name: str, x: Tasks, tasks: int | None = None) -> tuple[Tasks, int]:
    """`x` in the form that `dcn_kernels.tasks` takes, and its number of tasks, which must be `tasks` if given."""
    if not isinstance(x, Tensor | Mapping | tuple | list):
        raise TypeError(f"{name} must be a tensor, or a dict, tuple or list of them, not {type(x).__name__}")
    x = trees.as_tasks(x)
    if isinstance(x, Tensor) and (x.dim() < 2 or 0 in x.shape[:2]):
        raise ValueError(f"{name} must be [tasks, samples, ...] and not empty, got shape {tuple(x.shape)}")
    if isinstance(x, list):
        for index, task in enumerate(x):
            if not trees.tensors(task) or (isinstance(task, Tensor) and not task.numel()):
                raise ValueError(f"{name}[{index}] must be a task's samples, in tensors that are not empty")
    count = trees.count_tasks(name, x)
    if not count:
        raise ValueError(f"{name} must have at least one task, in tensors [tasks, samples, ...]")
    if tasks not in (None, count):
        raise ValueError(f"{name} has {count} tasks, but the support set has {tasks}")
    return x, count


def check_targets(name: str, y: Tasks, tasks: int) -> Tasks:
    if not isinstance(y, Tensor | Mapping | tuple | list | None):
        raise TypeError(f"{name} must be a tensor, a dict, tuple or list of them, or None, not {type(y).__name__}")
    y = trees.as_tasks(y)
    if (count := trees.count_tasks(name, y)) not in (None, tasks):
        raise ValueError(f"{name} has {count} tasks, but its inputs have {tasks}")
    return y


def ordinary(x: Tasks) -> Tasks:
    """`x`, copied if it was made under `inference_mode`, since autograd cannot save such tensors."""
    return trees.map_tensors(lambda each: each.clone() if each.is_inference() else each, x)
