from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor, nn

from dcn_meta.learners.base import Loss, check_samples, default_loss
from dcn_meta.learners.metric import MetricLearner, cosine_attention, log_probabilities


@dataclass(frozen=True)
class Memory:
    """What `MatchingNet` has learned of T tasks."""

    keys: Tensor
    """The support set's features, `[T, N, D]`."""
    shares: Tensor
    """Each support sample's share of each class, `[T, N, ways]`."""
    support: Tensor
    """The support set, from which per-task norms take their moments."""


class MatchingNet(MetricLearner[Memory]):
    """Matching Networks (Vinyals et al., 2016), without full context embeddings: attention by cosine similarity.

    The arguments are those of `MetricLearner`.
    """

    def __init__(
        self,
        net: nn.Module,
        ways: int | None = None,
        *,
        temperature: float = 0.1,
        learn_temperature: bool = True,
        transductive: bool = False,
        loss: Loss = default_loss,
    ) -> None:
        super().__init__(net, ways, temperature, learn_temperature, transductive, loss)

    def adapt(self, support_x: Tensor, support_y: Tensor) -> Memory:
        shares = self._shares(support_x, support_y)
        with self._tracking():
            return Memory(self._vectors(self._run(self.net, support_x)), shares, support_x)

    def predict(self, state: Memory, query_x: Tensor) -> Tensor:
        check_samples("query_x", query_x, len(state.keys))
        with self._tracking():
            queries = self._vectors(self._run(self.net, query_x, state.support))
            return log_probabilities(cosine_attention(queries, state.keys, state.shares, self.log_temperature))
