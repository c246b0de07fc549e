from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from dcn_kernels.nn import DCNLayer
from dcn_meta.learners import DCN
from dcn_meta.models import convnet, densenet, mlp, sinusoid
from dcn_meta.models.methods.base import Experiment, Values
from dcn_meta.models.methods.inner_loop import InnerLoopConfig, last_layer, published_code_updates


@dataclass(frozen=True)
class DCNConfig(InnerLoopConfig):
    """Decoder Choice Networks."""

    networks = ("sinusoid", "conv4", "conv6", "densenet", "mlp")
    own_networks: ClassVar[dict[str, str]] = {"miniimagenet": "densenet"}

    choice: bool = True
    """Whether capsule routing chooses among several decoder heads."""
    codes_only: bool = False
    """Whether the inner loop adapts the latent codes alone, and not the ordinary layers too."""
    last_lr: float | None = None
    """The inner learning rate of the last DCN layer's codes; `inner_lr` if None."""

    def build(self, network: str, shape: tuple[int, ...], outputs: int) -> DCN:
        match network:
            case "sinusoid":
                embedding, net = None, sinusoid.dcn_regressor(self.choice)
            case "mlp":
                embedding = mlp.embedding(mlp.vector_size(shape))
                net = mlp.dcn_classifier(shape[0], outputs, self.choice)
            case "densenet":
                embedding, net = densenet.embedding(shape), densenet.classifier(outputs, self.choice)
            case _:
                embedding, net = convnet.embedding(network, shape), convnet.dcn_classifier(shape, outputs, self.choice)
        options = self.options(embedding)
        if self.last_lr is not None:
            options["own_lr"] = {f"{last_layer(net, DCNLayer)}.latent": self.last_lr}
        adapted = "*.latent" if self.codes_only else None
        return DCN(net, self.inner_steps, self.inner_lr, adapted=adapted, **options)

    @classmethod
    def default_recipe(cls, experiment: Experiment) -> Values:
        values = super().default_recipe(experiment)
        if experiment.network == "sinusoid":
            values |= {"learner.codes_only": True, "optimizer.lr": 3e-3, "optimizer.rate_scale": 2.0}
        if experiment.network == "densenet":
            values |= {"learner.inner_steps": 3, "learner.inner_lr": 0.1, "learner.inner_clip": 1.0}
        if experiment.data == "omniglot":
            # It learns fastest by adapting mostly its last codes, whose gradients are small and shrink with the ways.
            last_lr = 15.0 if experiment.ways < 10 else 40.0
            values |= {"optimizer.lr": 7e-3, "learner.inner_lr": 0.2, "learner.last_lr": last_lr}
        if experiment.data == "synthetic":
            values["optimizer.lr"] = 3e-3
        return values

    @classmethod
    def paper_recipe(cls, experiment: Experiment) -> Values:
        return super().paper_recipe(experiment) | published_code_updates(experiment)
