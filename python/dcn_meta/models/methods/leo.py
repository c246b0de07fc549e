from __future__ import annotations

from dataclasses import dataclass

from dcn_meta.learners import LEO
from dcn_meta.models import convnet, mlp
from dcn_meta.models.methods.base import Experiment, Values
from dcn_meta.models.methods.inner_loop import InnerLoopConfig, published_code_updates


@dataclass(frozen=True)
class LEOConfig(InnerLoopConfig):
    """Latent embedding optimisation."""

    networks = ("conv4", "conv6", "mlp")

    def build(self, network: str, shape: tuple[int, ...], outputs: int) -> LEO:
        if network == "mlp":
            embedding = mlp.embedding(mlp.vector_size(shape))
            net, encoder = mlp.leo_classifier(shape[0], outputs), mlp.leo_encoder
        else:
            embedding = convnet.embedding(network, shape)
            net, encoder = convnet.leo_classifier(shape, outputs), convnet.leo_encoder
        return LEO(net, [encoder(), encoder()], self.inner_steps, self.inner_lr, **self.options(embedding))

    @classmethod
    def default_recipe(cls, experiment: Experiment) -> Values:
        values = super().default_recipe(experiment)
        if experiment.data == "omniglot":
            values |= {"learner.inner_steps": 3, "learner.inner_decay": 0.4}
        if experiment.data == "synthetic":
            values["optimizer.lr"] = 3e-3
        return values

    @classmethod
    def paper_recipe(cls, experiment: Experiment) -> Values:
        return super().paper_recipe(experiment) | published_code_updates(experiment)
