"""What the learners without an inner loop share: they compare each query's features with the support set's."""

from __future__ import annotations

import math
from abc import ABC
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar

import torch
import torch.nn.functional as fn
from torch import Tensor, nn
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from dcn_kernels.nn import TaskScope, Weights
from dcn_meta.learners.base import Learner, Loss, State, check_support
from dcn_meta.learners.passes import has_task_norm, join_samples, may_call_view, run_tasks


class MetricLearner(Learner[State], ABC):
    """A classifier of any number of classes, with any number of shots in each.

    Args:
        net: Maps a batch of samples to their features.
        ways: The number of classes in training. With it a training step reads no label on the host, so a CUDA graph
            can capture it. In evaluation, or if it is None, the largest support label sets the number.
        temperature: What the similarities are divided by, or its starting value.
        learn_temperature: Whether it is trained.
        transductive: Let per-task norms, if there are any, normalise the queries by their own moments.
        loss: The outer loss.
    """

    any_ways: ClassVar[bool] = True
    log_temperature: Tensor

    def __init__(
        self,
        net: nn.Module,
        ways: int | None,
        temperature: float,
        learn_temperature: bool,
        transductive: bool,
        loss: Loss,
    ) -> None:
        super().__init__(loss)
        if ways is not None and (not isinstance(ways, int) or ways < 1):
            raise ValueError(f"ways must be a positive int or None, got {ways!r}")
        if not 0 < temperature < math.inf:
            raise ValueError(f"the temperature must be positive, got {temperature}")
        self.net, self.ways, self.transductive = net, ways, transductive
        start = torch.tensor(math.log(temperature)).to(next(net.parameters(), torch.empty(0)))
        if learn_temperature:
            self.log_temperature = nn.Parameter(start)
        else:
            self.register_buffer("log_temperature", start)

    def _shares(self, support_x: Tensor, support_y: Tensor) -> Tensor:
        """`[T, N, ways]`: each sample's share of each class, which is 1 / shots for its own and 0 for the others."""
        check_support(support_x, support_y)
        if support_y.is_floating_point() or support_y.dim() != 2:
            raise ValueError(
                f"{type(self).__name__} only classifies: support_y must be integer labels [tasks, samples], "
                f"got {support_y.dtype} {list(support_y.shape)}"
            )
        ways = self.ways if self.training else None
        if ways is not None and (not support_y.is_cpu or is_in_torch_dispatch_mode()):  # as when it is captured
            torch._assert_async(((support_y >= 0) & (support_y < ways)).all(), f"labels must be from 0 to {ways - 1}")
        else:
            least, most = map(int, support_y.long().aminmax())
            ways = ways or most + 1
            if least < 0 or most >= ways:
                raise ValueError(f"support_y has labels from {least} to {most}; they must be from 0 to {ways - 1}")
        members = (support_y[..., None] == torch.arange(ways, device=support_y.device)).to(self.log_temperature.dtype)
        return members / members.sum(1, keepdim=True).clamp_min(1)

    def _run(
        self,
        net: nn.Module,
        x: Tensor,
        support: Tensor | None = None,
        generated: dict[nn.Module, Weights] | None = None,
    ) -> Tensor:
        """`net` on `[T, N, ...]`. Its per-task norms take their moments from `support` if that is given."""
        shots = None
        if support is not None and not self.transductive and has_task_norm(net):
            x, shots = join_samples(support, x), support.shape[1]
        scope = TaskScope(len(x), x.shape[1], support=shots, generated=generated or {}, contiguous=may_call_view(net))
        output = run_tasks(net, scope.returned(x), scope)
        return output if shots is None else output[:, shots:]

    def _vectors(self, features: Tensor) -> Tensor:
        """`[T, N, ...] -> [T, N, D]`, in the learner's own precision whatever autocast made them."""
        if features.dim() == 5:
            features = features.movedim(2, 4)  # no copy if channels last
        return features.reshape(*features.shape[:2], -1).to(self.log_temperature.dtype)

    def _tracking(self) -> torch.set_grad_enabled:
        return torch.set_grad_enabled(self.training and torch.is_grad_enabled())


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    """Small temperatures magnify the rounding of similarities, and they cost little."""
    return nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def cosine_attention(queries: Tensor, keys: Tensor, shares: Tensor, log_temperature: Tensor) -> Tensor:
    """Each class's probability `[T, Q, ways]`: a softmax over the cosines to `keys` `[T, N, D]`, pooled by class."""
    with without_autocast(queries):
        scale = torch.exp(-log_temperature) / _lengths(queries)[..., None] / _lengths(keys)[:, None]
        weights = ((queries @ keys.mT) * scale).softmax(2) @ shares
        return fn.normalize(weights, 1, 2)


def log_probabilities(probabilities: Tensor) -> Tensor:
    """Finite also for a class with no support sample."""
    return probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).log()


def _lengths(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1).clamp_min(1e-6)
