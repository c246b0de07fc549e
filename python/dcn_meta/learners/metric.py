"""What the learners without an inner loop share: they compare each query's features with the support set's."""

from __future__ import annotations

import math
from abc import ABC
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
import torch.nn.functional as fn
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from dcn_kernels import internals
from dcn_kernels.tasks import trees
from dcn_kernels.tasks.norms import Choice
from dcn_kernels.tasks.snapshots import exclusive
from dcn_kernels.tasks.weights import Assigned
from dcn_meta.learners.inputs import Tasks, check_inputs, check_targets
from dcn_meta.learners.losses import Loss, default_loss
from dcn_meta.learners.network import NetworkLearner, Statistics, rehearse_shared


class MetricLearner[State](NetworkLearner[State], ABC):
    """A classifier of any number of classes, with any number of shots in each.

    Args:
        net: Maps a batch of samples to their features.
        ways: The number of classes in training. With it a training step reads no label on the host, so a CUDA graph
            can capture it. In evaluation, or if it is None, the largest support label sets the number.
        temperature: What the similarities are divided by, or its starting value.
        learn_temperature: Whether it is trained.

    The other arguments are those of `NetworkLearner`.
    """

    any_ways: ClassVar[bool] = True
    log_temperature: Tensor
    _counted: int | None = None
    """During a call, the number of classes in its labels."""

    def __init__(
        self,
        net: nn.Module,
        ways: int | None,
        temperature: float,
        learn_temperature: bool,
        transductive: bool,
        loss: Loss,
        batch_norm: Choice = "auto",
    ) -> None:
        super().__init__(batch_norm, transductive, loss)
        if ways is not None and (not isinstance(ways, int) or ways < 1):
            raise ValueError(f"ways must be a positive int or None, got {ways!r}")
        if not 0 < temperature < math.inf:
            raise ValueError(f"the temperature must be positive, got {temperature}")
        self.net, self.ways = net, ways
        start = torch.tensor(math.log(temperature)).to(next(net.parameters(), torch.empty(0)))
        if learn_temperature:
            self.log_temperature = nn.Parameter(start)
        else:
            self.register_buffer("log_temperature", start)

    def _labelled(self, support_x: Tasks, support_y: Tasks) -> tuple[Tasks, Tensor]:
        """The checked inputs, and each sample's share of each class `[T, N, ways]`.

        That is 1 / shots for its own class. It is 0 for the others, and for the padding of a task with fewer samples.
        """
        support_x, count = check_inputs("support_x", support_x)
        support_y = check_targets("support_y", support_y, count)
        labels: Any = (
            support_y if isinstance(support_y, list) else [support_y[0] if isinstance(support_y, Tensor) else None]
        )
        for each in labels:
            if not isinstance(each, Tensor) or each.is_floating_point() or each.dim() != 1:
                got = f"{each.dtype} {list(each.shape)} for a task" if isinstance(each, Tensor) else "none"
                raise ValueError(
                    f"{type(self).__name__} only classifies: support_y must be integer labels [tasks, samples], "
                    f"got {got}"
                )
        if not isinstance(support_y, list):
            members = self._members(support_y)
        else:
            members = pad_sequence([*self._members(torch.cat(labels)).split([len(each) for each in labels])], True)
        return support_x, members / members.sum(1, keepdim=True).clamp_min(1)

    def _members(self, support_y: Tensor) -> Tensor:
        """The labels, one-hot."""
        ways = self._known_ways()
        if ways is not None and (not support_y.is_cpu or is_in_torch_dispatch_mode()):  # as when it is captured
            torch._assert_async(((support_y >= 0) & (support_y < ways)).all(), f"labels must be from 0 to {ways - 1}")
        else:
            least, most = map(int, support_y.long().aminmax())
            ways = ways or most + 1
            if least < 0 or most >= ways:
                raise ValueError(f"support_y has labels from {least} to {most}; they must be from 0 to {ways - 1}")
        return (support_y[..., None] == torch.arange(ways, device=support_y.device)).to(self.log_temperature.dtype)

    def _known_ways(self) -> int | None:
        return self._counted or (self.ways if self.training else None)

    def _call(self, method: Callable[..., Any], batch: tuple[Tasks, ...]) -> Any:
        """Counts the classes first, since a replay cannot read labels on the host."""
        labels = batch[1]
        can_count = isinstance(labels, Tensor) and labels.numel() and not (labels.is_meta or internals.is_observed())
        if self._known_ways() or not (can_count and self._is_built_in()):
            return super()._call(method, batch)
        least, most = map(int, labels.long().aminmax())
        with exclusive, Assigned([((vars(self), "_counted"), most + 1 if least >= 0 else None)]):
            return super()._call(method, batch)

    def _can_replay(self, batch: tuple[Tasks, ...]) -> bool:
        return self._known_ways() is not None and self.loss is default_loss and super()._can_replay(batch)

    def _rehearse(self, support_x: Any, support_y: Any, query_x: Any, *query_y: Any) -> Any:
        return [rehearse_shared(self.net, x) for x in (support_x, query_x)]

    def _keys(self, x: Tasks, y: Tasks, weights: Mapping[str, Any] | None = None) -> tuple[Tensor, Statistics]:
        """The support sets' features `[T, N, D]`, and the network's statistics."""
        features, statistics = self._run_shared(self.net, x, None, weights)
        expected, got = _sample_counts(features), _sample_counts(y)
        if expected != got:
            raise ValueError(
                f"support_y must start with the features' [tasks, samples]; samples: {got}, not {expected}"
            )
        return self._vectors(features), statistics

    def _vectors(self, features: Tasks) -> Tensor:
        """`[T, N, ...] -> [T, N, D]`. A task with fewer samples repeats its first."""
        if isinstance(features, list):
            most = max(map(len, features))
            features = torch.stack([torch.cat((x, x[:1].expand(most - len(x), *x.shape[1:]))) for x in features])
        return vectors(features, self.log_temperature.dtype)

    @staticmethod
    def _unpadded(logits: Tensor, features: Tasks) -> Tasks:
        """The answers to the queries that had these features."""
        if not isinstance(features, list):
            return logits
        return trees.TaskList(rows[: len(x)] for rows, x in zip(logits, features, strict=True))


