"""One pass of a network over the samples of a batch of tasks."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from dcn_kernels.nn import BatchNorm, TaskScope


def run_tasks(net: nn.Module, x: Tensor, scope: TaskScope) -> Tensor:
    """The network's outputs `[T, N, ...]` for inputs `[T, N, ...]`."""
    with scope:
        output = net(x.flatten(0, 1))
    if not isinstance(output, Tensor) or output.shape[:1] != (x.shape[0] * x.shape[1],):
        raise ValueError("the network must return one tensor with a row for each sample")
    return output.unflatten(0, x.shape[:2])


def has_task_norm(net: nn.Module) -> bool:
    """Whether a sample's output depends on the other samples of its task."""
    return any(isinstance(module, BatchNorm) and module.per_task for module in net.modules())


def may_call_view(net: nn.Module) -> bool:
    """Whether `net` has a `forward` from elsewhere, which channels-last memory could break."""
    known = "torch.nn.", "dcn_kernels.", "dcn_meta."
    return not all(str(type(module).forward.__module__).startswith(known) for module in net.modules())


def join_samples(support: Tensor, queries: Tensor) -> Tensor:
    """Each task's support set, then its queries. Images stay channels last."""
    if support.shape[2:] != queries.shape[2:]:
        raise ValueError(
            f"queries of shape {list(queries.shape[2:])} differ from the support's {list(support.shape[2:])}"
        )
    if support.dim() == 5 and support.stride(2) == 1:
        return torch.cat((support.movedim(2, 4), queries.movedim(2, 4)), 1).movedim(4, 2)
    return torch.cat((support, queries), 1)
