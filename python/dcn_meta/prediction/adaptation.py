"""Adapting a trained learner to a support set of any size, whose classes may differ in size."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from dcn_meta.learners import Learner, ProtoNet
from dcn_meta.learners.metric import Comparison
from dcn_meta.learners.network import in_a_row
from dcn_meta.learners.on_features import OnFeatures
from dcn_meta.prediction.known import class_sums

_MOST_PIXELS = 2**21
_MOST_VECTORS = 2**13
_BATCH = 32


class Adapted(nn.Module):
    """A task's predictor, giving its logits and the features `[Q, D]` that its last layer made them from."""

    bias: Tensor

    def __init__(self, predictor: nn.Module, bias: Tensor) -> None:
        super().__init__()
        self.predictor = predictor
        self.register_buffer("bias", bias)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        *_, last = (module for module in self.predictor.modules() if isinstance(module, Comparison | nn.Linear))
        seen: list[Tensor] = []
        with last.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            return self.predictor(x) + self.bias, seen[-1].flatten(1)


def adapt(
    learner: Learner, stored: Tensor, labels: Tensor, finish: Callable[[Tensor], Tensor]
) -> tuple[Adapted, Tensor]:
    """The predictor, and every example's features under it. `finish` turns rows of `stored` into inputs.

    Every class gives the learner equally many examples, and all of them together stay within a bound. Prototypes
    are then taken from all the examples.
    """
    if isinstance(learner, OnFeatures):
        embedder = learner.embedder()
        vectors = torch.cat([embedder(finish(batch)) for batch in stored.split(_BATCH)])
        adapted, features = adapt(learner.learner, vectors, labels, lambda x: x)
        return Adapted(in_a_row(embedder, adapted.predictor), adapted.bias), features
    counts, shape = labels.bincount(), finish(stored[:1]).shape
    most = _MOST_PIXELS // math.prod(shape[2:]) if len(shape) > 2 else _MOST_VECTORS
    shots = min(int(counts.max()), max(1, most // len(counts)))
    # Evenly spaced, which repeats a small class's examples and thins a large one's out.
    within = torch.arange(shots, device=labels.device) * counts[:, None] // shots
    rows = labels.argsort(stable=True)[((counts.cumsum(0) - counts)[:, None] + within).flatten()]
    state = learner.adapt(finish(stored[rows.cpu()])[None], labels[rows][None])
    adapted = Adapted(learner.module(state), torch.zeros(len(counts), device=labels.device))
    features = torch.cat([adapted(finish(batch))[1] for batch in stored.split(_BATCH)])
    if isinstance(learner, ProtoNet):
        means = class_sums(features, labels) / counts[:, None]
        # A mean of n examples is, on average, variance / n further from every query, which would favour large classes.
        variance = (features - means[labels]).square().sum() / max(1, len(labels) - len(counts))
        bias = variance * (1 / counts - 1 / counts.max()) / learner.log_temperature.exp()
        adapted = Adapted(learner.module(replace(state, means=means[None])), bias)
    elif shots < counts.max():
        warnings.warn(f"to bound its memory, this method learns from at most {shots} images a class", stacklevel=3)
    return adapted, features