def _sample_counts(x: Tasks) -> list[int]:
    if not all(isinstance(each, Tensor) for each in (x if isinstance(x, list) else [x])):
        raise ValueError("the network must return one tensor, with a row for each sample")
    return [len(each) for each in x] if isinstance(x, list) else [x.shape[1]] * len(x)


def vectors(features: Tensor, dtype: torch.dtype) -> Tensor:
    """`[T, N, ...] -> [T, N, D]`, in the learner's own precision whatever autocast made them."""
    if features.dim() == 5:
        features = features.movedim(2, 4)  # no copy if channels last
    return (features.flatten(2) if features.dim() > 2 else features[..., None]).to(dtype)


class Comparison(nn.Module):
    """One task's `function(queries, *tensors)`, which is written for a batch of tasks. It takes features `[Q, ...]`."""

    def __init__(self, function: Callable[..., Tensor], task: int, log_temperature: Tensor, **tensors: Tensor) -> None:
        super().__init__()
        self.function = function
        for name, x in tensors.items():
            self.register_buffer(name, x[task][None].detach().clone())
        self.register_buffer("log_temperature", log_temperature.detach().clone())

    def forward(self, features: Tensor) -> Tensor:
        tensors = list(self.buffers())
        return self.function(vectors(features[None], tensors[-1].dtype), *tensors)[0]


class Logarithm(nn.Module):
    def forward(self, probabilities: Tensor) -> Tensor:
        return log_probabilities(probabilities)


def without_autocast(x: Tensor) -> AbstractContextManager[object]:
    """Small temperatures magnify the rounding of similarities, and they cost little."""
    is_on = not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.autocast(x.device.type, enabled=False) if is_on else nullcontext()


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
