from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dcn_kernels.tasks.norms import Choice
from dcn_meta.learners.base import check_task
from dcn_meta.learners.inputs import Tasks, check_inputs
from dcn_meta.learners.losses import Loss, default_loss
from dcn_meta.learners.metric import Comparison, MetricLearner, without_autocast
from dcn_meta.learners.network import Statistics, in_a_row


@dataclass(frozen=True)
class Prototypes:
    """What `ProtoNet` has learned of T tasks."""

    means: Tensor
    """Each class's mean features, `[T, ways, D]`."""
    shares: Tensor
    """Each support sample's share of each class, `[T, N, ways]`."""
    statistics: Statistics
    """What the batch norms that have no running statistics took from the support sets."""


class ProtoNet(MetricLearner[Prototypes]):
    """Prototypical Networks (Snell, Swersky and Zemel, 2017): the nearest class mean, by squared distance.

    The arguments are those of `MetricLearner`.
    """

    def __init__(
        self,
        net: nn.Module,
        ways: int | None = None,
        *,
        temperature: float = 1.0,
        learn_temperature: bool = True,
        batch_norm: Choice = "auto",
        transductive: bool = False,
        loss: Loss = default_loss,
    ) -> None:
        super().__init__(net, ways, temperature, learn_temperature, transductive, loss, batch_norm)

    def adapt(self, support_x: Tasks, support_y: Tasks) -> Prototypes:
        support_x, shares = self._labelled(support_x, support_y)
        with self._tracking():
            features, statistics = self._keys(support_x, support_y)
            with without_autocast(features):
                return Prototypes(shares.mT @ features, shares, statistics)

    def predict(self, state: Prototypes, query_x: Tasks) -> Tasks:
        query_x, _ = check_inputs("query_x", query_x, len(state.means))
        with self._tracking():
            features, _ = self._run_shared(self.net, query_x, state.statistics)
            logits = _nearness(self._vectors(features), state.means, state.shares, self.log_temperature)
            return self._unpadded(logits, features)

    def module(self, state: Prototypes, task: int = 0) -> nn.Module:
        check_task(task, len(state.means))
        nearness = Comparison(_nearness, task, self.log_temperature, means=state.means, shares=state.shares)
        return in_a_row(self._standalone(self.net, task, state.statistics), nearness)


def _nearness(queries: Tensor, means: Tensor, shares: Tensor, log_temperature: Tensor) -> Tensor:
    """The logits `[T, Q, ways]`: minus the squared distances to the class means."""
    with without_autocast(queries):
        present = shares.sum(1, keepdim=True)
        # Expanding the square loses the distances between points that are far from the origin, so move it.
        origin = (present @ means / present.sum(2, keepdim=True)).detach()
        queries, means = queries - origin, means - origin
        squares = queries.square().sum(2)[..., None] + means.square().sum(2)[:, None]
        logits = torch.baddbmm(squares, queries, means.mT, beta=-1, alpha=2) / log_temperature.exp()
    return logits.masked_fill(present == 0, torch.finfo(logits.dtype).min)
