from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dcn_kernels.nn import GeneratedLayer, Weights
from dcn_kernels.tasks.norms import Choice
from dcn_kernels.tasks.runner import call_with
from dcn_meta.learners.base import check_task
from dcn_meta.learners.context import gaussian, generated_layers, lent
from dcn_meta.learners.inputs import Tasks, check_inputs
from dcn_meta.learners.losses import Loss, default_loss
from dcn_meta.learners.metric import Comparison, MetricLearner, cosine_attention, log_probabilities
from dcn_meta.learners.network import Statistics, in_a_row, rehearse_shared


@dataclass(frozen=True)
class Generated:
    """What `LGMNet` has learned of T tasks: one matching network for each, or one for each weight sample."""

    weights: list[dict[str, Weights]]
    """For each network, the weights of its generated layers by name."""
    keys: list[Tensor]
    """For each network, the support set's features `[T, N, D]`."""
    shares: Tensor
    """Each support sample's share of each class, `[T, N, ways]`."""
    statistics: list[Statistics]
    """For each network, what the batch norms that have no running statistics took from the support sets."""
    embedding_statistics: Statistics


class LGMNet(MetricLearner[Generated]):
    """LGM-Net (Li et al., 2019): turns a support set straight into the weights of a matching network.

    Args:
        net: The matching network, with generated layers that share one `code_size`.
        encoder: Maps embedded samples to `[samples, 2 * code_size]`. The mean over a support set is the mean and the
            log-variance of the Gaussian from which each layer draws its code. If None, that is the standard normal.
        embedding: A network in front of both.
        weight_samples: How many sampled networks evaluation averages over. With 0 it uses the Gaussian's mean, or
            one sample if there is no encoder, since a code of zero is unlike any that training saw.

    The other arguments are those of `MetricLearner`.
    """

    def __init__(
        self,
        net: nn.Module,
        encoder: nn.Module | None,
        ways: int | None = None,
        *,
        embedding: nn.Module | None = None,
        weight_samples: int = 0,
        temperature: float = 0.1,
        learn_temperature: bool = True,
        batch_norm: Choice = "auto",
        transductive: bool = False,
        loss: Loss = default_loss,
    ) -> None:
        super().__init__(net, ways, temperature, learn_temperature, transductive, loss, batch_norm)
        self.code_size, *others = {layer.code_size for layer in self.layers.values()}
        if others:
            raise ValueError(f"the generated layers must share one code_size, got {sorted([self.code_size, *others])}")
        if not isinstance(weight_samples, int) or weight_samples < 0:
            raise ValueError(f"weight_samples must be an int of at least 0, got {weight_samples!r}")
        self.embedding = nn.Identity() if embedding is None else embedding
        self.encoder, self.weight_samples = encoder, weight_samples

    @property
    def layers(self) -> dict[str, GeneratedLayer]:
        return generated_layers(self.net)

    def adapt(self, support_x: Tasks, support_y: Tasks, *, prior: bool = False) -> Generated:
        """With `prior`, the codes come from the standard normal, as if there were no encoder."""
        support_x, shares = self._labelled(support_x, support_y)
        with self._tracking():
            embedded, embedding_statistics = self._run_shared(self.embedding, support_x)
            if self.encoder is None or prior:
                zeros = shares.new_zeros(len(shares), self.code_size)
                networks = self._codes(zeros, zeros, self.weight_samples or 1)
            else:
                mean, log_variance = gaussian(self._run_shared, self.encoder, embedded, self.code_size)
                networks = self._codes(mean, log_variance, self.weight_samples)
            weights = [
                {name: layer.generate(code) for (name, layer), code in zip(self.layers.items(), codes, strict=True)}
                for codes in networks
            ]
            keys, statistics = zip(*(self._keys(embedded, support_y, lent(each)) for each in weights), strict=True)
        return Generated(weights, list(keys), shares, list(statistics), embedding_statistics)

    def predict(self, state: Generated, query_x: Tasks) -> Tasks:
        query_x, _ = check_inputs("query_x", query_x, len(state.shares))
        with self._tracking():
            queries, _ = self._run_shared(self.embedding, query_x, state.embedding_statistics)
            answers = []
            for weights, keys, statistics in zip(state.weights, state.keys, state.statistics, strict=True):
                features, _ = self._run_shared(self.net, queries, statistics, lent(weights))
                answers.append(cosine_attention(self._vectors(features), keys, state.shares, self.log_temperature))
            return self._unpadded(_log_mean(answers), features)

    def module(self, state: Generated, task: int = 0) -> nn.Module:
        check_task(task, len(state.shares))
        networks = [
            in_a_row(
                self._standalone(self.net, task, statistics, lent(weights)),
                Comparison(cosine_attention, task, self.log_temperature, keys=keys, shares=state.shares),
            )
            for weights, keys, statistics in zip(state.weights, state.keys, state.statistics, strict=True)
        ]
        return in_a_row(self._standalone(self.embedding, task, state.embedding_statistics), _LogMean(networks))

    def _can_replay(self, batch: tuple[Tasks, ...]) -> bool:
        """Evaluation seeds a generator for the samples that it draws."""
        draws = self.weight_samples or self.encoder is None
        return (self.training or not draws) and super()._can_replay(batch)

    def _rehearse(self, support_x: Any, support_y: Any, query_x: Any, *query_y: Any) -> Any:
        support, queries = (rehearse_shared(self.embedding, x) for x in (support_x, query_x))
        codes = None if self.encoder is None else call_with(self.encoder, support)
        return codes, super()._rehearse(support, support_y, queries)

    def _codes(self, mean: Tensor, log_variance: Tensor, samples: int) -> Tensor:
        """`[networks, layers, T, code_size]`"""
        codes = mean.expand(1, len(self.layers), -1, -1)
        if self.training:
            noise = torch.randn_like(codes)
        elif samples:  # the same draws for every task and call, so that evaluation is repeatable
            shape = samples, len(self.layers), 1, self.code_size
            noise = torch.randn(shape, generator=torch.Generator().manual_seed(0), device="cpu").to(mean)
        else:
            return codes
        return torch.addcmul(codes, (log_variance / 2).exp(), noise)


def _log_mean(probabilities: list[Tensor]) -> Tensor:
    return log_probabilities(probabilities[0] if len(probabilities) == 1 else torch.stack(probabilities).mean(0))


class _LogMean(nn.ModuleList):
    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return _log_mean([network(*args, **kwargs) for network in self])
