from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor, nn

from dcn_kernels.tasks.norms import Choice
from dcn_meta.learners.base import check_task
from dcn_meta.learners.inputs import Tasks, check_inputs
from dcn_meta.learners.losses import Loss, default_loss
from dcn_meta.learners.metric import Comparison, Logarithm, MetricLearner, cosine_attention, log_probabilities
from dcn_meta.learners.network import Statistics, in_a_row


@dataclass(frozen=True)
class Memory:
    """What `MatchingNet` has learned of T tasks."""

    keys: Tensor
    """The support set's features, `[T, N, D]`."""
    shares: Tensor
    """Each support sample's share of each class, `[T, N, ways]`."""
    statistics: Statistics
    """What the batch norms that have no running statistics took from the support sets."""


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
        batch_norm: Choice = "auto",
        transductive: bool = False,
        loss: Loss = default_loss,
    ) -> None:
        super().__init__(net, ways, temperature, learn_temperature, transductive, loss, batch_norm)

    def adapt(self, support_x: Tasks, support_y: Tasks) -> Memory:
        support_x, shares = self._labelled(support_x, support_y)
        with self._tracking():
            keys, statistics = self._keys(support_x, support_y)
            return Memory(keys, shares, statistics)

    def predict(self, state: Memory, query_x: Tasks) -> Tasks:
        query_x, _ = check_inputs("query_x", query_x, len(state.keys))
        with self._tracking():
            features, _ = self._run_shared(self.net, query_x, state.statistics)
            answers = cosine_attention(self._vectors(features), state.keys, state.shares, self.log_temperature)
            return self._unpadded(log_probabilities(answers), features)

    def module(self, state: Memory, task: int = 0) -> nn.Module:
        check_task(task, len(state.keys))
        attention = Comparison(cosine_attention, task, self.log_temperature, keys=state.keys, shares=state.shares)
        return in_a_row(self._standalone(self.net, task, state.statistics), attention, Logarithm())
