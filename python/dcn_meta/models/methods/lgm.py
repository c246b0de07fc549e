from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

from dcn_kernels.nn import BatchNorm
from dcn_meta.learners import LGMNet
from dcn_meta.models import lgm_convnet, mlp
from dcn_meta.models.methods.base import Experiment, Values
from dcn_meta.models.methods.metric import COSINE_TEMPERATURE, MetricConfig


@dataclass(frozen=True)
class LGMConfig(MetricConfig):
    """LGM-Net."""

    context_encoder: bool = True
    """Whether codes come from the support set, and not from the standard normal."""
    intertask_norm: bool = True
    """Whether batch norms span the tasks of a batch."""
    transductive: bool = False
    """Whether norms use the queries' own statistics. It applies only without `intertask_norm`."""
    norm_momentum: float = 0.1
    """How fast the intertask norms' running statistics follow. The published 0.01 suits only long runs."""
    weight_samples: int = 0
    """How many sampled sets of weights evaluation averages over; 0 uses the Gaussian's mean."""

    def build(self, network: str, shape: tuple[int, ...], outputs: int) -> LGMNet:
        if not 0 < self.norm_momentum <= 1:
            raise ValueError(f"norm_momentum must be above 0 and at most 1, got {self.norm_momentum}")
        norm = partial(BatchNorm, per_task=not self.intertask_norm, eps=1e-3, momentum=self.norm_momentum)
        if network == "mlp":
            size = mlp.vector_size(shape)
            embedding, net, encoder = mlp.lgm_embedding(size, norm), mlp.lgm_target(size), mlp.lgm_encoder(size, norm)
        else:
            embedding, net = lgm_convnet.embedding(shape, norm), lgm_convnet.target()
            encoder = lgm_convnet.encoder(norm)
        return LGMNet(
            net,
            encoder if self.context_encoder else None,
            outputs,
            embedding=embedding,
            weight_samples=self.weight_samples,
            transductive=self.transductive,
            **self.temperature(COSINE_TEMPERATURE),
        )

    def protocol(self) -> dict[str, Any]:
        return {"transductive": self.transductive and not self.intertask_norm, "weight_samples": self.weight_samples}

    def evaluation_cost(self) -> float:
        return max(1, self.weight_samples)

    @classmethod
    def default_recipe(cls, experiment: Experiment) -> Values:
        return super().default_recipe(experiment) | ({"optimizer.lr": 1e-3} if experiment.data == "omniglot" else {})

    @classmethod
    def paper_recipe(cls, experiment: Experiment) -> Values:
        run = {"steps": 120_000, "tasks": 32, "learner.norm_momentum": 0.01}
        schedule = {"schedule.stages": 80, "schedule.decay": 0.9, "schedule.floor": 1e-3}
        return super().paper_recipe(experiment) | run | schedule
