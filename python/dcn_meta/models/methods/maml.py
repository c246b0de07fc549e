from __future__ import annotations

from dataclasses import dataclass

from torch import nn

from dcn_meta.learners import MAML
from dcn_meta.models import convnet, mlp, sinusoid
from dcn_meta.models.methods.base import Experiment, Values
from dcn_meta.models.methods.inner_loop import InnerLoopConfig, last_layer


@dataclass(frozen=True)
class MAMLConfig(InnerLoopConfig):
    """Model-agnostic meta-learning."""

    networks = ("sinusoid", "conv4", "mlp")

    last_lr: float | None = None
    """The inner learning rate of `conv4`'s last filters; `inner_lr` if None."""

    def build(self, network: str, shape: tuple[int, ...], outputs: int) -> MAML:
        options = self.options(mlp.embedding(mlp.vector_size(shape)) if network == "mlp" else None)
        match network:
            case "sinusoid":
                net = sinusoid.plain_regressor()
            case "mlp":
                net = mlp.plain_classifier(shape[0], outputs)
            case _:
                net = convnet.plain_classifier(shape, outputs)
                if self.last_lr is not None:
                    options["own_lr"] = {f"{last_layer(net, nn.Conv2d)}.weight": self.last_lr}
        return MAML(net, self.inner_steps, self.inner_lr, **options)

    @classmethod
    def default_recipe(cls, experiment: Experiment) -> Values:
        values = super().default_recipe(experiment) | _on_photos(experiment)
        if experiment.data == "omniglot":  # it learns fastest by adapting mostly its last convolution
            values |= {"learner.inner_lr": 0.1, "learner.last_lr": 4.0}
        return values

    @classmethod
    def paper_recipe(cls, experiment: Experiment) -> Values:
        return super().paper_recipe(experiment) | _on_photos(experiment)


def _on_photos(experiment: Experiment) -> Values:
    if experiment.data in ("miniimagenet", "folder") and experiment.network == "conv4":
        return {"learner.inner_steps": 5, "learner.eval_steps": 10, "learner.inner_lr": 0.01}
    return {}
