from __future__ import annotations

from dataclasses import dataclass

from dcn_meta.learners import MatchingNet
from dcn_meta.models import convnet, mlp
from dcn_meta.models.methods.metric import COSINE_TEMPERATURE, MetricConfig


@dataclass(frozen=True)
class MatchingConfig(MetricConfig):
    """Matching Networks."""

    def build(self, network: str, shape: tuple[int, ...], outputs: int) -> MatchingNet:
        net = mlp.metric(mlp.vector_size(shape)) if network == "mlp" else convnet.four_conv(shape, per_task=False)[0]
        return MatchingNet(net, outputs, **self.temperature(COSINE_TEMPERATURE))
