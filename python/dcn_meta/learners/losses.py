"""Losses, which take one task's outputs and targets."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as fn
from torch import Tensor, nn

from dcn_kernels.tasks import trees
from dcn_meta.learners.inputs import Tasks

Loss = Callable[..., Tensor]
"""`loss(output, target)` is one task's mean loss, as with `torch.nn.functional`'s.

In an inner loop, a loss that has a parameter named `weights`, with no default, also gets that task's adapted tensors.
"""


def default_loss(output: Tensor, target: Tensor) -> Tensor:
    """Cross-entropy for integer targets, mean squared error for real ones."""
    if not isinstance(output, Tensor) or not isinstance(target, Tensor):
        raise TypeError(
            f"the default loss takes one tensor of outputs and one of targets, not {type(output).__name__} and "
            f"{type(target).__name__}; give the learner a `loss`"
        )
    if not target.is_floating_point():
        return _cross_entropy(output, target)
    if target.shape != output.shape:
        raise ValueError(
            f"real-valued targets need the outputs' shape per sample, {tuple(output.shape[1:])}, "
            f"not {tuple(target.shape[1:])}; class labels must be integers"
        )
    return fn.mse_loss(output, target)


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    if logits.dim() < 2 or labels.shape[1:] != logits.shape[2:]:
        raise ValueError(
            f"integer targets are class labels, of shape {tuple(logits.shape[2:])} per sample for outputs of shape "
            f"{tuple(logits.shape[1:])}, not {tuple(labels.shape[1:])}; regression targets must be floating point"
        )
    if logits.dim() > 2 and logits.movedim(1, -1).is_contiguous():  # as a language model's are; torch would copy them
        logits, labels = logits.movedim(1, -1).flatten(0, -2), labels.flatten()
    try:
        return fn.cross_entropy(logits, labels.long(), ignore_index=-(2**63))  # torch would skip labels of -100
    except IndexError as error:
        ways = logits.shape[1]
        raise ValueError(
            f"labels must be from 0 to {ways - 1} for {ways} outputs, got {int(labels.min())} to {int(labels.max())}; "
            "number the classes afresh in each task"
        ) from error


def mean_loss(loss: Loss, output: Tasks, target: Tasks, name: str = "targets") -> Tensor:
    """The mean over tasks of each task's loss. Errors call the targets `name`."""
    if loss is default_loss and isinstance(output, Tensor) and isinstance(target, Tensor):
        if target.shape[:2] != output.shape[:2]:
            raise ValueError(
                f"{name} must start with the outputs' [tasks, samples] = {list(output.shape[:2])}, "
                f"got {list(target.shape)}"
            )
        return default_loss(*(x.flatten(0, 1) if x.dim() > 1 else x for x in (output, target)))
    # Class weights or ignored targets make a loss over all tasks at once differ from the mean of theirs.
    tasks = trees.count_tasks("the outputs", output) or 0
    return torch.stack([loss(*task) for task in trees.unstack((output, target), tasks)]).mean()


def takes_weights(loss: Any) -> bool:
    try:
        parameters = inspect.signature(loss.forward if isinstance(loss, nn.Module) else loss).parameters
    except ValueError:  # a built-in function
        return False
    return "weights" in parameters and parameters["weights"].default is inspect.Parameter.empty
