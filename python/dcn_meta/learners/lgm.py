from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dcn_kernels.nn import Weights
from dcn_meta.learners.base import Loss, check_samples, default_loss
from dcn_meta.learners.context import encode, generated_layers
from dcn_meta.learners.metric import MetricLearner, cosine_attention, log_probabilities


@dataclass(frozen=True)
class Generated:
    """What `LGMNet` has learned of T tasks: one matching network for each, or one for each weight sample."""

    weights: list[dict[str, Weights]]
    """For each network, the weights of its generated layers by name."""
    keys: list[Tensor]
    """For each network, the support set's features `[T, N, D]`."""
    shares: Tensor
    """Each support sample's share of each class, `[T, N, ways]`."""
    support: Tensor
    embedded: Tensor
    """The support set before and after the embedding. Per-task norms take their moments from it."""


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
        transductive: bool = False,
        loss: Loss = default_loss,
    ) -> None:
        super().__init__(net, ways, temperature, learn_temperature, transductive, loss)
        self.layers = generated_layers(net)
        self.code_size, *others = {layer.code_size for layer in self.layers.values()}
        if others:
            raise ValueError(f"the generated layers must share one code_size, got {sorted([self.code_size, *others])}")
        if not isinstance(weight_samples, int) or weight_samples < 0:
            raise ValueError(f"weight_samples must be an int of at least 0, got {weight_samples!r}")
        self.embedding = nn.Identity() if embedding is None else embedding
        self.encoder, self.weight_samples = encoder, weight_samples

    def adapt(self, support_x: Tensor, support_y: Tensor, *, prior: bool = False) -> Generated:
        """With `prior`, the codes come from the standard normal, as if there were no encoder."""
        shares = self._shares(support_x, support_y)
        with self._tracking():
            embedded = self._run(self.embedding, support_x)
            if self.encoder is None or prior:
                zeros = shares.new_zeros(len(shares), self.code_size)
                networks = self._codes(zeros, zeros, self.weight_samples or 1)
            else:
                networks = self._codes(*encode(self.encoder, embedded, self.code_size), self.weight_samples)
            weights = [
                {name: layer.generate(code) for (name, layer), code in zip(self.layers.items(), codes, strict=True)}
                for codes in networks
            ]
            keys = [self._features(each, embedded) for each in weights]
        return Generated(weights, keys, shares, support_x, embedded)

    def predict(self, state: Generated, query_x: Tensor) -> Tensor:
        check_samples("query_x", query_x, len(state.shares))
        with self._tracking():
            queries = self._run(self.embedding, query_x, state.support)
            answers = [
                cosine_attention(
                    self._features(each, queries, state.embedded), keys, state.shares, self.log_temperature
                )
                for each, keys in zip(state.weights, state.keys, strict=True)
            ]
            return log_probabilities(answers[0] if len(answers) == 1 else torch.stack(answers).mean(0))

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

    def _features(self, weights: dict[str, Weights], x: Tensor, support: Tensor | None = None) -> Tensor:
        generated: dict[nn.Module, Weights] = {self.layers[name]: each for name, each in weights.items()}
        return self._vectors(self._run(self.net, x, support, generated))
