from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dcn_meta.learners.base import Loss, check_samples, default_loss
from dcn_meta.learners.metric import MetricLearner, without_autocast


@dataclass(frozen=True)
class Prototypes:
    """What `ProtoNet` has learned of T tasks."""

    means: Tensor
    """Each class's mean features, `[T, ways, D]`."""
    shares: Tensor
    """Each support sample's share of each class, `[T, N, ways]`."""
    support: Tensor
    """The support set, from which per-task norms take their moments."""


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
        transductive: bool = False,
        loss: Loss = default_loss,
    ) -> None:
        super().__init__(net, ways, temperature, learn_temperature, transductive, loss)

    def adapt(self, support_x: Tensor, support_y: Tensor) -> Prototypes:
        shares = self._shares(support_x, support_y)
        with self._tracking():
            features = self._vectors(self._run(self.net, support_x))
            with without_autocast(features):
                return Prototypes(shares.mT @ features, shares, support_x)

    def predict(self, state: Prototypes, query_x: Tensor) -> Tensor:
        check_samples("query_x", query_x, len(state.means))
        with self._tracking():
            queries = self._vectors(self._run(self.net, query_x, state.support))
            with without_autocast(queries):
                present = state.shares.sum(1, keepdim=True)
                # Expanding the square loses the distances between points that are far from the origin, so move it.
                origin = (present @ state.means / present.sum(2, keepdim=True)).detach()
                queries, means = queries - origin, state.means - origin
                squares = queries.square().sum(2)[..., None] + means.square().sum(2)[:, None]
                logits = torch.baddbmm(squares, queries, means.mT, beta=-1, alpha=2) / self.log_temperature.exp()
            return logits.masked_fill(present == 0, torch.finfo(logits.dtype).min)
