from __future__ import annotations

from dataclasses import dataclass

from dcn_meta.learners import ProtoNet
from dcn_meta.models import convnet, mlp
from dcn_meta.models.methods.metric import COSINE_TEMPERATURE, MetricConfig


@dataclass(frozen=True)
class ProtoConfig(MetricConfig):
    """Prototypical Networks."""

    networks = (*MetricConfig.networks, "conv5")

    def build(self, network: str, shape: tuple[int, ...], outputs: int) -> ProtoNet:
        if network == "mlp":
            size = mlp.vector_size(shape)
            net, start = mlp.metric(size), 0.2 if mlp.is_pretrained(size) else 1.0
        elif network == "conv5":
            net, start = convnet.five_conv(shape), COSINE_TEMPERATURE
        else:
            net, size = convnet.four_conv(shape, per_task=False)
            start = size / 16  # squared distances grow with the number of features
        return ProtoNet(net, outputs, **self.temperature(start))
